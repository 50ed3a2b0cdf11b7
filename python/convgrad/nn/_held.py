"""Tells which tensors are a module's own, so that no code can have computed them from a frozen weight."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.utils.weak import WeakIdKeyDictionary

from convgrad._torch import private
from convgrad._torch.modes import is_exporting
from convgrad.nn._settings import weights_of


def _version(tensor: Tensor) -> int:
    with private.without_overrides():  # a lazy module's tensors refuse every call
        return 0 if tensor.is_inference() else private.version_of(tensor)


class _Note:
    """A parameter or buffer as it was when its module was converted or, if that is derived, last moved,
    loaded or copied. PyTorch cannot swap a tensor that has a weak reference, so it is held."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.version, self.was_trained = tensor, _version(tensor), False

    def holds(self) -> bool:
        return self.was_trained or _version(self.tensor) == self.version


_NOTES_OF_MODULE: Any = WeakIdKeyDictionary()
_NOTE_OF_TENSOR: WeakValueDictionary[int, _Note] = WeakValueDictionary()


def _tensors_of(module: nn.Module) -> dict[str, Tensor]:
    own = [vars(module).get(kind, {}).items() for kind in (private.PARAMETERS, private.BUFFERS)]
    return {name: each for items in own for name, each in items if each is not None}


def _renew(tensor: Tensor) -> _Note:
    """Modules that share a tensor share its note."""
    note = _NOTE_OF_TENSOR.setdefault(id(tensor), _Note(tensor))
    note.version = _version(tensor)
    return note


def note_tensors(module: nn.Module) -> None:
    _NOTES_OF_MODULE[module] = list(map(_renew, _tensors_of(module).values()))


def forget_tensors(module: nn.Module) -> None:
    _NOTES_OF_MODULE.pop(module, None)


def _unwritten(module: nn.Module) -> list[Tensor]:
    return [each.tensor for each in _NOTES_OF_MODULE.get(module, ()) if each.holds()]


@contextmanager
def keeping_notes(module: nn.Module) -> Iterator[None]:
    """Around a move or a load. A tensor that was written to before stays so."""
    before, unwritten = _tensors_of(module), set(map(id, _unwritten(module)))
    names = [name for name, each in before.items() if id(each) in unwritten]
    written = [each for each in _NOTES_OF_MODULE.get(module, ()) if not each.holds()]
    yield
    after = _tensors_of(module)
    kept = [each for each in written if any(each.tensor is one for one in after.values())]
    _NOTES_OF_MODULE[module] = kept + [_renew(after[name]) for name in names if name in after]


def is_own_parameter(tensor: Tensor) -> bool:
    """Whether it is a parameter to which the model's code has not written. That code cannot write to one that
    is being trained, so a parameter that a convolution has met in that state is trusted from then on."""
    if not isinstance(tensor, nn.Parameter):
        return False
    note = _NOTE_OF_TENSOR.get(id(tensor))
    if note is not None and tensor.requires_grad and tensor.is_leaf:
        note.was_trained = True
    return tensor.requires_grad or (_version(tensor) == 0 if note is None else note.holds())


def _makes_weight(module: nn.Module) -> bool:
    hooks = vars(module).get(private.FORWARD_PRE_HOOKS, {}).values()
    return any(isinstance(each, BasePruningMethod | SpectralNorm | WeightNorm) for each in hooks)


def held_by(modules: list[nn.Module]) -> list[Tensor]:
    """Their unwritten parameters and buffers, and their weights: a layer's, and one that pruning or a norm
    makes."""
    held = []
    for module in modules:
        parameters = vars(module).get(private.PARAMETERS, {}).values()
        held += [each for each in parameters if is_exporting() or is_own_parameter(each)]
        held += [each for each in _unwritten(module) if not isinstance(each, nn.Parameter)]
        if isinstance(module, private.ConvBase):
            held += [each for each in weights_of(module) if isinstance(each, nn.Parameter)]
        if _makes_weight(module):
            held.append(vars(module).get("weight"))
    return [each for each in held if isinstance(each, Tensor)]
