"""The models, and one training step's forward and backward pass."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from convgrad._bench.modes import MODES

MODELS = ("resnet50", "mobilenet_v2", "convnext_tiny", "unet3d")


def _double_conv(inputs: int, outputs: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for channels in (inputs, outputs):
        conv = nn.Conv3d(channels, outputs, 3, padding=1, bias=False)
        layers += [conv, nn.BatchNorm3d(outputs), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers)


class UNet3d(nn.Module):
    """Two convolutions with batch norm on each level, max pooling down, and transposed convolutions up."""

    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256), classes: int = 4) -> None:
        super().__init__()
        self.down = nn.ModuleList(map(_double_conv, (1, *widths), widths))
        steps = list(zip(widths[:0:-1], widths[-2::-1], strict=True))
        self.up = nn.ModuleList(nn.ConvTranspose3d(wide, narrow, 2, 2) for wide, narrow in steps)
        self.merge = nn.ModuleList(_double_conv(2 * narrow, narrow) for _, narrow in steps)
        self.head = nn.Conv3d(widths[0], classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        levels: list[Tensor] = []
        for block in self.down:
            levels.append(block(nn.functional.max_pool3d(levels[-1], 2) if levels else x))
        x = levels.pop()
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([levels.pop(), up(x)], 1))
        return self.head(x)  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Workload:
    model: str
    mode: str
    device: str
    batch: int | None = None
    size: int | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        if self.model == "unet3d":
            return (self.batch or 2, 1, *[self.size or 128] * 3)
        return (self.batch or 128, 3, *[self.size or 224] * 2)

    def build(self) -> tuple[nn.Module, Tensor]:
        """The model in training mode, and its input."""
        torch.manual_seed(0)
        with torch.device(self.device):
            if self.model == "unet3d":
                model: nn.Module = UNet3d()
            else:
                import torchvision

                model = torchvision.models.get_model(self.model)
            x = torch.randn(self.shape)
        if MODES[self.mode].channels_last:
            layout = torch.channels_last if x.ndim == 4 else torch.channels_last_3d
            model, x = model.to(memory_format=layout), x.to(memory_format=layout)
        return model, x

    def autocast(self) -> torch.autocast:
        dtype = MODES[self.mode].dtype
        return torch.autocast(self.device, dtype, enabled=dtype != torch.float32)

    def step(self, model: nn.Module, x: Tensor) -> Tensor:
        """Leaves new gradients in the parameters, and returns the output."""
        model.zero_grad()
        with self.autocast():
            output: Tensor = model(x)
        (output.float() - 1).square().mean().backward()  # type: ignore[no-untyped-call]
        return output.detach()

    def wait(self) -> None:
        if self.device == "cuda":
            torch.cuda.synchronize()
