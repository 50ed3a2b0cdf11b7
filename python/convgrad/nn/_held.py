"""Tells which tensors are a module's own, so that no code can have computed them from a frozen weight."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.utils.weak import WeakIdKeyDictionary

from convgrad._torch import private
from convgrad._torch.modes import is_exporting
from convgrad.nn._callers import modules_within
from convgrad.nn._settings import has_rules, weights_of


class _Note(NamedTuple):
    """A module's tensors as they were when it was converted or, if it is derived, last moved, loaded or
    copied. PyTorch cannot swap a tensor that has a weak reference. So buffers are held, as a new one could
    take an old one's id; a new parameter has no graph anyway."""

    buffers: list[tuple[Tensor, int]]
    parameters: dict[int, int]  # versions by id


_NOTES: Any = WeakIdKeyDictionary()
_NO_NOTE = _Note([], {})


def _version(tensor: Tensor) -> int:
    with private.without_overrides():  # a lazy module's tensors refuse every call
        return 0 if tensor.is_inference() else private.version_of(tensor)


def _tensors_of(module: nn.Module) -> dict[str, Tensor]:
    own = [vars(module).get(kind, {}).items() for kind in (private.PARAMETERS, private.BUFFERS)]
    return {name: each for items in own for name, each in items if each is not None}


def _note(module: nn.Module, tensors: Collection[Tensor]) -> None:
    buffers = set(map(id, vars(module)[private.BUFFERS].values()))
    _NOTES[private.shared_with_shallow_copies(module)] = _Note(
        [(each, _version(each)) for each in tensors if id(each) in buffers],
        {id(each): _version(each) for each in tensors if isinstance(each, nn.Parameter)},
    )


def note_tensors(module: nn.Module, with_buffers: bool = True) -> None:
    """A note would keep a buffer alive after a move, unless the module is derived."""
    tensors = _tensors_of(module).values()
    _note(module, tensors if with_buffers else [*_unwritten(module), *module.parameters(recurse=False)])


def note_copy(module: nn.Module) -> None:
    """Of it and its children, unless the copy is shallow. One that refers back to it is still empty."""
    for each in modules_within([module]):
        if vars(each) and private.shared_with_shallow_copies(each) not in _NOTES:
            note_tensors(each)


def forget_tensors(module: nn.Module) -> None:
    _NOTES.pop(private.shared_with_shallow_copies(module), None)


def _unwritten(module: nn.Module) -> list[Tensor]:
    key = private.shared_with_shallow_copies(module)
    note = _NO_NOTE if key is None else _NOTES.get(key, _NO_NOTE)
    parameters = vars(module).get(private.PARAMETERS, {}).values()
    versions = [
        (each, note.parameters.get(id(each), 0)) for each in parameters if isinstance(each, nn.Parameter)
    ]
    return [each for each, version in (*note.buffers, *versions) if _version(each) == version]


@contextmanager
def keeping_notes(module: nn.Module) -> Iterator[None]:
    """Around a move or a load. A tensor that was written to before stays so."""
    unwritten = set(map(id, _unwritten(module)))
    names = [name for name, each in _tensors_of(module).items() if id(each) in unwritten]
    yield
    _note(module, [each for name, each in _tensors_of(module).items() if name in names])


def is_trained(tensor: Tensor | None) -> bool:
    """No code can write a frozen weight to such a parameter unless it detaches one of them."""
    return isinstance(tensor, nn.Parameter) and tensor.requires_grad


def _makes_weight(module: nn.Module) -> bool:
    hooks = vars(module).get(private.FORWARD_PRE_HOOKS, {}).values()
    return any(isinstance(each, BasePruningMethod | SpectralNorm | WeightNorm) for each in hooks)


def held_by(modules: list[nn.Module]) -> list[Tensor]:
    """Their trained parameters, their other tensors while those are unwritten, a layer's weights, and a
    weight that pruning or a norm makes."""
    held = []
    for module in modules:
        parameters = vars(module).get(private.PARAMETERS, {}).values()
        held += [each for each in parameters if is_trained(each) or is_exporting()]
        held += _unwritten(module)
        if isinstance(module, private.ConvBase) or has_rules(module):
            held += [each for each in weights_of(module) if isinstance(each, nn.Parameter)]
        if _makes_weight(module):
            held.append(vars(module).get("weight"))
    return [each for each in held if isinstance(each, Tensor)]
