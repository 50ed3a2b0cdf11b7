"""The classes that convert derives from a model's own: their code still runs, and convgrad serves its calls.

A subclass of a convolution gets convgrad's class in the place of PyTorch's, which is what `super()` then
finds. Any method that calls PyTorch's functions by itself runs within a route.
"""

import copyreg
import functools
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any, ClassVar

from torch import nn
from torch.compiler import is_compiling

from convgrad._torch.private import NORM_BASES, ConvTransposeBase, in_function_mode
from convgrad.nn._batch_norm import SyncBatchNorm
from convgrad.nn._conv import CONVOLUTIONS, Convolution
from convgrad.nn._layer import Converted
from convgrad.nn._rebound import rebound
from convgrad.nn._route import Route
from convgrad.nn._scan import (
    calling_methods,
    calls_only_through_functional,
    is_foreign,
    own_methods,
    reads_weights,
)
from convgrad.nn._settings import (
    RULES,
    STEERED,
    checked_backward,
    has_rules,
    has_settings,
    settings_of,
    update,
)

_BASES = CONVOLUTIONS | {nn.SyncBatchNorm: SyncBatchNorm}


class Derived(Converted):
    _derived_from: ClassVar[type]

    def __init_subclass__(cls) -> None:
        """The model's own may want keywords, or register each class."""

    def __setattr__(self, name: str, value: Any) -> None:
        is_rule = name in RULES and name != "rule"  # which a model may well mean otherwise
        if is_rule and not isinstance(self, Convolution) and not hasattr(self, name):
            checked_backward(**{name: value})
            update(self, False, {name: value})  # type: ignore[misc]
        else:
            super().__setattr__(name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A derived class has no name that pickle could look up."""
        reduced: Any = super().__reduce_ex__(max(protocol, 2))
        make, arguments, *rest = reduced
        if make is copyreg.__newobj__ and arguments == (derived_class(self._derived_from),):  # type: ignore[attr-defined]
            make, arguments = new_derived, (self._derived_from,)
        return make, arguments, *rest


def new_derived(original: type) -> Any:
    """Pickles name this function."""
    kind: Any = derived_class(original) or original
    return kind.__new__(kind)


def _routed(method: FunctionType, always: bool, is_simple: bool) -> Callable[..., Any]:
    unrouted = rebound(method) if is_simple else None

    def routed(self: nn.Module, *arguments: Any, **keywords: Any) -> Any:
        if is_simple and not (is_compiling() or STEERED or in_function_mode() or has_settings(self)):
            return unrouted(self, *arguments, **keywords)  # type: ignore[misc]
        if not (always or has_rules(self) or (is_compiling() and STEERED)):
            return method(self, *arguments, **keywords)
        with Route(settings_of(self), self):
            return method(self, *arguments, **keywords)

    routed.__code__ = routed.__code__.replace()  # torch.compile limits its compiles for each code object
    return functools.wraps(method)(routed)


@functools.cache
def derived_class(kind: Any) -> type[nn.Module] | None:
    """None if it makes no call that convgrad does not serve already, and reads no layer's weight."""
    if not is_foreign(kind) and not issubclass(kind, tuple(_BASES)):
        return None
    bases = [
        ours
        for theirs, ours in _BASES.items()
        if issubclass(kind, theirs) and not issubclass(kind, Converted)
    ][:1]
    always = set(calling_methods(kind))
    if picks := "__init__" in always:  # any method may call what it picked
        always = (always | set(own_methods(kind))) - {"__init__"}
    if issubclass(kind, NORM_BASES) and not bases and not issubclass(kind, Converted):
        always.add("forward")
    if issubclass(kind, ConvTransposeBase) and is_foreign(kind.forward):  # it may name PyTorch's forward
        always.add("forward")
    if not (always or bases or reads_weights(kind)):
        return None
    # With a rule, forward is routed in any case: it may lead to PyTorch's unseen, or compute a weight.
    names = always | ({"forward"} if is_foreign(kind.forward) else set())
    methods = {name: inspect.getattr_static(kind, name) for name in names}
    namespace: dict[str, Any] = {
        name: _routed(method, name in always, not picks and calls_only_through_functional(method, kind))
        for name, method in methods.items()
        if isinstance(method, FunctionType)
    }
    namespace |= {
        "__module__": kind.__module__,
        "__qualname__": kind.__qualname__,
        "__doc__": kind.__doc__,
        "_derived_from": kind,
    }
    metaclass: Any = type(kind)
    return metaclass(kind.__name__, (Derived, kind, *bases), namespace)  # type: ignore[no-any-return]
