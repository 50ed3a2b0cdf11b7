"""The backend runs a channels-first network in channels-last, and nobody can tell."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import convgrad.nn
from convgrad._backend import layouts
from support.backend import DEVICES, Traced, step

pytestmark = pytest.mark.usefixtures("fresh_backend")


@pytest.fixture(autouse=True)
def _last_is_faster_without_tf32(monkeypatch):
    monkeypatch.setattr(layouts, "FASTER_LAST", {("cpu", 4, 4), *layouts.FASTER_LAST})
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


class Network(nn.Module):
    """`body` gets the stem's output. A long tail makes the change of layout pay."""

    def __init__(self, body):
        super().__init__()
        self.stem, self.conv, self.norm = nn.Conv2d(2, 4, 3), nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4)
        self.tail = nn.Sequential(nn.Conv2d(4, 128, 1), nn.ReLU(True), nn.MaxPool2d(2))
        self.body = body

    def forward(self, x):
        y = self.body(self, self.stem(x))
        return self.tail(y).mean((2, 3))


def check(model, x, backend=None, **keywords):
    ours, backend = copy.deepcopy(model), backend or Traced()
    compiled = torch.compile(ours, backend=backend, **keywords)
    found = step(ours, compiled, x)
    expected = step(model, model, x)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
    assert found[0].stride() == expected[0].stride()
    x = x.clone().requires_grad_()
    assert torch.autograd.grad(compiled(x).sum(), x)[0].is_contiguous()
    assert all(each.grad is None or each.grad.is_contiguous() for each in ours.parameters())
    return backend


def _block(self, y):
    z = self.conv(y.contiguous())
    z += torch.as_tensor(y).clone()
    z = F.interpolate(F.avg_pool2d(F.relu(self.norm(z)), 2), size=y.shape[2:])
    return torch.cat([z, y], 2).sigmoid() * z.mean((2, 3), keepdim=True)


def _viewed_after_a_change(self, y):
    y.tanh_()
    return self.conv(y) + y.view(3, -1).flip(1).view_as(y)


def _changed_after_a_view(self, y):
    flat = y.view(3, -1)
    y.mul_(2)
    return self.conv(y) + flat.flip(1).view_as(y)


def _changed_through_a_view(self, y):
    y.flatten(1)[:, ::3] = 0
    return y


def _changed_without_gradient(self, y):
    with torch.no_grad():
        y.clamp_(-0.5, 0.5)
        scale = y.view(-1)[5]
    return y.view(3, -1).view_as(y) * scale


def _added_to_a_slice(self, y):
    whole = y.new_zeros(3, 8, *y.shape[2:])
    part = whole[:, 2:6]
    part += y
    return whole[:, :4]


def _by_strides(self, y):
    return (y * 2).as_strided(y.shape, (1, 3, 12, 2))


def _changed_by_a_truthy_flag(self, y):
    F.hardtanh(y.view(3, -1), -0.1, 0.1, 1)
    return y


def _pooled_as_a_volume(self, y):
    return F.max_pool3d(y, (1, 2, 1), 1)


class _Flipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, y):
        return y * 2

    @staticmethod
    def backward(ctx, grad):
        return grad.view(3, -1).flip(1).view_as(grad)


def _gradient_is_viewed(self, y):
    return self.conv(y) + _Flipped.apply(y)


BODIES = [
    _changed_by_a_truthy_flag,
    _pooled_as_a_volume,
    _gradient_is_viewed,
    _viewed_after_a_change,
    _changed_after_a_view,
    _changed_through_a_view,
    _changed_without_gradient,
    _added_to_a_slice,
    _by_strides,
]


@pytest.mark.parametrize("body", BODIES)
def test_a_reader_that_could_tell_gets_the_traced_layout(body, caplog):
    check(Network(body), torch.randn(3, 2, 8, 8), fullgraph=True)
    assert "convolutions run in channels-last" in caplog.text


@pytest.mark.parametrize("dynamic", [False, True])
def test_only_the_input_is_copied(dynamic, caplog):
    traced = check(Network(_block), torch.randn(3, 2, 8, 8), fullgraph=True, dynamic=dynamic)
    assert "3 convolutions run in channels-last" in caplog.messages
    assert traced.operators.count("aten.empty_permuted.default") == 1


