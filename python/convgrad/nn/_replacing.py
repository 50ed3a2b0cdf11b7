"""Tools that freeze or fold a norm put another module in its place, and know nothing of its activation."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.utils import fusion

from convgrad._torch.private import MODULES
from convgrad.nn._norm import ACTIVATED, Norm

_REMEDY = "first set its activation to None, and apply that as a layer of its own"


def _refuse_to_lose_activation(parent: nn.Module, name: str, new: nn.Module | None) -> None:
    old = vars(parent)[MODULES].get(name)
    if not isinstance(old, Norm) or not old._fused or new is None:
        return
    if not any(isinstance(each, Norm) and each._fused for each in new.modules()):
        raise ValueError(
            f"{name} applies the activation {old._fused!r}, which would be lost with {type(new).__name__} in "
            f"its place; {_REMEDY}"
        )


def _refusing_activation(fold: Callable[..., Any]) -> Callable[..., Any]:
    """PyTorch's functions that fold a module hand its tensors to `fold`, which they look up on each call."""

    @functools.wraps(fold)
    def checked(*arguments: Any, **keywords: Any) -> Any:
        for norm in list(ACTIVATED) if len(arguments) > 2 else ():
            if norm._fused and getattr(norm, "running_mean", None) is arguments[2] is not None:
                raise ValueError(f"folding {norm} would lose its activation; {_REMEDY}")
        return fold(*arguments, **keywords)

    return checked


for _name in ("fuse_conv_bn_weights", "fuse_linear_bn_weights"):
    _checked = _refusing_activation(getattr(fusion, _name))
    for _owner in (fusion, nn.utils):
        setattr(_owner, _name, _checked)
nn.modules.module.register_module_module_registration_hook(_refuse_to_lose_activation)
