"""Autocast for exported programs, which follow the setting of each call, as those of PyTorch's layers do.

The operators here are composite, so they leave only casts in a program that is decomposed.
"""

import torch
from torch import Tensor

from convgrad._torch.modes import autocast_dtype, rounded, widens_group_norm

_LIBRARY = torch.library.Library("convgrad", "FRAGMENT")  # type: ignore[no-untyped-call]


def _for_convolution(tensor: Tensor) -> Tensor:
    return rounded(tensor, autocast_dtype(tensor))


def _for_group_norm(tensor: Tensor) -> Tensor:
    return rounded(tensor, torch.float32) if widens_group_norm(tensor) else tensor


for _function in (_for_convolution, _for_group_norm):
    _name = f"autocast{_function.__name__}"
    _LIBRARY.define(f"{_name}(Tensor(a) tensor) -> Tensor(a)")  # type: ignore[no-untyped-call]
    _LIBRARY.impl(_name, _function, "CompositeImplicitAutograd")  # type: ignore[no-untyped-call]

for_convolution = torch.ops.convgrad.autocast_for_convolution.default
for_group_norm = torch.ops.convgrad.autocast_for_group_norm.default
