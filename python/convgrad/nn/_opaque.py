"""Finds the methods that may hand a weight or a layer to code that `_scan` cannot read.

They run within a route while any layer has a rule, so that their convolutions are found as they happen.
"""

import dis
import functools
import inspect
import itertools
import sys
from collections.abc import Iterator
from types import CodeType

from torch import Tensor, nn

from convgrad.nn._scan import is_attribute, methods_of, start_of, starts_of_calls, words_of

_KNOWN_METHODS = {name for kind in (Tensor, nn.Module, list, dict, set, str) for name in dir(kind)}
_KNOWN_PACKAGES = {"torch", "convgrad", *sys.stdlib_module_names}
_METADATA = ("dtype", "device", "shape", "size", "ndim", "requires_grad")


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _nested(each)


def _reads_weight(code: CodeType) -> bool:
    return any(
        each.argval == "weight" and after.argval not in _METADATA
        for inner in _nested(code)
        for each, after in itertools.pairwise(dis.get_instructions(inner))
        if is_attribute(each) or each.opname == "LOAD_CONST"
    )


def _gives_result(code: CodeType) -> bool:
    return any(
        after.opname in ("RETURN_VALUE", "YIELD_VALUE") and each.opname != "LOAD_CONST"
        for each, after in itertools.pairwise(dis.get_instructions(code))
    )


def _imports(code: CodeType) -> bool:
    return any(
        each.opname == "IMPORT_NAME" and each.argval.partition(".")[0] not in _KNOWN_PACKAGES
        for each in dis.get_instructions(code)
    )


def _callee(chain: list[dis.Instruction]) -> dis.Instruction:
    """The last step before the first call, among an expression's."""
    steps = itertools.takewhile(lambda each: "CALL" not in each.opname, chain)
    return [
        each for each in steps if each.opname.startswith(("LOAD", "BINARY")) and each.opname != "LOAD_CONST"
    ][-1]


def _called_locals(code: CodeType) -> Iterator[str]:
    """The locals that it calls, or whose items it calls, or else whose attributes of unknown meaning."""
    instructions = list(dis.get_instructions(code))
    calls = starts_of_calls(instructions)
    for at, each in enumerate(instructions):
        if each.opname.startswith(("LOAD_FAST", "LOAD_DEREF")) and start_of(each) in calls:
            callee = _callee([one for one in instructions[at:] if start_of(one) == start_of(each)])
            if not (is_attribute(callee) and callee.argval in _KNOWN_METHODS):
                yield each.argrepr.split(", ")[-1]


def _runs_unread_code(code: CodeType, has_weight: bool) -> bool:
    """A local that is called is most often a layer, so that counts only with a weight at hand."""
    arguments = inspect.getargs(code).args
    called = {name for inner in _nested(code) for name in _called_locals(inner)} - {"self"}
    return any(map(_imports, _nested(code))) or any(has_weight or name in arguments for name in called)


def _closure(names: set[str], steps: set[tuple[str, str]]) -> set[str]:
    while more := {end for start, end in steps if start in names} - names:
        names |= more
    return names


@functools.cache
def opaque_methods(kind: type) -> frozenset[str]:
    """Of those that the forward pass may run, and of any other that makes a result with a weight at hand."""
    codes = [(name, each.__code__) for name, each in methods_of(kind) if name != "__init__"]
    getters = [
        (name, each.fget.__code__)
        for name, each in inspect.getmembers_static(kind, lambda one: isinstance(one, property))
        if hasattr(each.fget, "__code__")
    ]
    uses = {(name, word) for name, code in codes + getters for word, of_self in words_of(code) if of_self}
    in_forward = _closure({"forward", "__call__"}, uses)
    readers = {name for name, code in codes + getters if _reads_weight(code)}
    readers = _closure(readers, {(used, user) for user, used in uses})
    suspects = in_forward | {name for name, code in codes if name in readers and _gives_result(code)}
    return frozenset(
        name for name, code in codes if name in suspects and _runs_unread_code(code, name in readers)
    )
