"""Switches an existing model over."""

import warnings
from typing import Unpack

from torch import nn
from torch.nn.modules.conv import _ConvNd
from torch.nn.utils import parametrize

from convgrad.nn import _conv
from convgrad.nn._batch_norm import BATCH_NORMS, ModuleT
from convgrad.nn._classes import switch_class
from convgrad.nn.functional import Backward

_REPLACEMENTS = _conv.CONVOLUTIONS | BATCH_NORMS


def _replace(module: nn.Module) -> None:
    replacement = _REPLACEMENTS.get(parametrize.type_before_parametrizations(module))
    if replacement is not None and not any(parameter.is_complex() for parameter in module.parameters()):
        switch_class(module, replacement)


def convert(model: ModuleT, **backward: Unpack[Backward]) -> ModuleT:
    """Makes the model's convolutions and batch norms convgrad's, in place, and returns it.

    Only their classes change, so parameters, buffers, hooks and references to the modules all stay.
    Subclasses of PyTorch's modules may compute anything, and are left alone. Every convolution of convgrad's
    gets the keywords `input_rule`, `weight_rule`, `bias_rule` and `queue`, with None for those not given.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model has type {type(model).__name__}, but should be a torch.nn.Module")
    settings = _conv.checked_backward(**backward)
    missed = []
    for name, module in model.named_modules():
        _replace(module)
        if isinstance(module, _conv.Convolution):
            vars(module).update(settings)
        elif isinstance(module, _ConvNd):
            missed.append(f"{name or 'model'} ({type(module).__name__})")
    if missed and any(value is not None for value in settings.values()):
        warnings.warn(f"not converted, so without the rules or queue: {', '.join(missed)}", stacklevel=2)
    return model
