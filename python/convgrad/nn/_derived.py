"""The classes that convert derives from a model's own: their code still runs, and convgrad serves its calls.

A subclass of a convolution gets convgrad's class in the place of PyTorch's, which is what `super()` then
finds. Any method that calls PyTorch's functions by itself runs within a route.
"""

import copyreg
import functools
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import FunctionType
from typing import Any, ClassVar

from torch import nn
from torch.compiler import is_compiling, is_dynamo_compiling

from convgrad._torch.private import NORM_BASES, ConvTransposeBase, WatchesTensors, in_traced_subgraph
from convgrad.nn._batch_norm import SyncBatchNorm
from convgrad.nn._bypass import check_convolved
from convgrad.nn._conv import CONVOLUTIONS, Convolution
from convgrad.nn._held import keeping_notes, note_copy
from convgrad.nn._layer import Converted
from convgrad.nn._norm import Norm, check_unsteered_norm
from convgrad.nn._owners import has_frozen_rule
from convgrad.nn._rebound import rebound
from convgrad.nn._route import Route
from convgrad.nn._scan import (
    calling_methods,
    calls_only_through_functional,
    has_attribute_in_code,
    is_foreign,
    own_methods,
    weight_readers,
)
from convgrad.nn._settings import (
    RULES,
    any_steered,
    checked_backward,
    has_rules,
    has_settings,
    settings_of,
    update,
)
from convgrad.nn._unrouted import watch

_BASES = CONVOLUTIONS | {nn.SyncBatchNorm: SyncBatchNorm}


class Derived(Converted, WatchesTensors):
    _derived_from: ClassVar[type]
    _holds_caller: ClassVar[bool]

    def __init_subclass__(cls) -> None:
        """The model's own may want keywords, or register each class."""

    def _ignores_activation(self) -> bool:
        is_foreign_norm = isinstance(self, NORM_BASES) and not isinstance(self, Norm)
        return is_foreign_norm and not has_attribute_in_code(self._derived_from, "activation", unless=())

    def __setattr__(self, name: str, value: Any) -> None:
        is_rule = name in RULES and name != "rule"  # which a model may well mean otherwise
        if name == "activation" and isinstance(value, str | tuple) and self._ignores_activation():
            raise AttributeError(
                f"{type(self).__name__} runs its own forward, which would ignore the activation; put a "
                "norm of convgrad.nn in its place"
            )
        if is_rule and not isinstance(self, Convolution) and not hasattr(self, name):
            if isinstance(self, NORM_BASES):
                check_unsteered_norm(name, value)
            checked_backward(**{name: value})
            update(self, False, {name: value})  # type: ignore[misc]
            watch(self)
        else:
            super().__setattr__(name, value)

    def _while_tensors_change(self) -> AbstractContextManager[None]:
        return keeping_notes(self)

    def __setstate__(self, state: Any) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        note_copy(self)
        watch(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A derived class has no name that pickle could look up."""
        reduced: Any = super().__reduce_ex__(max(protocol, 2))
        make, arguments, *rest = reduced
        origin = (self._derived_from, self._holds_caller)
        if make is copyreg.__newobj__ and arguments == (derived_class(*origin),):  # type: ignore[attr-defined]
            make, arguments = new_derived, origin
        return make, arguments, *rest


def new_derived(original: type, holds_caller: bool) -> Any:
    """Pickles name this function."""
    kind: Any = derived_class(original, holds_caller) or original
    return kind.__new__(kind)


def _routed(kind: type, name: str, always: bool, is_simple: bool) -> Callable[..., Any]:
    method = getattr(kind, name)
    unrouted = rebound(method) if is_simple else method

    def routed(self: Derived, *arguments: Any, **keywords: Any) -> Any:
        is_patched = getattr(kind, name) is not method  # since the class was derived
        if not is_patched:
            if is_simple and not (
                is_compiling() or any_steered() or has_settings(self) or self._keeps_layout
            ):
                return unrouted(self, *arguments, **keywords)
            is_steered = has_rules(self) or (
                any_steered() and (is_compiling() or (not always and has_frozen_rule(self)))
            )
            if not is_steered and (not always or (is_dynamo_compiling() and in_traced_subgraph())):
                return method(self, *arguments, **keywords)
        with Route(settings_of(self), self, self._keeps_layout):
            if is_patched:
                output = getattr(super(Derived, self), name)(*arguments, **keywords)
            else:
                output = method(self, *arguments, **keywords)
        if name == "forward":
            check_convolved(self, (arguments, keywords), output)
        return output

    routed.__code__ = routed.__code__.replace()  # torch.compile limits its compiles for each code object
    return functools.wraps(method)(routed)


@functools.cache
def derived_class(kind: Any, holds_caller: bool) -> type[nn.Module] | None:
    """None if it makes no call that convgrad does not serve already, and reads no layer's weight.
    `holds_caller` tells that its instances were given one of PyTorch's functions."""
    if not is_foreign(kind) and not issubclass(kind, tuple(_BASES)):
        return None
    bases = [
        ours
        for theirs, ours in _BASES.items()
        if issubclass(kind, theirs) and not issubclass(kind, Converted)
    ][:1]
    always = set(calling_methods(kind))
    if picks := holds_caller or "__init__" in always:  # any method may call what it picked
        always = (always | set(own_methods(kind))) - {"__init__"}
    if issubclass(kind, NORM_BASES) and not bases and not issubclass(kind, Converted):
        always.add("forward")
    if issubclass(kind, ConvTransposeBase) and is_foreign(kind.forward):  # it may name PyTorch's forward
        always.add("forward")
    if not (always or bases or weight_readers(kind)):
        return None
    # With a rule, forward is routed in any case: it may lead to PyTorch's unseen, or compute a weight.
    names = always | weight_readers(kind) | ({"forward"} if is_foreign(kind.forward) else set())
    methods = {name: inspect.getattr_static(kind, name) for name in names}
    namespace: dict[str, Any] = {
        name: _routed(kind, name, name in always, not picks and calls_only_through_functional(method, kind))
        for name, method in methods.items()
        if isinstance(method, FunctionType)
    }
    namespace |= {
        "__module__": kind.__module__,
        "__qualname__": kind.__qualname__,
        "__doc__": kind.__doc__,
        "_derived_from": kind,
        "_holds_caller": holds_caller,
    }
    metaclass: Any = type(kind)
    return metaclass(kind.__name__, (Derived, kind, *bases), namespace)  # type: ignore[no-any-return]
