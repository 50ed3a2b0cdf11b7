"""Records, in eager mode, the tensors from which a route's calls compute each of their results.

Autograd's graph does not show those that are frozen. The records outlast the route, as its results do.
"""

import weakref
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from convgrad._torch import private
from convgrad._torch.graph import is_convolution
from convgrad.nn._dataflow import is_detaching, keeps_weight, tensors_in


class Unfollowed:
    """A tensor that no route saw being computed. `is_harmless` tells that it is a constant, or data."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.shape = weakref.ref(tensor), tensor.shape
        self.is_harmless = tensor.grad_fn is not None and is_convolution(tensor.grad_fn)


Origin = nn.Parameter | Unfollowed


class _Record(NamedTuple):
    origins: frozenset[Origin]
    is_detached: bool = False
    is_written: bool = False


_RECORDS: Any = WeakIdKeyDictionary()


def _record_of(tensor: Tensor) -> _Record:
    """A view also holds what has been written to its base."""
    if isinstance(tensor, nn.Parameter):
        return _Record(frozenset([tensor]))
    record: _Record | None = _RECORDS.get(tensor)
    if record is None:
        record = _RECORDS[tensor] = _Record(frozenset([Unfollowed(tensor)]))
    base = private.base_of(tensor)
    shared = None if base is tensor else _RECORDS.get(base)
    return (
        record._replace(origins=record.origins | shared.origins) if shared and shared.is_written else record
    )


def origins_of(tensor: Tensor) -> frozenset[Origin]:
    return _record_of(tensor).origins


def tensor_of(origin: Origin) -> Tensor | None:
    return origin.tensor() if isinstance(origin, Unfollowed) else origin


def note_call(name: str, operands: list[Any], results: list[Tensor], is_written: bool) -> None:
    origins: frozenset[Origin] = frozenset()
    is_detached = False
    given = tensors_in(operands)
    for record in map(_record_of, given):
        if keeps_weight(name, record.is_detached):
            origins |= record.origins
            is_detached |= is_detaching(name, record.is_detached)
    for each in results:
        if not isinstance(each, nn.Parameter) and (is_written or not any(each is one for one in given)):
            earlier = origins_of(each) if is_written else frozenset()
            _RECORDS[each] = _Record(origins | earlier, is_detached, is_written)


def note_constants(module: nn.Module) -> None:
    """Its plain attributes so far, which no later pass has computed."""
    for each in tensors_in(list(vars(module).values())):
        for origin in origins_of(each):
            if isinstance(origin, Unfollowed):
                origin.is_harmless = True


def is_harmless(origin: Origin) -> bool:
    return isinstance(origin, Unfollowed) and origin.is_harmless


def note_convolution(input: Tensor, output: Tensor) -> None:
    """The largest origin of its input is data, from which a dynamic filter may be computed."""
    if unfollowed := [each for each in origins_of(input) if isinstance(each, Unfollowed)]:
        max(unfollowed, key=lambda each: each.shape.numel()).is_harmless = True
    _RECORDS[output] = _Record(frozenset())
