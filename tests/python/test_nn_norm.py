"""The batch-norm modules, and the batch-norm calls of convgrad.compat."""

import itertools
import pickle
from functools import partial

import pytest
import torch
from torch import func, nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrize
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import convgrad.nn
from convgrad.compat import aten
from convgrad.nn import functional
from support.modules import assert_near, loss_of, saved_shapes, step, twins

SHAPES = {
    "BatchNorm1d": (5, 3),
    "BatchNorm2d": (2, 3, 4, 5),
    "BatchNorm3d": (2, 3, 2, 3, 4),
    "SyncBatchNorm": (2, 3, 5),
}
OPTIONS = [{}, {"momentum": None, "eps": 0.1}, {"affine": False}, {"track_running_stats": False}]


def norm_twins(kind="BatchNorm2d", **options):
    torch.manual_seed(0)
    module = getattr(nn, kind)(3, **options).double()
    for each in module.parameters():
        nn.init.normal_(each)
    return *twins(module), torch.randn(SHAPES[kind], dtype=torch.float64, requires_grad=True)


def assert_same_life(ours, theirs, x, call):
    """Two training steps, then one in evaluation."""
    for index, training in enumerate([True, True, False]):
        ours.train(training)
        assert_close(step(call, x + index), step(theirs.train(training), x + index))
        assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("kind", SHAPES)
def test_outputs_gradients_and_state_are_pytorchs(kind, options):
    theirs, converted, x = norm_twins(kind, **options)
    ours = getattr(convgrad.nn, kind)(3, **options).double()
    ours.load_state_dict(theirs.state_dict())
    assert type(pickle.loads(pickle.dumps(converted))) is type(ours)
    assert_same_life(ours, theirs, x, ours)


@pytest.mark.parametrize("options", OPTIONS[:3], ids=str)
def test_compile(options):
    theirs, ours, x = norm_twins(**options)
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager", dynamic=not options)
    assert_same_life(ours, theirs, x, compiled)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("wanted", ["input", "input weight bias", "weight", "bias"])
def test_higher_derivatives(wanted, training):
    _, ours, x = norm_twins()
    tensors = {"input": x, "weight": ours.weight, "bias": ours.bias}
    inputs = [each.requires_grad_(name in wanted) for name, each in tensors.items()]

    def function(x, weight, bias):
        return functional.batch_norm(x, ours.running_mean, ours.running_var, weight, bias, training).sin()

    options = {"check_batched_grad": True, "fast_mode": True}
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(function, inputs, **options)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("options", [{}, {"affine": False}], ids=str)
def test_batches_and_tangents_of_grad_output(options, training):
    *models, x = norm_twins(**options)
    dys, results = torch.randn(2, *x.shape, dtype=x.dtype), []
    for model in models:
        inputs = (x, *model.parameters())
        gradients = partial(torch.autograd.grad, model.train(training)(x), inputs, retain_graph=True)
        with forward_ad.dual_level():
            tangents = [
                forward_ad.unpack_dual(each).tangent for each in gradients(forward_ad.make_dual(*dys))
            ]
        assert_close(tangents, gradients(dys[1]))
        results.append([gradients(dys, is_grads_batched=True), torch.vmap(gradients)(dys)])
    assert_close(*results)


def test_torch_func_through_the_aten_backward_call():
    x, dy, vector = torch.randn(2, 3, 4), torch.randn(2, 3, 4), torch.rand(3) + 1

    def loss(dy, operators):
        rest = (vector, vector, vector, None, None, False, 1e-5, [True] * 3)
        return loss_of(operators.native_batch_norm_backward(dy, x, *rest)[0])

    assert_close(func.grad(loss)(dy, aten), func.grad(loss)(dy, torch.ops.aten))


def test_torch_func():
    theirs, ours, x = norm_twins(track_running_stats=False)
    batches = torch.stack([x, x.sin()])
    assert_close(*(torch.vmap(func.grad(lambda x, m=m: loss_of(m(x))))(batches) for m in (ours, theirs)))


def test_a_frozen_layer_saves_no_input():
    _, ours, x = norm_twins()
    assert x.shape in saved_shapes(lambda: ours.eval()(x))
    assert x.shape not in saved_shapes(lambda: ours.requires_grad_(False)(x))


