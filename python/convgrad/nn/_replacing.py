"""Tools that freeze or fold a norm put another module in its place, and know nothing of its activation."""

from torch import nn

from convgrad._torch.private import MODULES
from convgrad.nn._norm import Norm


def _refuse_to_lose_activation(parent: nn.Module, name: str, new: nn.Module | None) -> None:
    old = vars(parent)[MODULES].get(name)
    if not isinstance(old, Norm) or not old._fused or new is None:
        return
    if not any(isinstance(each, Norm) and each._fused for each in new.modules()):
        raise ValueError(
            f"{name} applies the activation {old._fused!r}, which would be lost with {type(new).__name__} in "
            "its place; first set its activation to None, and apply that as a layer of its own"
        )


nn.modules.module.register_module_module_registration_hook(_refuse_to_lose_activation)
