"""What the backend keeps for the backward pass, which Inductor decides."""

import logging

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from convgrad import _core
from support.backend import DEVICES, Block, Traced, check, image, image_like_outputs, saved_shapes


@pytest.fixture(autouse=True)
def _fresh(caplog):
    torch.compiler.reset()
    torch.manual_seed(0)
    caplog.set_level(logging.INFO, "convgrad.backend")


def images_saved(model, x, *forbid):
    model, x = model.to(x.device), x.double().requires_grad_()
    with saved_shapes() as saved:
        torch.compile(model, backend="convgrad", fullgraph=True, options={"convgrad.forbid": forbid})(x)
    return saved.count(x.shape)


def _prelu(self, x):
    return self.other(F.prelu(self.norm(self.conv(x)), self.other.bias))


def _modulated(self, x):
    scale, shift = self.other.bias.view(4, 1, 1), self.conv.bias.view(4, 1, 1)
    return self.other(F.silu(self.norm(self.conv(x)) * (1 + scale) + shift))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("body", "norm"),
    [(_prelu, nn.BatchNorm2d(4)), (_prelu, nn.InstanceNorm2d(4)), (_modulated, nn.GroupNorm(2, 4))],
)
def test_an_inlined_map_is_neither_stored_nor_kept(body, norm, device, monkeypatch):
    outputs, run = [], _core.run_conv_norm

    def noted(*arguments):
        results = run(*arguments)
        outputs.append(results[1][0])
        return results

    monkeypatch.setattr(_core, "run_conv_norm", noted)
    model, x = Block(body, norm, bias=True).to(device), image(device)
    check(model, x, backend="convgrad", steps=2)
    assert outputs
    assert all(each is None for each in outputs)
    assert images_saved(model, x) == images_saved(model, x, "inlining") - 1


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "norm",
    [
        nn.BatchNorm2d(4, affine=False),
        nn.BatchNorm2d(4).eval(),
        nn.GroupNorm(1, 4),
        nn.InstanceNorm2d(4, 1e-5, 0.1, True, True),
    ],
)
def test_any_norm_may_be_inlined(norm, dynamic, device, caplog):
    def body(self, x):
        return F.elu_(self.norm(self.conv(x))) * checkpoint(lambda: self.norm(x).tanh(), use_reentrant=False)

    def plain(self, x):
        return F.elu_(self.norm(self.conv(x))) * self.norm(x).tanh()

    is_stateless = not (norm.training and getattr(norm, "track_running_stats", False))
    check(Block(body if is_stateless else plain, norm).to(device), image(device), dynamic=dynamic, steps=2)
    assert caplog.text.count("its map is inlined") == caplog.text.count("norm: ") > 0


class Skip(nn.Module):
    """One level of a U-Net. `extra` gives more parts of the concatenation."""

    def __init__(self, extra=lambda skip: [], width=8):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(4, 4, 1), nn.InstanceNorm2d(4), nn.LeakyReLU())
        self.down, self.up = nn.Conv2d(4, 2, 3, (1, 2), 1), nn.ConvTranspose2d(2, 4, (1, 2), (1, 2))
        self.merge, self.extra = nn.Conv2d(width, 3, 3), extra

    def forward(self, x):
        skip = self.first(x)
        return self.merge(torch.cat([self.up(self.down(skip)), skip, *self.extra(skip)], 1))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_skip_path_is_kept_only_in_its_concatenation(layout, device):
    model, x = Skip().to(device, memory_format=layout), image_like_outputs(device, layout)
    check(model, x, backend="convgrad", steps=2)
    assert images_saved(model, x) == 2  # the inputs of the first convolution and of the norm
    assert images_saved(model, x, "slices") == 3


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("extra", "width", "slices"),
    [
        (lambda skip: [], 8, True),
        (lambda skip: [skip.sin()], 12, False),
        (lambda skip: [torch.ones(3, 4, 5, 6).to(skip)], 12, False),
        (lambda skip: [torch.ones(0).to(skip)], 8, True),
    ],
)
def test_only_a_large_part_that_nothing_else_keeps_is_a_slice(extra, width, slices, dynamic, device, caplog):
    check(Skip(extra, width).to(device), image(device), backend=Traced(), dynamic=dynamic)
    assert ("slice of its concatenation" in caplog.text) == slices
