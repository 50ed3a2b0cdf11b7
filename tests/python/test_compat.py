"""convgrad.grad, and the convolution calls of convgrad.compat."""

import inspect

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import convgrad.grad
import convgrad.nn
from convgrad import _core
from convgrad.compat import aten, conv2d_backward, cudnn_convolution

GROUPS = 2


class Case:
    """Stride and padding differ on every axis, so that exchanging them shows."""

    def __init__(self, spatial, transposed=False):
        self.S, self.P, self.D = ([2, 1, 3][:spatial], [1, 2, 0][:spatial], [1, 2, 1][:spatial])
        self.O = [1, 0, 2][:spatial] if transposed else [0]
        shapes = [(2, 4, *[7, 6, 5][:spatial]), (4, 2, *[3, 2, 2][:spatial]), (4,)]
        self.x, self.w, self.b = (
            torch.randn(each, dtype=torch.float64, requires_grad=True) for each in shapes
        )
        self.geometry = (self.S, self.P, self.D, transposed, self.O, GROUPS)
        self.y = torch.ops.aten.convolution(self.x, self.w, self.b, *self.geometry)
        self.dy = torch.randn_like(self.y, requires_grad=True)
        self.dx, self.dw, self.db = torch.autograd.grad(self.y, (self.x, self.w, self.b), self.dy)


every_rank = pytest.mark.parametrize("spatial", [1, 2, 3])


@pytest.mark.parametrize("name", convgrad.grad.__all__)
def test_grad_is_torch_nn_grad(name):
    ours, theirs = getattr(convgrad.grad, name), getattr(torch.nn.grad, name)
    defaults = [
        [(key, each.default) for key, each in inspect.signature(f).parameters.items()] for f in (ours, theirs)
    ]
    assert defaults[0] == defaults[1]
    c = Case(int(name[4]))

    def call(function, operand, dy):
        leading = (c.x.shape, operand) if name.endswith("input") else (operand, c.w.shape)
        return function(*leading, dy, stride=c.S, padding=c.P, dilation=c.D, groups=GROUPS)

    operands = (c.w if name.endswith("input") else c.x, c.dy)
    assert_close(call(ours, *operands), call(theirs, *operands))
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(lambda *operands: call(ours, *operands), operands, fast_mode=True)


def test_grad_without_a_batch_axis():
    x, w, dy = torch.randn(2, 5), torch.randn(3, 2, 2), torch.randn(3, 4)
    assert_close(convgrad.grad.conv1d_input(x.shape, w, dy), functional.conv_transpose1d(dy, w))
    assert_close(
        convgrad.grad.conv1d_weight(x, w.shape, dy), torch.nn.grad.conv1d_weight(x[None], w.shape, dy[None])
    )


@every_rank
@pytest.mark.parametrize("flags", [(False, True), (True, False, False)], ids=["9-arguments", "10-arguments"])
def test_the_extensions(spatial, flags):
    c = Case(spatial)
    rest = (c.S, c.P, c.D, GROUPS, *flags)
    assert_close(cudnn_convolution.convolution(c.x, c.w, c.b, *rest), c.y)
    assert_close(cudnn_convolution.convolution(c.x, c.w, None, *rest), c.y - c.b.view(-1, *[1] * spatial))
    assert_close(cudnn_convolution.convolution_backward_input(c.x.shape, c.w, c.dy, *rest), c.dx)
    assert_close(cudnn_convolution.convolution_backward_weight(c.x, c.w.shape, c.dy, *rest), c.dw)
    rest = (c.P, c.S, c.D, GROUPS, *flags)
    assert_close(conv2d_backward.backward_input(list(c.x.shape), c.dy, c.w, *rest), c.dx)
    assert_close(conv2d_backward.backward(list(c.w.shape), c.dy, c.x, *rest), c.dw)


def test_flags_reach_c_and_a_single_entry_broadcasts(monkeypatch):
    layers, run = [], _core.eager_conv
    monkeypatch.setattr(_core, "eager_conv", lambda *args: layers.append(args[2].keywords()) or run(*args))
    x, w = torch.randn(1, 2, 5, 5), torch.randn(3, 2, 2, 2)
    output = cudnn_convolution.convolution(x, w, None, [2], (1,), [1], 1, False, True, False)
    assert_close(output, functional.conv2d(x, w, None, 2, 1))
    assert [layers[0][key] for key in ("benchmark", "deterministic", "allow_tf32")] == [False, True, False]


