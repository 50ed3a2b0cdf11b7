"""Refuses a model in which one sample could do more than its clipped gradient allows."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from convgrad._torch import private
from convgrad.nn._opacus import check_unsteered
from convgrad.nn._route import Route
from convgrad.nn._settings import has_settings
from convgrad.opacus._recorder import Recorder

_WITH_STATISTICS = (private.BatchNormBase, private.InstanceNormBase)


def check_modules(modules: Sequence[tuple[str, nn.Module]]) -> None:
    """Opacus looks only at modules that are trained, and knows them by their exact classes."""
    if any(isinstance(each, Route) for each in private.function_modes()):
        raise ValueError("a private model cannot run within convgrad.nn.route(), whose rules it would ignore")
    for name, module in modules:
        if has_settings(module):
            check_unsteered(module)
        if isinstance(module, _WITH_STATISTICS):
            tracks, of_batch = module.running_mean is not None, isinstance(module, private.BatchNormBase)
            if (tracks and module.training) or (of_batch and not tracks):
                raise ValueError(
                    f"{name} takes statistics over the batch, which clipping cannot bound; use a group norm, "
                    "or freeze it and keep it in eval mode"
                )


def check_parameter(name: str, parameter: Tensor) -> None:
    is_wide = parameter.dtype in (torch.float32, torch.float64)
    if parameter.requires_grad and not (type(parameter) is nn.Parameter and is_wide):
        raise ValueError(
            f"{name} is a {type(parameter).__name__} of {parameter.dtype}, but grad_sample_mode='one_pass' "
            "needs whole float32 or float64 parameters; for 16 bits, use autocast"
        )


def _refuse_gradient(recorder: Recorder, name: str, parameter: Tensor) -> None:
    if not recorder.is_paused:
        parameter.grad = None
        raise ValueError(
            f"{name} is used outside its layer, where its gradient cannot be clipped; for a penalty on the "
            "weights, use the optimizer's weight_decay"
        )


def guard(recorder: Recorder, name: str, parameter: Any) -> Any:
    """The layers use detached parameters, so any gradient that autograd brings has another source."""
    return parameter.register_post_accumulate_grad_hook(partial(_refuse_gradient, recorder, name))


def members_of(modules: Sequence[nn.Module]) -> list[object]:
    """Their children and own parameters."""
    tables = (vars(each)[name] for each in modules for name in (private.MODULES, private.PARAMETERS))
    return [member for table in tables for member in table.values()]
