"""Tells Opacus of convgrad's modules, which it would not know by their exact classes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from opacus.grad_sample import GradSampleModule, register_grad_sampler
from opacus.validators import ModuleValidator
from torch import Tensor
from torch.nn import Module

from convgrad import _core
from convgrad._torch import known_statistics
from convgrad._torch.geometry import geometry_of
from convgrad.nn._batch_norm import BATCH_NORMS
from convgrad.nn._conv import CONVOLUTIONS, padded
from convgrad.nn._convert import convert
from convgrad.nn._derived import Derived
from convgrad.nn._norm import GROUP_NORMS, GroupNorm
from convgrad.nn._settings import settings_of

UNSHARED = "_convgrad_unshared"


def _faults(layer: Any) -> list[ValueError]:
    """A rule sees the whole batch, so through it one sample could reach another's clipped gradient."""
    given = [name for name, value in settings_of(layer).items() if value is not None]
    return [ValueError(f"{name} is set on {layer}, but should be None under Opacus") for name in given]


def check_unsteered(layer: Any) -> None:
    if faults := _faults(layer):
        raise faults[0]


def _handed_over(samples: dict[Tensor, Tensor]) -> dict[Tensor, Tensor]:
    """Marks them as memory that nothing else holds, so that Opacus may keep it."""
    for each in samples.values():
        vars(each)[UNSHARED] = True
    return samples


def _of_weight(
    function: Callable[..., Tensor], layer: Any, input: Tensor, backprops: Tensor, **options: Any
) -> Tensor:
    input, padding = padded(layer, input.to(backprops.dtype))
    size, output_padding = layer.weight.shape, layer.output_padding
    geometry = geometry_of(size, layer.stride, padding, layer.dilation, layer.groups, layer.transposed)
    if layer.transposed:  # a call may have set it through output_size
        least = geometry.output_size(input.shape, size)
        output_padding = [have - need for have, need in zip(backprops.shape, least, strict=True)][2:]
    keywords = geometry._replace(output_padding=output_padding).keywords()
    return function(input, size, backprops, **keywords, **options)


def _bias_gradients(layer: Any, backprops: Tensor) -> dict[Tensor, Tensor]:
    if layer.bias is None or not layer.bias.requires_grad:
        return {}
    return {layer.bias: _core.conv_bias(backprops, per_sample=True, dtype=layer.bias.dtype)}


def grad_sampler(layer: Any, activations: Sequence[Tensor], backprops: Tensor) -> dict[Tensor, Tensor]:
    """Each sample's gradient of each parameter that requires one."""
    check_unsteered(layer)
    samples = _bias_gradients(layer, backprops)
    if layer.weight.requires_grad:
        out = backprops.new_empty((len(backprops), *layer.weight.shape), dtype=layer.weight.dtype)
        samples[layer.weight] = _of_weight(
            _core.conv_weight, layer, activations[0], backprops, per_sample=True, out=out
        )
    return _handed_over(samples)


def norm_sampler(layer: Any, activations: Sequence[Tensor], backprops: Tensor) -> dict[Tensor, Tensor]:
    """Their L2 norms, for ghost clipping. The weight's per-sample gradients are never stored."""
    check_unsteered(layer)
    norms = {
        bias: torch.linalg.vector_norm(each, dim=1)
        for bias, each in _bias_gradients(layer, backprops).items()
    }
    if layer.weight.requires_grad:
        norms[layer.weight] = _of_weight(
            _core.conv_weight_norms, layer, activations[0], backprops, dtype=layer.weight.dtype
        )
    return norms


def group_sampler(layer: Any, activations: Sequence[Tensor], backprops: Tensor) -> dict[Tensor, Tensor]:
    """The same for a group or instance norm."""
    input, residual = activations[0], activations[1] if len(activations) > 1 else None
    if layer._fused and layer._has_taken_residual and residual is None:
        raise ValueError(
            f"Opacus does not see the residual of {layer}; pass it as the second positional argument"
        )
    groups = layer.num_groups if isinstance(layer, GroupNorm) else layer.num_features
    mean, invstd = known_statistics.take(input, groups, layer.eps)
    parameters = (layer.weight, layer.bias)
    _, *samples = _core.group_norm_backward(
        backprops,
        input,
        layer.weight,
        mean,
        invstd,
        per_sample=True,
        bias=layer.bias,
        activation=layer._fused,
        mask=[False, *(each is not None and each.requires_grad for each in parameters)],
        residual=residual.to(backprops.dtype) if layer._fused and residual is not None else None,
    )
    found: dict[Tensor, Tensor] = {}
    for each, sample in zip(parameters, samples, strict=False):
        if sample is not None:  # the bias may be tied to the weight
            found[each] = found[each] + sample if each in found else sample
    return _handed_over(found)


def _fix(fixer: Callable[..., Module], layer: Any, **keywords: Any) -> Module:
    """The norm that takes a layer's place has its activation, and takes a residual."""
    fixed = convert(fixer(layer, **keywords))
    if layer._fused:
        fixed.activation = layer._fused
    return fixed


def introduce(kind: type) -> None:
    """A class that convert has derived stands for the model's own."""
    if not issubclass(kind, Derived):
        return
    original = kind._derived_from
    for table in (ModuleValidator.FIXERS, GradSampleModule.GRAD_SAMPLERS):
        if original in table:
            table[kind] = table[original]
    validate = ModuleValidator.VALIDATORS.get(original, lambda _: [])
    ModuleValidator.VALIDATORS[kind] = lambda layer: [*validate(layer), *_faults(layer)]


register_grad_sampler(list(CONVOLUTIONS.values()))(grad_sampler)
register_grad_sampler(list(GROUP_NORMS.values()))(group_sampler)
ModuleValidator.VALIDATORS.update(dict.fromkeys(CONVOLUTIONS.values(), _faults))
for _theirs, _ours in (BATCH_NORMS | GROUP_NORMS).items():  # their statistics may mix samples
    if _theirs in ModuleValidator.VALIDATORS:
        ModuleValidator.VALIDATORS[_ours] = ModuleValidator.VALIDATORS[_theirs]
        ModuleValidator.FIXERS[_ours] = partial(_fix, ModuleValidator.FIXERS[_theirs])