@every_rank
def test_the_removed_operators(spatial):
    c = Case(spatial)
    rest = (c.P, c.S, c.D, GROUPS, False, False, True)
    assert_close(aten.cudnn_convolution_backward_input(c.x.shape, c.dy, c.w, *rest), c.dx)
    assert_close(aten.cudnn_convolution_backward_weight(c.w.shape, c.dy, c.x, *rest), c.dw)
    assert_close(aten.cudnn_convolution_backward(c.x, c.dy, c.w, *rest, [True, True]), (c.dx, c.dw))
    assert_close(aten.cudnn_convolution_backward(c.x, c.dy, c.w, *rest, [False, True]), (None, c.dw))
    c = Case(spatial, transposed=True)
    assert_close(aten.cudnn_convolution_transpose_backward_input(c.dy, c.w, *rest), c.dx)
    assert_close(aten.cudnn_convolution_transpose_backward_weight(c.w.shape, c.dy, c.x, *rest), c.dw)
    both = aten.cudnn_convolution_transpose_backward(c.x, c.dy, c.w, c.P, c.O, *rest[1:], [True, True])
    assert_close(both, (c.dx, c.dw))


@every_rank
@pytest.mark.parametrize("transposed", [False, True])
def test_the_current_operators(spatial, transposed):
    c = Case(spatial, transposed)
    assert_close(aten.convolution(c.x, c.w, c.b, *c.geometry), c.y)
    assert_close(aten.convolution_backward(c.dy, c.x, c.w, [4], *c.geometry, [True] * 3), (c.dx, c.dw, c.db))
    no_x, no_w = (torch.full((1,), torch.nan).expand(each.shape) for each in (c.x, c.w))
    assert_close(
        aten.convolution_backward(c.dy, no_x, c.w, None, *c.geometry, [True, False, False]),
        (c.dx, None, None),
    )
    assert_close(
        aten.convolution_backward(c.dy, c.x, no_w, None, *c.geometry, [False, True, True]), (None, c.dw, c.db)
    )


@pytest.mark.parametrize("name", [name for name in aten.__all__ if not name.startswith("cudnn")])
def test_argument_names_are_those_of_the_installed_schema(name):
    schema = getattr(torch.ops.aten, name).default._schema
    assert list(inspect.signature(getattr(aten, name)).parameters) == [each.name for each in schema.arguments]


def test_wrong_calls():
    x, w, dy = torch.ones(1, 2, 49, 49), torch.ones(3, 2, 3, 3), torch.ones(1, 3, 46, 46)
    with pytest.raises(ValueError, match=r"grad_output has height 46, .* gives 47"):
        convgrad.grad.conv2d_weight(x, w.shape, dy)
    with pytest.raises(TypeError, match="input_size should be a tuple or list of ints"):
        convgrad.grad.conv2d_input(x, w, dy)
    with pytest.raises(ValueError, match=r"weight_size has shape .* a 3D convolution"):
        convgrad.grad.conv3d_weight(x, w.shape, dy)
    with pytest.raises(ValueError, match="output_mask should be a tuple or list of 3"):
        aten.convolution_backward(dy, x, w, None, [1], [0], [1], False, [0], 1, [True, True])


def test_overloads_and_other_operators():
    c = Case(2)
    assert_close(aten.convolution.default(c.x, c.w, c.b, *c.geometry), c.y)
    assert aten.threshold_backward is torch.ops.aten.threshold_backward
    assert not hasattr(aten, "no_such_operator")
    assert not hasattr(aten, "__path__")


def test_sizes_may_hold_numpy_ints():
    c = Case(2)
    rest = (c.dy, c.S, c.P, c.D, GROUPS)
    assert_close(convgrad.grad.conv2d_input(tuple(np.array(c.x.shape)), c.w, *rest), c.dx)
    assert_close(convgrad.grad.conv2d_weight(c.x, list(np.array(c.w.shape)), *rest), c.dw)


@pytest.mark.parametrize("last", range(3), ids=["grad_output", "input", "weight"])
def test_convolution_backward_has_atens_layouts(last):
    operands = [torch.randn(2, 4, 6, 6), torch.randn(2, 3, 8, 8), torch.randn(4, 3, 3, 3)]
    operands[last] = operands[last].to(memory_format=torch.channels_last)
    rest = (None, [1], [0], [1], False, [0], 1, [True, True, False])
    ours, theirs = (each.convolution_backward(*operands, *rest)[:2] for each in (aten, torch.ops.aten))
    assert_close(ours, theirs, check_stride=True, atol=1e-4, rtol=1e-4)


def test_saved_statistics_can_be_written_apart():
    _, mean, invstd = aten.native_batch_norm(torch.randn(4, 3), None, None, None, None, True, 0.1, 1e-5)
    factor = torch.ones(3, requires_grad=True)
    loss = (factor * mean).sum()
    invstd.pow_(-2)
    assert_close(torch.autograd.grad(loss, factor)[0], mean)


def test_autocast_leaves_the_general_convolution_alone_on_a_cpu():
    arguments = (torch.randn(2, 3, 5), torch.randn(4, 3, 2), None, [1], [0], [1], False, [0], 1)
    with torch.autocast("cpu"):
        expected = torch.convolution(*arguments)
        with convgrad.nn.route():
            routed = torch.convolution(*arguments)
        assert_close([aten.convolution(*arguments), routed], [expected] * 2)
