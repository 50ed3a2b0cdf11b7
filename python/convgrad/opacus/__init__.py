"""Private training with Opacus.

`PrivacyEngine` adds a mode that needs one backward pass. For Opacus's own modes, importing this module
registers samplers, for PyTorch's convolutions and for convgrad's. Import it before the model is wrapped.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from opacus.grad_sample import (
    GradSampleModuleFastGradientClipping,
    create_or_accumulate_grad_sample,
    grad_sample_module,
    register_grad_sampler,
    register_norm_sampler,
)
from torch import Tensor, nn

from convgrad._torch.private import CURRENT_GRAD_SAMPLE
from convgrad.nn._conv import CONVOLUTIONS
from convgrad.nn._norm import GROUP_NORMS
from convgrad.nn._opacus import UNSHARED, grad_sampler, group_sampler, norm_sampler
from convgrad.opacus._engine import PrivacyEngine

__all__ = ["PrivacyEngine", "grad_sampler", "norm_sampler"]

_LAYERS = [*CONVOLUTIONS, *CONVOLUTIONS.values()]
_WITH_NORMS = {*_LAYERS, *GROUP_NORMS.values()}  # the classes that get a norm sampler


def _is_used_again(layer: nn.Module) -> bool:
    """In the backward pass: whether another use of a parameter is still to come, or has come."""
    return any(
        getattr(each, "_forward_counter", 0) > 1 or hasattr(each, CURRENT_GRAD_SAMPLE)
        for each in layer.parameters(recurse=False)
    )


def _store_gradients_where(condition: Callable[[nn.Module], bool], name: str) -> None:
    """Has one of Opacus's hooks treat such a layer as if it had no norm sampler."""
    owner = next(each for each in GradSampleModuleFastGradientClipping.__mro__ if name in vars(each))
    hook = getattr(owner, name)

    @functools.wraps(hook)
    def wrapper(self: Any, module: nn.Module, *arguments: Any, **keywords: Any) -> Any:
        if not (
            self.hooks_enabled
            and self.use_ghost_clipping
            and type(module) in _WITH_NORMS
            and condition(module)
        ):
            return hook(self, module, *arguments, **keywords)
        self.use_ghost_clipping = False
        try:
            return hook(self, module, *arguments, **keywords)
        finally:
            self.use_ghost_clipping = True

    setattr(owner, name, wrapper)


def _group_norm_sampler(layer: Any, activations: Sequence[Tensor], backprops: Tensor) -> dict[Tensor, Tensor]:
    samples = group_sampler(layer, activations, backprops)
    return {parameter: torch.linalg.vector_norm(each, dim=1) for parameter, each in samples.items()}


def _keep_or_accumulate(*, param: Any, grad_sample: Tensor, max_batch_len: int) -> None:
    """Opacus's own function would fill a second tensor with zeros, and copy the samples into that."""
    is_first = param.requires_grad and not hasattr(param, CURRENT_GRAD_SAMPLE)
    if vars(grad_sample).pop(UNSHARED, False) and is_first and len(grad_sample) == max_batch_len:
        setattr(param, CURRENT_GRAD_SAMPLE, grad_sample)
    else:
        create_or_accumulate_grad_sample(param=param, grad_sample=grad_sample, max_batch_len=max_batch_len)


grad_sample_module.create_or_accumulate_grad_sample = _keep_or_accumulate
register_grad_sampler(_LAYERS)(grad_sampler)
register_norm_sampler(_LAYERS)(norm_sampler)
register_norm_sampler(list(GROUP_NORMS.values()))(_group_norm_sampler)

# The norms of a parameter's uses do not give the norm of their sum, so Opacus's forward hook refuses a second
# use in a class that has a norm sampler. Such a layer's per-sample gradients are added up instead.
_store_gradients_where(lambda _: True, "capture_activations_hook")
_store_gradients_where(_is_used_again, "capture_backprops_hook")
