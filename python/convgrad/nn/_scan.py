"""Finds the methods of a module's class that call one of PyTorch's convolution or norm functions.

It reads their bytecode, and that of the functions that they name. Naming too many costs only some host time.
"""

import dis
import functools
import inspect
import itertools
import re
from collections.abc import Callable, Container, Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any, cast

from torch import nn
from torch.jit import ScriptFunction

from convgrad._torch.private import CONV_FORWARD
from convgrad.nn._route import SERVED

_NAMES = frozenset(each.__name__ for each in SERVED)
_IDENTITIES = frozenset(map(id, SERVED))
_CLASS = re.compile(r"_?Conv(Transpose)?[123N]d")
_MOST_DEPTH = 5
_CACHED = type(functools.cache(len))
OPERATOR = re.compile(r"\b(aten|convgrad)(::|\.)_?conv(olution|_transpose\dd|\dd)?\b")

Words = list[tuple[str, bool]]


def is_foreign(thing: Any) -> bool:
    """Whether it is code of neither PyTorch's nor convgrad's."""
    module = thing.__name__ if isinstance(thing, ModuleType) else getattr(thing, "__module__", None)
    return (module or "").partition(".")[0] not in ("torch", "convgrad", "builtins")


def _words(code: CodeType, opaque: Container[str] = ()) -> Iterator[tuple[str, bool]]:
    """The names and strings that it loads, and whether each is an attribute of self. The attributes of the
    `opaque` globals are left out."""
    of_self = is_hidden = False
    for each in dis.get_instructions(code):
        if isinstance(each.argval, CodeType):
            yield from _words(each.argval, opaque)
        elif is_hidden and each.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            pass
        elif each.opcode in dis.hasname or (isinstance(each.argval, str) and "getattr" in code.co_names):
            yield each.argval, of_self
        of_self = each.opname.startswith("LOAD_FAST") and each.argrepr.split(", ")[-1] == "self"
        is_hidden = each.opname == "LOAD_GLOBAL" and each.argval in opaque


def _start(instruction: dis.Instruction) -> tuple[int | None, ...]:
    return (instruction.positions or (None,) * 4)[::2]


def _starts_of_calls(instructions: list[dis.Instruction]) -> set[tuple[int | None, ...]]:
    return {
        _start(each) for each in instructions if each.opname.startswith("CALL") and None not in _start(each)
    }


def _entries(value: Any) -> Iterable[Any]:
    return (
        value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
    )


def _named(function: FunctionType, words: Words, owner: type) -> Iterator[Any]:
    """What the words may stand for, but for the owner's plain methods, which are read by themselves."""
    names = {word for word, of_self in words if not of_self}
    found = [function.__globals__[name] for name in names if name in function.__globals__]
    found += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for cell in function.__closure__ or ():
        try:
            found.append(cell.cell_contents)
        except ValueError:  # it has not been set
            continue
    for each in found:
        is_layer = isinstance(each, type) and issubclass(each, nn.Module)  # which is converted by itself
        if isinstance(each, ModuleType | type) and is_foreign(each) and not is_layer:
            inner = [vars(each)[name] for name in (*names, "__call__") if name in vars(each)]
            found += [one for one in inner if not any(one is other for other in found)]
    attributes = (inspect.getattr_static(owner, word, None) for word, of_self in words if of_self)
    for each in (*found, *(each for each in attributes if not isinstance(each, FunctionType))):
        yield from (entry for entry in _entries(each) if entry is each or id(entry) in _IDENTITIES)


def _is_function(thing: Any, words: Words) -> bool:
    """Whether it is one of PyTorch's functions, or code with these words names one, or a layer's method."""
    foreign = {word for word, of_self in words if not of_self}
    names_method = not foreign.isdisjoint(("forward", CONV_FORWARD)) and any(map(_CLASS.fullmatch, foreign))
    computes_name = {"conv", "getattr"} <= foreign
    is_named = names_method or computes_name or not foreign.isdisjoint(_NAMES)
    return is_named or id(thing) in _IDENTITIES or _is_script(thing, words)


def _is_script(thing: Any, words: Words) -> bool:
    return isinstance(thing, ScriptFunction) and bool(OPERATOR.search(str(thing.inlined_graph)))


def _calls_one(
    thing: Any,
    owner: type,
    is_one: Callable[[Any, Words], bool] = _is_function,
    opaque: Container[str] = (),
    path: tuple[set[int], int] | None = None,
) -> bool:
    """`path` has the functions that have been read, and the depth."""
    seen, depth = path or (set(), 0)
    if isinstance(thing, staticmethod | classmethod):
        thing = thing.__func__
    elif isinstance(thing, functools.partial):
        thing = thing.func
    elif isinstance(thing, property):
        thing = thing.fget
    elif isinstance(thing, _CACHED):
        thing = inspect.unwrap(cast("Any", thing))
    elif callable(thing) and is_foreign(type(thing)) and not isinstance(thing, nn.Module | type):
        thing = type(thing).__call__
    if (
        not isinstance(thing, FunctionType)
        or not is_foreign(thing)
        or id(thing) in seen
        or depth > _MOST_DEPTH
    ):
        return is_one(thing, [])
    seen.add(id(thing))
    words = list(_words(thing.__code__, opaque))
    return is_one(thing, words) or any(
        _calls_one(each, owner, is_one, (), (seen, depth + 1)) for each in _named(thing, words, owner)
    )


