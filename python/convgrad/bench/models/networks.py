"""The models, and one training step's forward and backward pass."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from convgrad.bench.modes import MODES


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


def _group_norm(channels: int) -> nn.GroupNorm:
    return nn.GroupNorm(16, channels)


class _WideBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.entry = nn.Sequential(_group_norm(inputs), nn.ReLU())
        self.body = nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False),
            _group_norm(outputs),
            nn.ReLU(),
            nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False),
        )
        self.skip = None if inputs == outputs else nn.Conv2d(inputs, outputs, 1, stride, bias=False)

    def forward(self, x: Tensor) -> Any:
        entered = self.entry(x)
        return self.body(entered) + (x if self.skip is None else self.skip(entered))


def wide_resnet() -> nn.Module:
    """WRN-16-4 with group norm, as private training on small images commonly uses."""
    layers: list[nn.Module] = [nn.Conv2d(3, 16, 3, padding=1, bias=False)]
    for inputs, outputs, stride in ((16, 64, 1), (64, 128, 2), (128, 256, 2)):
        layers += [_WideBlock(inputs, outputs, stride), _WideBlock(outputs, outputs, 1)]
    head = (_group_norm(256), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, 10))
    return nn.Sequential(*layers, *head)


def _from(module: str, name: str, *arguments: Any, **keywords: Any) -> Callable[[], nn.Module]:
    return lambda: getattr(importlib.import_module(module), name)(*arguments, **keywords)


_IMAGES = (128, 3, 224, 224)
_AUTOENCODER = {
    "block_out_channels": (128, 256, 512, 512),
    "down_block_types": ["DownEncoderBlock2D"] * 4,
    "up_block_types": ["UpDecoderBlock2D"] * 4,
    "layers_per_block": 2,
}

# How to make each, and its input's shape. The first three need torchvision, and the next no other package.
MODELS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "resnet50": (_from("torchvision.models", "resnet50"), _IMAGES),
    "mobilenet_v2": (_from("torchvision.models", "mobilenet_v2"), _IMAGES),
    "convnext_tiny": (_from("torchvision.models", "convnext_tiny"), _IMAGES),
    "unet3d": (UNet3d, (2, 1, 128, 128, 128)),
    "efficientnet_b0": (_from("timm", "create_model", "efficientnet_b0"), _IMAGES),
    "DynUNet": (
        _from("monai.networks.nets", "DynUNet", 3, 1, 3, [3] * 5, [1, 2, 2, 2, 2], [2] * 4),
        (2, 1, 128, 128, 128),
    ),
    "SegResNet": (_from("monai.networks.nets", "SegResNet", 3, 16, 4, 3), (2, 4, 128, 128, 96)),
    "AutoencoderKL": (_from("diffusers", "AutoencoderKL", **_AUTOENCODER), (4, 3, 256, 256)),
    "AutoencoderKLWan": (_from("diffusers", "AutoencoderKLWan"), (1, 3, 9, 192, 192)),
    "vgg16_bn": (_from("torchvision.models", "vgg16_bn"), _IMAGES),
    "selecsls60": (_from("timm", "create_model", "selecsls60"), _IMAGES),
    "AttentionUnet": (
        _from("monai.networks.nets", "AttentionUnet", 3, 1, 3, (16, 32, 64, 128, 256), (2, 2, 2, 2)),
        (2, 1, 128, 128, 128),
    ),
    "HighResNet": (_from("monai.networks.nets", "HighResNet", 3, 1, 3), (1, 1, 96, 96, 96)),
    "dla34": (_from("timm", "create_model", "dla34"), _IMAGES),
    "cs3darknet_m": (_from("timm", "create_model", "cs3darknet_m"), _IMAGES),
    "mixnet_s": (_from("timm", "create_model", "mixnet_s"), _IMAGES),
    "fastvit_t8": (_from("timm", "create_model", "fastvit_t8"), _IMAGES),
    # These four are held out: they have guided no change.
    "mnasnet1_0": (_from("torchvision.models", "mnasnet1_0"), _IMAGES),
    "gernet_m": (_from("timm", "create_model", "gernet_m"), _IMAGES),
    "googlenet": (_from("torchvision.models", "googlenet", aux_logits=False, init_weights=True), _IMAGES),
    "hgnet_tiny": (_from("timm", "create_model", "hgnet_tiny"), _IMAGES),
    "wrn_16_4": (wide_resnet, (1024, 3, 32, 32)),
    "resnet50_gn": (_from("torchvision.models", "resnet50", norm_layer=_group_norm), (64, 3, 224, 224)),
}
DEFAULT_MODELS, PRIVATE_MODELS = list(MODELS)[:4], list(MODELS)[-2:]


@dataclass(frozen=True)
class Workload:
    model: str
    mode: str
    device: str
    batch: int | None = None
    size: int | None = None
    gpu: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        batch, channels, *sizes = MODELS[self.model][1]
        return (self.batch or batch, channels, *[self.size or each for each in sizes])

    def build(self) -> tuple[nn.Module, Tensor]:
        """The model in training mode, and its input."""
        if self.device == "cuda":
            torch.cuda.set_device(self.gpu)
        torch.manual_seed(0)
        with torch.device(self.device):
            model, x = MODELS[self.model][0](), torch.randn(self.shape)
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
            result = model(x)
        output: Tensor = getattr(result, "sample", result)  # as diffusers' models give it
        (output.float() - 1).square().mean().backward()  # type: ignore[no-untyped-call]
        return output.detach()

    def wait(self) -> None:
        if self.device == "cuda":
            torch.cuda.synchronize()
