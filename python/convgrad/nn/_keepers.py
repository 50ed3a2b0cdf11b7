"""The ReLUs and max pools of a model that saves few bits: PyTorch's own, with another forward pass."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from convgrad._torch.keepers import max_pool, rectify
from convgrad._torch.patches import Unpatched
from convgrad.nn._layer import Converted


class Keeper(Converted):
    _unpatched: Unpatched

    def forward(self, input: Tensor) -> Any:
        return super().forward(input) if self._unpatched.is_stale() else self._keep(input)

    def _keep(self, input: Tensor) -> Any:
        return rectify(self._unpatched.name, input, vars(self).get("negative_slope", 0.0), self.inplace)  # type: ignore[arg-type]


class ReLU(Keeper, nn.ReLU):
    _unpatched = Unpatched(nn.ReLU, "relu")


class ReLU6(Keeper, nn.ReLU6):
    _unpatched = Unpatched(nn.ReLU6, "relu6")


class LeakyReLU(Keeper, nn.LeakyReLU):
    _unpatched = Unpatched(nn.LeakyReLU, "leaky_relu")


class MaxPool(Keeper):
    _spatial: int

    def _keep(self, input: Tensor) -> Any:
        sizes = (self.kernel_size, self.stride, self.padding, self.dilation)
        return max_pool(self._spatial, input, *sizes, self.ceil_mode, self.return_indices)  # type: ignore[arg-type]


class MaxPool1d(MaxPool, nn.MaxPool1d):
    _spatial = 1
    _unpatched = Unpatched(nn.MaxPool1d, "max_pool1d")


class MaxPool2d(MaxPool, nn.MaxPool2d):
    _spatial = 2
    _unpatched = Unpatched(nn.MaxPool2d, "max_pool2d")


class MaxPool3d(MaxPool, nn.MaxPool3d):
    _spatial = 3
    _unpatched = Unpatched(nn.MaxPool3d, "max_pool3d")


KEEPERS: dict[type, type[nn.Module]] = {
    getattr(nn, each.__name__): each for each in (ReLU, ReLU6, LeakyReLU, MaxPool1d, MaxPool2d, MaxPool3d)
}


def _relu(input: Tensor, inplace: bool = False) -> Tensor:
    return rectify("relu", input, 0.0, inplace)


def _relu6(input: Tensor, inplace: bool = False) -> Tensor:
    return rectify("relu6", input, 0.0, inplace)


def _leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    return rectify("leaky_relu", input, negative_slope, inplace)


KEEPING_FUNCTIONS: dict[Any, Any] = {
    **dict.fromkeys((functional.relu, torch.relu, Tensor.relu), _relu),
    **dict.fromkeys((torch.relu_, Tensor.relu_), partial(_relu, inplace=True)),
    functional.relu6: _relu6,
    functional.leaky_relu: _leaky_relu,
    functional.leaky_relu_: partial(_leaky_relu, inplace=True),
    **dict.fromkeys((functional.max_pool1d, torch.max_pool1d), partial(max_pool, 1)),
    **dict.fromkeys((functional.max_pool2d, torch.max_pool2d), partial(max_pool, 2)),
    **dict.fromkeys((functional.max_pool3d, torch.max_pool3d), partial(max_pool, 3)),
}