@pytest.mark.parametrize("device", DEVICES)
def test_the_caller_gets_the_traced_layout_from_inductor(device, caplog):
    model = nn.Sequential(nn.Conv2d(2, 64, 3), nn.BatchNorm2d(64), nn.ReLU(True), nn.Conv2d(64, 4, 1))
    options = {"force_disable_caches": True}
    check(model.to(device), torch.randn(3, 2, 8, 8, device=device), "convgrad", options=options)
    assert "2 convolutions run in channels-last" in caplog.messages


@pytest.mark.parametrize("device", DEVICES)
def test_a_volume_in_16_bits_runs_in_channels_last(device, caplog, monkeypatch):
    monkeypatch.setattr(layouts, "FASTER_LAST", {("cpu", 5, 2), *layouts.FASTER_LAST})
    layers = nn.Conv3d(2, 64, 3, bias=False), nn.InstanceNorm3d(64), nn.SiLU(), nn.MaxPool3d(2)
    model, x = nn.Sequential(*layers, nn.Conv3d(64, 3, 1)).to(device), torch.randn(2, 2, 6, 8, 10).to(device)
    options = {"force_disable_caches": True}
    found = step(model, torch.compile(model, backend="convgrad", options=options), x, autocast=True)
    assert "2 convolutions run in channels-last" in caplog.messages
    for ours, usual, exact in zip(
        found, step(model, model, x, autocast=True), step(model, model, x), strict=True
    ):
        assert ours.is_contiguous()
        assert (ours - exact).norm() <= 2 * (usual - exact).norm() + 0.01 * exact.norm()


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("mode", ["constant", "replicate", "reflect"])
@pytest.mark.parametrize("widths", [[0, 0, 0, 0], (1, -1, 0, 0)], ids=str)
def test_padding_by_nothing_is_a_copy(widths, mode, dynamic, caplog):
    def body(self, y):
        return self.conv(F.pad(y, widths, mode).tanh_()) + y

    traced = check(Network(body), torch.randn(3, 2, 8, 8), fullgraph=True, dynamic=dynamic)
    assert traced.has("_pad") == any(widths)
    assert "3 convolutions run in channels-last" in caplog.messages


def test_the_caller_may_change_an_input_that_was_padded_by_nothing():
    model, x = nn.Sequential(nn.ReplicationPad2d(0), nn.Conv2d(4, 4, 1)), torch.randn(2, 4, 5, 5)
    expected = torch.autograd.grad(model(x).sum(), model[1].weight)
    output = torch.compile(model, backend="convgrad")(x)
    x.zero_()
    torch.testing.assert_close(torch.autograd.grad(output.sum(), model[1].weight), expected)


def test_the_layout_stays_where_copies_would_cost_more(caplog):
    check(nn.Conv2d(4, 4, 3), torch.randn(3, 4, 8, 8))
    check(Network(_block), torch.randn(3, 2, 8, 8), Traced(["layout"]))
    assert caplog.text.count("the layout stays") == 1
    assert "channels-last" not in caplog.text


def _kept_as_data(self, y):
    self.kept.data = (y * 2).detach()
    return y + self.kept


def test_a_buffers_data_may_be_set():
    model = Network(_kept_as_data)
    model.register_buffer("kept", torch.zeros(3, 4, 6, 6))
    check(model, torch.randn(3, 2, 8, 8))


def test_dropout_draws_as_in_eager_mode_if_asked_to():
    model, x = Network(lambda _, y: F.dropout(y)), torch.randn(3, 2, 8, 8)
    outputs = []
    for run in (model, torch.compile(model, backend="convgrad", options={"fallback_random": True})):
        torch.manual_seed(1)
        with torch.no_grad():
            outputs.append(run(x))
    torch.testing.assert_close(*outputs)


def test_a_converted_norm_reads_channels_last_in_place():
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.InstanceNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 1))
    model, x, backend = model.to(memory_format=torch.channels_last), torch.randn(2, 2, 6, 6), Traced()
    ours = convgrad.nn.convert(copy.deepcopy(model))
    found = step(ours, torch.compile(ours, backend=backend), x)
    torch.testing.assert_close(found, step(model, model, x), rtol=1e-4, atol=1e-4)
    assert backend.has("conv_group_norm")