def test_16_bit_channels_last_data_with_float32_parameters():
    theirs, ours, x = norm_twins()
    x = x.bfloat16().to(memory_format=torch.channels_last)
    with torch.autocast("cpu", torch.bfloat16):
        results = step(ours.float(), x)
    assert [each.dtype for each in results] == [torch.bfloat16] * 2 + [torch.float32] * 2
    assert results[0].stride() == results[1].stride() == x.stride()
    assert_near(results, step(theirs, x.double()), 0.03)


def test_an_empty_batch_and_wrong_calls_leave_the_statistics():
    theirs, ours, x = norm_twins()
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        ours(x[:1, :, :1, :1])
    with pytest.raises(ValueError, match="weight has shape"):
        ours(x[:, :2])
    with pytest.raises(TypeError, match="bias has type float"):
        functional.batch_norm(x, None, None, bias=1.0, training=True)
    with pytest.raises(TypeError, match="input has type list"):
        functional.batch_norm([], None, None, training=True)
    with pytest.raises(TypeError, match="for a cumulative average"):
        functional.batch_norm(x, ours.running_mean, ours.running_var, training=True, momentum=None)
    assert ours.num_batches_tracked == 0
    assert not any(each.any() for each in step(ours, x[:0]))
    assert_close([ours.running_mean, ours.running_var], [theirs.running_mean, theirs.running_var])


class Tagged(torch.Tensor):
    pass


def compiled(module, x):
    torch.compiler.reset()
    return torch.compile(module, backend="aot_eager")(x)


def under_a_mode(module, x):
    with FlopCounterMode(display=False):
        return module(x)


def with_a_tangent(module, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(module(forward_ad.make_dual(x, x))).primal


ROUTES = [
    pytest.param(lambda module, x: module(x), id="eager"),
    pytest.param(lambda module, x: module(x.as_subclass(Tagged)), id="subclass"),
    compiled,
    under_a_mode,
    with_a_tangent,
]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("route", ROUTES)
def test_a_large_running_variance_does_not_cancel_the_new_one(route, device):
    layer = convgrad.nn.BatchNorm1d(1, momentum=1.0, device=device)
    layer.running_var.fill_(1e8)
    route(layer, torch.tensor([[1.0], [2.0], [3.0]], device=device))
    assert [each.item() for each in layer.buffers()] == pytest.approx([2, 1, 1])


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("options", "shape", "message"),
    [({"eps": 0}, (3, 1), "eps is 0"), ({}, (1, 1), "more than 1 value"), ({}, (3, 2), "has shape")],
)
def test_every_route_refuses_before_it_writes(route, options, shape, message):
    layer = convgrad.nn.BatchNorm1d(1, **options)
    with pytest.raises(ValueError, match=message):
        route(layer, torch.full(shape, 5.0))
    assert [each.item() for each in layer.buffers()] == [0, 1, 0]


@pytest.mark.parametrize("training", [False, True])
def test_an_empty_tensor_of_one_axis(training):
    assert functional.batch_norm(torch.ones(0), torch.zeros(0), torch.ones(0), training=training).shape == (
        0,
    )


def test_more_than_three_spatial_axes():
    theirs, ours, _ = norm_twins("SyncBatchNorm")
    assert_same_life(ours, theirs, torch.randn(2, 3, 2, 3, 2, 4, dtype=torch.float64), ours)


