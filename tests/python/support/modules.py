"""PyTorch modules beside their converted twins."""

import contextlib
import copy

import pytest
import torch
from torch import nn

import convgrad.nn

needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript"
)

# A different size, stride, padding and dilation on every axis: a module, and its input's shape.
LAYERS = {
    "1d": (lambda: nn.Conv1d(4, 6, 3, 2, 1, 2, groups=2), (3, 4, 11)),
    "2d": (lambda: nn.Conv2d(3, 4, (3, 2), (2, 1), (1, 2), (1, 2)), (2, 3, 7, 6)),
    "3d": (lambda: nn.Conv3d(2, 2, (1, 2, 3), (1, 2, 1), (0, 1, 2), groups=2, bias=False), (2, 2, 3, 4, 5)),
    "transposed-1d": (lambda: nn.ConvTranspose1d(2, 3, 3, 2, 1, 1), (2, 2, 5)),
    "transposed-2d": (
        lambda: nn.ConvTranspose2d(2, 2, (4, 5), (3, 2), (1, 2), (2, 3), 2, True, 4),
        (2, 2, 4, 4),
    ),
    "transposed-3d": (lambda: nn.ConvTranspose3d(2, 1, 2, (2, 1, 2)), (1, 2, 2, 3, 2)),
    "same": (lambda: nn.Conv2d(3, 8, (4, 2), padding="same", dilation=(1, 3)), (2, 3, 6, 5)),
    "reflect": (lambda: nn.Conv2d(2, 3, 3, padding=(1, 2), padding_mode="reflect"), (2, 2, 5, 4)),
    "circular": (lambda: nn.Conv1d(2, 3, 4, padding="same", padding_mode="circular"), (2, 2, 6)),
    "replicate": (lambda: nn.Conv3d(1, 2, 2, padding=1, padding_mode="replicate"), (1, 1, 2, 3, 2)),
    "no-batch": (lambda: nn.Conv2d(2, 3, 2, padding="valid"), (2, 4, 5)),
    "empty-batch": (lambda: nn.Conv2d(2, 3, 2), (0, 2, 4, 5)),
}


def twins(model, **backward):
    return model, convgrad.nn.convert(copy.deepcopy(model), **backward)


def layer_twins(name, **backward):
    """PyTorch's module, convgrad's, and an input, in float64."""
    make, shape = LAYERS[name]
    torch.manual_seed(0)
    return *twins(make().double(), **backward), torch.randn(shape, dtype=torch.float64, requires_grad=True)


def unit_layer(kind=nn.Conv1d):
    """One weight of 1."""
    layer = kind(1, 1, 1, bias=False)
    nn.init.ones_(layer.weight)
    return layer


def unit_gradients(layer):
    """Those of its input and its weight, at an input of 1."""
    x = torch.ones(1, 1, 1, requires_grad=True)
    return tuple(each.item() for each in torch.autograd.grad(layer(x), (x, layer.weight)))


def twice(dy):
    return 2 * dy


def loss_of(output):
    """Its gradient differs from element to element, and depends on the output."""
    weights = torch.arange(output.numel(), device=output.device).view(output.shape).cos()
    return (output.sin() * weights).sum()


def step(model, x):
    """The output, the input's gradient, then each parameter's."""
    x = x.detach().requires_grad_()
    output = model(x)
    return [output, *torch.autograd.grad(loss_of(output), [x, *model.parameters()])]


@contextlib.contextmanager
def saved_tensors():
    """Gives a list of those that autograd keeps meanwhile."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        yield saved


def saved_shapes(function):
    with saved_tensors() as saved:
        function()
    return [each.shape for each in saved]


def assert_near(actual, expected, tolerance):
    """Element by element, relative to its own size and its tensor's root mean square."""
    for ours, theirs in zip(actual, expected, strict=True):
        scale = theirs.detach().double().square().mean().sqrt().nan_to_num().item()
        torch.testing.assert_close(ours.double(), theirs.double(), rtol=tolerance, atol=tolerance * scale)


def convolve(x, weight):
    return torch.conv1d(x, weight)
