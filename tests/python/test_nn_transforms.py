"""Convolutions under torch.compile, torch.export and torch.func, and the registered operators."""

import itertools

import pytest
import torch
from torch import func, nn
from torch.testing import assert_close

import convgrad as cg
from convgrad._torch.geometry import geometry_of
from support.modules import assert_near, layer_twins, loss_of, step, twins

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def operators_in(graph):
    return {
        str(node.target).split(".")[1] for node in graph.nodes if str(node.target).startswith("convgrad.")
    }


@pytest.mark.parametrize("name", ["1d", "3d", "transposed-2d", "same", "reflect", "no-batch"])
def test_compile(name):
    theirs, ours, x = layer_twins(name)
    assert_close(step(torch.compile(ours, fullgraph=True, backend="aot_eager"), x), step(theirs, x))


@pytest.mark.parametrize(
    "rule", [None, lambda dy: cg.lazy(dy, channels=dy.sum((0, 2, 3)) > 0)], ids=["plain", "rule"]
)
def test_one_compiled_graph_serves_every_size(rule):
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    graphs = []
    backend = aot_autograd(
        fw_compiler=lambda module, _: graphs.append(module.graph) or make_boxed_func(module)
    )
    _, ours = twins(nn.Conv2d(3, 4, 3, 2, 1).to(memory_format=torch.channels_last), weight_rule=rule)
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend=backend)
    for shape in [(2, 3, 9, 11), (5, 3, 14, 8)]:
        x = torch.randn(shape)
        with torch.autocast("cpu", torch.bfloat16):
            assert_near(step(compiled, x), step(ours, x), 0.01)
    assert [operators_in(graph) for graph in graphs] == [{"conv"}, {"conv_backward"}]


def test_array_calls_in_compiled_code_break_the_graph_and_work():
    def gradient(x, dy):
        return cg.conv_weight(x + 1, (3, 2, 2), cg.lazy(dy * 2, channels=[1]))

    x, dy = torch.randn(2, 2, 5), torch.randn(2, 3, 4)
    with pytest.warns(UserWarning, match="conv_weight"):
        assert_close(torch.compile(gradient, backend="eager")(x, dy), gradient(x, dy))


def test_export():
    theirs, ours, x = layer_twins("2d")
    program = torch.export.export(ours, (x,))
    assert operators_in(program.graph) == {"autocast_for_convolution", "conv"}
    assert_close(step(program.module(), x), step(theirs, x))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    "name",
    [
        "conv",
        "conv_input",
        "conv_weight",
        "conv_backward",
        "per_sample_conv_weight",
    ],
)
def test_opcheck(name, transposed):
    plain = name in ("conv", "conv_input", "conv_weight")
    x, y = (torch.randn(shape, requires_grad=plain) for shape in [(2, 4, 7, 5), (2, 6, 3, 6)])
    x, y = (y, x) if transposed else (x, y)
    w, b = (torch.randn(shape, requires_grad=plain) for shape in [(6, 2, 3, 2), y.shape[1:2]])
    geometry = geometry_of(w.shape, (2, 1), (0, 1), 1, 2, transposed)
    edits = (
        torch.tensor(2.0),
        None,
        torch.tensor([1, 3]),
        None,
        torch.tensor(0.5),
        None,
        None,
        None,
        0.0,
        None,
    )
    leading = {
        "conv": (x, w, b),
        "input": (list(x.shape), w, y),
        "weight": (x, list(w.shape), y),
        "backward": (
            y,
            x,
            w,
            *edits,
            list(x.shape),
            None if transposed else list(w.shape),
            True,
            False,
            True,
            None,
        ),
    }
    arguments = (*leading[name.split("_")[-1]], *geometry, *([transposed] if plain else []))
    assert set(torch.library.opcheck(getattr(torch.ops.convgrad, name), arguments).values()) == {"SUCCESS"}


def value_and_gradients(model):
    def loss(x, weight, bias):
        return loss_of(func.functional_call(model, {"weight": weight, "bias": bias}, x))

    return func.grad_and_value(loss, (0, 1, 2))


@pytest.mark.parametrize("name", ["1d", "transposed-2d", "no-batch"])
def test_vmap_of_grad_over_any_of_the_operands(name):
    theirs, ours, x = layer_twins(name)
    for axes in list(itertools.product([None, 1], [None, 0], [None, 1]))[1:]:
        operands = [
            each if axis is None else torch.stack([each, each.sin(), each + 1], axis)
            for each, axis in zip((x, ours.weight, ours.bias), axes, strict=True)
        ]
        assert_close(*(torch.vmap(value_and_gradients(model), axes)(*operands) for model in (ours, theirs)))


def test_per_sample_gradients_by_nested_vmap_take_one_call(monkeypatch):
    theirs, ours, x = layer_twins("no-batch")
    calls, conv_weight = [], cg.conv_weight
    monkeypatch.setattr(cg._core, "conv_weight", lambda *a, **k: calls.append(k) or conv_weight(*a, **k))
    operands, axes = (torch.randn(2, 3, *x.shape, dtype=x.dtype), ours.weight, ours.bias), (0, None, None)
    assert_close(
        *(
            torch.vmap(torch.vmap(value_and_gradients(model), axes), axes)(*operands)
            for model in (ours, theirs)
        )
    )
    assert [call["per_sample"] for call in calls] == [True]


def test_autograd_through_vmap_of_grad():
    theirs, ours, x = layer_twins("no-batch")
    results = []
    for model in (ours, theirs):
        (_, dw, _), _ = torch.vmap(value_and_gradients(model), (0, None, None))(
            x.expand(2, *x.shape), *model.parameters()
        )
        results.append(torch.autograd.grad(loss_of(dw), (x, *model.parameters())))
    assert_close(*results)


@pytest.mark.parametrize("rule", [None, lambda dy: cg.lazy(dy, scale=2)], ids=["plain", "rule"])
def test_compiled_vmap_of_grad(rule):
    """A rule breaks the graph."""
    _, ours, x = layer_twins("no-batch", weight_rule=rule)
    function = torch.vmap(value_and_gradients(ours), (0, None, None))
    operands = (torch.stack([x, x.sin()]).detach(), ours.weight.detach(), ours.bias.detach())
    assert_close(
        torch.compile(function, fullgraph=not rule, backend="aot_eager")(*operands), function(*operands)
    )


def test_hessian():
    theirs, ours, x = layer_twins("circular")
    assert_close(func.hessian(lambda x: loss_of(ours(x)))(x), func.hessian(lambda x: loss_of(theirs(x)))(x))


def test_the_layout_with_symbolic_sizes():
    theirs, ours = twins(nn.Sequential(nn.Conv3d(3, 4, 2), nn.BatchNorm3d(4)))
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    video = torch.randn(2, 5, 3, 6, 7).transpose(1, 2)
    assert compiled(video).stride() == theirs(video).stride()
    video = video.to(memory_format=torch.channels_last_3d)
    assert compiled(video).is_contiguous(memory_format=torch.channels_last_3d)