def _methods(kind: type) -> list[tuple[str, FunctionType]]:
    return [
        (name, method)
        for base in filter(is_foreign, kind.__mro__)
        for name, method in vars(base).items()
        if isinstance(method, FunctionType)
        and (name in ("__init__", "__call__") or not name.startswith("__"))
    ]


def own_methods(kind: type) -> list[str]:
    return [name for name, _ in _methods(kind)]


def _may_call_one_unread(code: CodeType) -> bool:
    """Whether a forward pass reads a weight, and calls an argument or imports what may be a convolution."""
    if "weight" not in code.co_names or "forward" not in code.co_name:
        return False
    instructions = list(dis.get_instructions(code))
    arguments = code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount]
    calls = _starts_of_calls(instructions)
    return any(
        (each.opname == "IMPORT_NAME" and any("conv" in name for name in code.co_names))
        or (
            each.argval in arguments
            and _start(each) in calls
            and not after.opname.endswith(("ATTR", "METHOD"))
        )
        for each, after in itertools.pairwise(instructions)
    )


@functools.cache
def calling_methods(kind: type) -> frozenset[str]:
    """`__init__` is among them if it may pick such a function for later."""
    return frozenset(
        name
        for name, method in _methods(kind)
        if _calls_one(method, kind) or _may_call_one_unread(method.__code__)
    )


@functools.cache
def calls_script(kind: type) -> bool:
    """Whether a method calls a TorchScript function that convolves, where no mode can see it."""
    return any(_calls_one(method, kind, _is_script) for _, method in _methods(kind))


def calls_only_through_functional(method: FunctionType, kind: type) -> bool:
    """Whether it spells each such call as `F.name(...)`, with a global for torch.nn.functional that it uses
    for nothing but calls, and leaves no work to `super()`."""
    names = {name for name in method.__code__.co_names if method.__globals__.get(name) is nn.functional}
    return (
        _calls_one(method, kind)
        and not _calls_one(method, kind, opaque=names)
        and not _may_call_one_unread(method.__code__)
        and not any(word in ("super", "globals", method.__name__) for word, _ in _words(method.__code__))
        and _only_calls(method.__code__, names)
    )


def _only_calls(code: CodeType, names: Container[str]) -> bool:
    """Whether each of these globals starts a call wherever it stands, and the code assigns no global."""
    instructions = list(dis.get_instructions(code))
    calls = _starts_of_calls(instructions)
    return not any(
        each.opname in ("STORE_GLOBAL", "DELETE_GLOBAL")
        or (each.opname == "LOAD_GLOBAL" and each.argval in names and _start(each) not in calls)
        or (isinstance(each.argval, CodeType) and not _only_calls(each.argval, names))
        for each in instructions
    )


@functools.cache
def weight_readers(kind: type) -> frozenset[str]:
    """The methods that name the weight of another module."""
    names = (name for name, each in _methods(kind) if ("weight", False) in _words(each.__code__))
    return frozenset(names) - {"__init__"}


def has_attribute_in_code(
    kind: type, attribute: str, unless: Container[str] = ("__init__", "extra_repr")
) -> bool:
    """Whether a method names it; by default, one that does more than set or print it."""
    return any(
        name not in unless and any(word == attribute for word, _ in _words(each.__code__))
        for name, each in _methods(kind)
    )


def _asks_super_of_own_class(code: CodeType) -> bool:
    loads = [each.argval for each in dis.get_instructions(code) if each.opname.startswith("LOAD")]
    return any(
        loads[at] == "super"
        and loads[at + 1 : at + 3] in (["type", "self"], [code.co_varnames[0], "__class__"])
        for at in range(len(loads) if code.co_varnames else 0)
    )


@functools.cache
def forbids_subclass(kind: type) -> bool:
    """Whether a method calls `super(type(self), self)`, which in a subclass's instance would call itself."""
    return any(
        name != "__init__" and _asks_super_of_own_class(each.__code__) for name, each in _methods(kind)
    )


def holds_caller(module: nn.Module) -> bool:
    """Whether an attribute is or lists such a function, or an object whose methods call one."""
    return any(
        _calls_one(each, type(module))
        or (not isinstance(each, nn.Module) and calling_methods(cast("type", type(each))))
        for value in vars(module).values()
        for each in _entries(value)
    )