def test_autograd_notices_that_the_count_of_batches_has_changed():
    _, ours, x = norm_twins()
    loss = (x * ours.num_batches_tracked).sum()
    ours(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    "name", ["whole", "frozen", "group", "statistics", "apply", "backward", "backward_sums", "backward_apply"]
)
def test_opcheck(name):
    x, dy = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last), torch.randn(2, 3, 4, 5)
    weight, bias, mean, invstd = (torch.rand(3) for _ in range(4))
    if name in ("whole", "frozen", "group", "apply"):
        x, weight = x.requires_grad_(), weight.requires_grad_()
    operands = (dy, x, weight, mean, invstd)
    arguments = {
        "whole": (x, weight, bias, None, mean, invstd, torch.tensor(3), 0.1, 1e-5),
        "group": (x, weight, bias, dy, 3, 1e-5, "silu"),
        "frozen": (x, weight, bias, dy, mean, invstd, None, 0.0, 1e-5, "leaky_relu", 0.2),
        "statistics": (x,),
        "apply": (x, mean, invstd, weight, None, True),
        "backward": (*operands, True, [True, False, True]),
        "backward_sums": operands,
        "backward_apply": (*operands, bias, bias + 1),
    }[name]
    name = {"whole": "batch_norm", "frozen": "frozen_batch_norm", "group": "group_norm"}.get(
        name, f"batch_norm_{name}"
    )
    results = torch.library.opcheck(getattr(torch.ops.convgrad, name), arguments)
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("training", [False, True])
def test_the_aten_calls(training):
    theirs, ours, x = norm_twins()
    state, eps = (ours.running_mean, ours.running_var), ours.eps
    expected = theirs.train(training)(x)
    dy = torch.randn_like(x)
    gradients = torch.autograd.grad(expected, (x, theirs.weight, theirs.bias), dy)
    arguments = (x, ours.weight, ours.bias, *state, training, 0.1, eps)
    copies = [each.clone() if torch.is_tensor(each) else each for each in arguments]
    output, mean, invstd, reserve, index = results = aten._batch_norm_impl_index(*arguments, True)
    assert_close(results, torch.ops.aten._batch_norm_impl_index(*copies, True))
    assert_close(state, (theirs.running_mean, theirs.running_var))
    assert_close(aten.native_batch_norm(*copies), (output, mean, invstd))
    assert_close(torch.autograd.grad(output, (x, ours.weight, ours.bias), dy), gradients)

    saved = (ours.weight, *state, mean, invstd)
    for mask in itertools.product([False, True], repeat=3):
        wanted = tuple(each if want else None for each, want in zip(gradients, mask, strict=True))
        assert_close(aten.native_batch_norm_backward(dy, x, *saved, training, eps, mask), wanted)
        assert_close(
            aten._batch_norm_impl_index_backward(index, x, dy, *saved, training, eps, mask, reserve), wanted
        )
        for update in {False, training}:  # what was saved decides
            assert_close(aten.batch_norm_backward(dy, x, *saved, update, eps, mask, reserve), wanted)


def test_training_gradients_need_saved_statistics():
    x, ones, empty = torch.ones(2, 3), torch.ones(3), torch.empty(0)
    with pytest.raises(ValueError, match="save_mean is None or empty"):
        aten.batch_norm_backward(x, x, ones, ones, ones, empty, empty, True, 1e-5, [True] * 3, empty)


def test_convert_sync_batchnorm_converts_or_names_each():
    class Preset(nn.BatchNorm2d):
        def __init__(self):
            super().__init__(3, eps=0.1)

    class Fused(nn.BatchNorm2d):
        def forward(self, x):
            return super().forward(x).relu()

    parametrized = parametrize.register_parametrization(nn.BatchNorm2d(3), "weight", nn.Softplus())
    model, x, group = (
        nn.Sequential(Preset(), parametrized, Fused(3)).eval(),
        torch.randn(2, 3, 4, 4),
        object(),
    )
    expected = model(x)
    with pytest.warns(UserWarning, match=r"not synchronised.*: 2 \(Fused\)$"):
        convgrad.nn.SyncBatchNorm.convert_sync_batchnorm(model, group)
    assert [isinstance(each, convgrad.nn.SyncBatchNorm) for each in model] == [True, True, False]
    assert model[0].process_group is model[1].process_group is group
    assert_close(model(x), expected)


def test_running_statistics_that_want_a_gradient_get_it():
    x, mean, variance = (
        torch.rand(size, dtype=torch.float64).add_(1).requires_grad_() for size in ((4, 3), 3, 3)
    )
    assert torch.autograd.gradcheck(functional.batch_norm, (x, mean, variance), check_forward_ad=True)
    assert_close(
        torch.func.grad(lambda mean: functional.batch_norm(x, mean, variance).sum())(mean),
        -4 * (variance + 1e-5).rsqrt(),
    )
