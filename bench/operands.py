"""A layer's random tensors, and PyTorch's convolution calls on them."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch

from .layers import Layer, Mode


@dataclass(frozen=True)
class Operands:
    layer: Layer
    x: torch.Tensor
    w: torch.Tensor
    dy: torch.Tensor
    scale: torch.Tensor  # per channel of dy, as is shift
    shift: torch.Tensor
    kept: torch.Tensor  # indices of a quarter of dy's channels
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]

    @property
    def geometry(self) -> dict[str, Any]:
        """As convgrad's keywords."""
        keywords: dict[str, Any] = {
            "stride": self.stride,
            "padding": self.padding,
            "dilation": self.dilation,
            "groups": self.layer.groups,
        }
        return keywords | {"transposed": True} if self.layer.transposed else keywords

    def in_float32(self) -> "Operands":
        """The same values, in channels-first."""
        x, w, dy, scale, shift = (
            tensor.to(torch.float32, memory_format=torch.contiguous_format).contiguous()
            for tensor in (self.x, self.w, self.dy, self.scale, self.shift)
        )
        return replace(self, x=x, w=w, dy=dy, scale=scale, shift=shift)

    def forward(self) -> torch.Tensor:
        return torch.convolution(self.x, self.w, None, *self._arguments(self.layer.groups))

    def grad_input(self) -> torch.Tensor:
        return self._gradient(0, self.dy, self.x, self.w, self.layer.groups)

    def grad_weight(self, dy: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        """Only the shape and layout of `w` matter."""
        return self._gradient(1, dy, self.x, w, self.layer.groups)

    def grad_weight_by_sample(self) -> torch.Tensor:
        """Makes the samples the groups of one convolution."""
        batch = len(self.x)
        x, dy = (tensor.flatten(0, 1).unsqueeze(0) for tensor in (self.x, self.dy))
        w = self.w.new_empty(batch * len(self.w), *self.w.shape[1:])
        return self._gradient(1, dy, x, w, batch * self.layer.groups).reshape(batch, *self.w.shape)

    def _arguments(self, groups: int) -> tuple[Any, ...]:
        output_padding = (0,) * len(self.stride)
        return self.stride, self.padding, self.dilation, self.layer.transposed, output_padding, groups

    def _gradient(
        self, which: int, dy: torch.Tensor, x: torch.Tensor, w: torch.Tensor, groups: int
    ) -> torch.Tensor:
        mask = (which == 0, which == 1, False)
        backward = torch.ops.aten.convolution_backward.default
        gradient: torch.Tensor = backward(dy, x, w, None, *self._arguments(groups), mask)[which]
        return gradient


def make_operands(layer: Layer, mode: Mode, device: str) -> Operands:
    """A 1D layer gets a height of 1, as PyTorch has no channels-last form of it."""
    generator = torch.Generator(device).manual_seed(0)
    axes = len(layer.input) - 2
    height = [1] if axes == 1 else []
    layout = torch.channels_last_3d if axes == 3 else torch.channels_last

    def normal(shape: list[int], deviation: float = 1.0) -> torch.Tensor:
        tensor = torch.empty(
            [*shape[:2], *height, *shape[2:]],
            dtype=mode.dtype,
            device=device,
            memory_format=layout if mode.channels_last else torch.contiguous_format,
        )
        return tensor.normal_(std=deviation, generator=generator)

    def per_axis(value: int, neutral: int) -> tuple[int, ...]:
        return (neutral,) * len(height) + (value,) * axes

    channels = layer.output[1]
    per_channel = [1, channels] + [1] * axes
    return Operands(
        layer,
        x=normal(layer.input),
        w=normal(layer.weight, math.prod(layer.weight[1:]) ** -0.5),
        dy=normal(layer.output),
        scale=normal(per_channel),
        shift=normal(per_channel),
        kept=torch.randperm(channels, generator=generator, device=device)[: channels // 4],
        stride=per_axis(layer.stride, 1),
        padding=per_axis(layer.padding, 0),
        dilation=per_axis(layer.dilation, 1),
    )
