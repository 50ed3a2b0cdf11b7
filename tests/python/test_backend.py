"""torch.compile(backend="convgrad"). Most tests leave out Inductor, which takes long and changes no value."""

import copy
import functools
import operator
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import convgrad as cg
import convgrad.nn
from convgrad import _core
from convgrad._backend import FUSIONS, loads, rewrite
from convgrad._backend import steps as backend_steps
from convgrad._backend.graph import name_of
from support.backend import (
    DEVICES,
    Block,
    Planned,
    Traced,
    check,
    image,
    image_like_outputs,
    step,
)
from support.modules import saved_shapes

pytestmark = pytest.mark.usefixtures("fresh_backend")


@pytest.fixture
def _every_map_moves(monkeypatch):
    monkeypatch.setattr(loads, "may_pay", lambda *_: True)
    monkeypatch.setattr(loads, "_raises_peak", lambda *_: False)


def _unassigned(y):
    y.relu_()
    return y


ACTIVATIONS = [
    *(
        each(inplace=inplace)
        for each in (nn.ReLU, nn.ReLU6, nn.SiLU, nn.Hardswish)
        for inplace in (False, True)
    ),
    *(nn.LeakyReLU(0.2, True), nn.GELU(), torch.relu, torch.relu_, F.relu6, F.leaky_relu_, _unassigned),
    *(lambda y: y.relu(), lambda y: y * y.sigmoid(), lambda y: torch.sigmoid(y).mul(y)),
    lambda y: F.relu(F.dropout(y, 0.0), True),
]
INDUCTORS_ACTIVATIONS = [nn.ELU(inplace=True), nn.Mish(), torch.tanh, lambda y: y * F.softplus(y).tanh()]
SUMS = [operator.add, operator.iadd, torch.add, lambda y, r: y.add_(r), lambda y, r: r + y]


def random_chain(rng, converted):
    """Only a converted norm can be compiled with a momentum of None."""
    rank = rng.randint(1, 3)
    norm = rng.choice(
        [
            getattr(nn, f"BatchNorm{rank}d")(
                4, affine=rng.random() < 0.8, momentum=rng.choice([0.3, 0.3, None if converted else 1.0])
            ),
            getattr(nn, f"InstanceNorm{rank}d")(
                4, affine=rng.random() < 0.5, track_running_stats=rng.random() < 0.3
            ),
            nn.GroupNorm(rng.choice([1, 2, 4]), 4),
        ]
    )
    activation, add, padding = (
        rng.choice(ACTIVATIONS + INDUCTORS_ACTIVATIONS),
        rng.choice([None, *SUMS]),
        rng.choice([(0, 0), rng.choices(range(3), k=2)]),
    )

    def body(self, x):
        y = self.norm(self.conv(x))
        y = activation(y if add is None else add(y, self.other(x)))
        return self.other(F.pad(y, padding)) if any(padding) else self.last(self.conv(y)) + y

    model = Block(body, norm, rank, bias=rng.random() < 0.6)
    model.last = rng.choice([nn.Identity(), getattr(nn, f"BatchNorm{rank}d")(4)])
    model.train(rng.random() < 0.7)
    x = torch.randn(3, 4, *(5, 6, 2)[:rank])
    return model, x.movedim(1, -1).contiguous().movedim(-1, 1) if rng.random() < 0.5 else x


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.usefixtures("_every_map_moves")
@pytest.mark.parametrize("seed", range(10 + 2 * len(FUSIONS)))
def test_random_chains_match_float64(seed, device):
    model, x = random_chain(random.Random(seed), seed % 2)
    forbid = [(), *zip(FUSIONS)][max(seed // 2 - 4, 0)]
    traced = check(model.to(device), x.to(device), backend=Traced(forbid), converted=seed % 2, steps=2)
    assert not traced.has("aten.convolution", "native_batch_norm", "native_group_norm")


@pytest.mark.parametrize("device", DEVICES)
def test_zeros_that_a_model_pads_with_are_terms_of_the_sums(device):
    model = nn.Sequential(nn.ZeroPad2d(1), nn.Conv2d(1, 1, 3)).to(device)
    output = torch.compile(model, backend=Traced(), fullgraph=True)(image(device)[:, :1])
    grad = torch.ones_like(output)
    grad[0, 0, 0, 0] = torch.nan
    output.backward(grad)
    assert model[1].weight.grad.isnan().all()


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_an_activation_is_fused_however_it_is_spelt(activation):
    traced = check(Block(lambda self, x: activation(self.norm(x))), image())
    assert not traced.has("relu", "tanh", "silu", "gelu", "swish", "sigmoid", "threshold", "aten.add")


@pytest.mark.parametrize("converted", [False, True])
def test_a_residual_block_is_left_with_no_elementwise_step(converted, caplog):
    torchvision = pytest.importorskip("torchvision")
    shortcut = nn.Sequential(nn.Conv2d(4, 8, 1), nn.BatchNorm2d(8))
    model = torchvision.models.resnet.Bottleneck(4, 2, downsample=shortcut)
    traced = check(model, image(), converted=converted)
    assert not traced.has("relu", "threshold")
    assert {"bn3: batch norm + residual + relu", "downsample.1: batch norm"} <= set(caplog.messages)


def two_blocks(last=True):
    resnet = pytest.importorskip("torchvision").models.resnet
    shortcut = nn.Sequential(nn.Conv2d(4, 8, 1, 2), nn.BatchNorm2d(8, track_running_stats=False))
    model = nn.Sequential(
        resnet.BasicBlock(4, 4), resnet.Bottleneck(4, 2, 2, shortcut), resnet.BasicBlock(8, 8)
    )
    return model.to(memory_format=torch.channels_last if last else torch.contiguous_format)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("forbid", [(), ["statistics"], ["gradient_sums"], ["skip"]], ids=str)
def test_each_convolution_is_joined_with_the_norm_that_reads_it(forbid, device, caplog):
    last = not forbid
    x = image(device).to(memory_format=torch.channels_last if last else torch.contiguous_format)
    traced = check(two_blocks(last).to(device), x, backend=Traced(forbid), steps=2)
    counts = [
        traced.operators.count(f"convgrad.{name}.default")
        for name in ("conv_batch_norm", "conv_norm_backward")
    ]
    assert counts == [
        8 * ("statistics" not in forbid),
        ("gradient_sums" not in forbid) * (4 if "skip" in forbid else 6),
    ]
    assert caplog.text.count("skip + relu") == 2 * (last or "statistics" in forbid)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.usefixtures("_every_map_moves")
@pytest.mark.parametrize("forbid", [(), ["map"], ["gradient_map"], ["gradient_sums"]], ids=str)
def test_a_map_goes_with_the_convolution_that_reads_it(forbid, device, caplog):
    x = image_like_outputs(device)
    check(two_blocks().to(device), x, backend=Traced(forbid), steps=2)
    assert caplog.text.count("map + convolution") == 6 * ("map" not in forbid)
    assert caplog.text.count("map + input's gradient") == 8 * ("gradient_map" not in forbid)


def test_the_last_norms_map_stays_apart_for_the_peak_of_memory(caplog, monkeypatch):
    monkeypatch.setattr(loads, "may_pay", lambda *_: True)
    check(two_blocks(), image_like_outputs("cpu"))
    assert caplog.text.count("would raise the peak") == 1
    assert caplog.text.count("map + input's gradient") == 7


@pytest.mark.gpu
@pytest.mark.parametrize("autocast", [False, True])
def test_a_large_network_is_as_close_to_float64_with_its_maps_on_the_loads(autocast, caplog):
    resnet = pytest.importorskip("torchvision").models.resnet
    model = (
        nn.Sequential(*[resnet.Bottleneck(256, 64) for _ in range(2)])
        .cuda()
        .to(memory_format=torch.channels_last)
    )
    x = torch.randn(48, 256, 56, 56, device="cuda").to(memory_format=torch.channels_last)
    models = [copy.deepcopy(model) for _ in range(3)]
    exact = step(models[0].double(), models[0], x.double())
    x = x.bfloat16() if autocast else x
    usual = step(models[1], models[1], x, autocast=autocast)
    found = step(models[2], torch.compile(models[2], backend=Traced(), fullgraph=True), x, autocast=autocast)
    assert "map + convolution" in caplog.text
    assert "map + input's gradient" in caplog.text
    for ours, theirs, right in zip(found, usual, exact, strict=True):
        error, usual_error = ((each.double() - right).norm() for each in (ours, theirs))
        assert error <= 2 * usual_error + 1e-3 * right.double().norm()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize(
    ("body", "joins"),
    [
        (lambda self, x: torch.cat([self.conv(z := self.norm(x)), z], 1), 1),
        (lambda self, x: torch.cat([x, self.conv(x)], -3), 1),
        (lambda self, x: torch.cat([self.conv(x), self.other(x)], 1), 1),
        (lambda self, x: torch.cat([self.conv(x), x], 2), 0),
        (lambda self, x: torch.cat([y := self.conv(x), self.norm(y)], 1), 0),
        (lambda self, x: torch.cat([self.conv(x), x.cos()], 1), 0),
    ],
)
def test_a_convolution_writes_into_a_concatenation(body, joins, layout, device):
    model = Block(body, bias=True).to(device, memory_format=layout)
    traced = check(model, image_like_outputs(device, layout), dynamic=True)
    assert traced.operators.count("convgrad.conv_cat.default") == joins


def _norm_of_itself(self, x):
    y = self.conv(x)
    return F.batch_norm(y, None, None, y.mean((0, 2, 3)), training=True)


def _three_readers(self, x):
    z = (self.norm(x) + x.cos()).relu()
    return self.conv(z) * self.other(z) + z


def _broadcast_gradient(self, x):
    z = self.norm(x)
    return self.conv(z) + z.sum()


def _crossed(self, x):
    one = self.conv(x)
    gate, other = one.sigmoid() * x, self.other(x)
    return (self.norm(one) + other).relu() * (F.batch_norm(other, None, None, training=True) + gate).relu()


def _own_residual(self, x):
    z = self.norm(self.conv(x)).relu()
    return F.batch_norm(self.other(z), None, None, z.mean((0, 2, 3)), training=True) + z


@pytest.mark.usefixtures("_every_map_moves")
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "body", [_norm_of_itself, _three_readers, _broadcast_gradient, _crossed, _own_residual]
)
def test_joining_keeps_every_other_reader(body, dynamic):
    check(Block(body), image(), dynamic=dynamic)


def _read_before(self, x):
    y = self.norm(x)
    mean = y.mean()
    return y.relu_() + mean


def _view_before(self, x):
    y = self.norm(x)
    flat = y.flatten(2)
    y.relu_()
    return flat


def _into_a_read_residual(self, x):
    skip = self.other(x)
    alias = skip[:, :2]
    skip += self.norm(x)
    return torch.cat([skip.relu(), alias], 1)


def _input_changes(self, x):
    x = x * 2
    with torch.no_grad():
        y = self.norm(x)
        x.mul_(3)
        y = y + x
    return y * x


def _norm_twice(self, x):
    return (self.norm(x) + self.norm(self.conv(x) * 3)).relu()


def _no_grad_between(self, x):
    y = self.norm(x)
    with torch.no_grad():
        z = y.relu()
    return z * x


def _reshaped(self, x):
    return F.silu(self.norm(self.conv(x))).unsqueeze_(0).transpose_(1, 2) * 2


def _bias_changes(activation, self, x):
    y = self.other(activation(self.norm(self.conv(x))))
    with torch.no_grad():
        self.norm.bias.add_(1)
    return y


def _shared_convolution(self, x):
    y = self.conv(x)
    return (self.norm(y) + y).relu()


@pytest.mark.parametrize(
    ("body", "remark"),
    [
        (_read_before, "no activation, as the output has another reader"),
        (_view_before, "no activation, as the output has another reader"),
        (_into_a_read_residual, "no residual, as it is changed in place"),
        (_input_changes, "no residual, as the norm's operands or the mode change"),
        (_norm_twice, "no residual, as the norm's operands or the mode change"),
        (_no_grad_between, "no activation, as the mode changes"),
        (_reshaped, "norm: batch norm; no activation"),
        (functools.partial(_bias_changes, F.relu), "the bias, which changes later"),
        (functools.partial(_bias_changes, F.mish), "norm: its map is inlined"),
        (_shared_convolution, "norm: batch norm + residual + relu"),
        (lambda self, x: self.norm(x) + x.mean(0), "no residual, as it is broadcast"),
        (lambda self, x: self.norm(x).add(x, alpha=2), "norm: its map is inlined"),
        (lambda self, x: (y := self.norm(x)) + y, "no residual, as it is broadcast, or the norm's own"),
        (lambda self, x: F.gelu(self.norm(x), approximate="tanh"), "norm: its map is inlined"),
        (lambda self, x: F.hardtanh(self.norm(x)), "norm: its map is inlined"),
        (lambda self, x: self.conv(x[0]), "conv: convolution\n"),
        (lambda self, x: torch.vmap(lambda each: self.conv(each))(x[:, None]), "left to Inductor"),
    ],
)
def test_what_cannot_be_fused_is_right_and_logged(body, remark, caplog):
    check(Block(body, bias=True), image())
    assert remark in caplog.text


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("pool", "last", "gathers"),
    [
        (nn.MaxPool2d(3, 2, 1), True, True),
        (nn.MaxPool2d((2, 3), ceil_mode=True, dilation=2), False, True),
        (nn.MaxPool2d((2, 1), (3, 2), (1, 0)), True, True),
        (nn.MaxPool2d(3, 1), False, False),
    ],
    ids=str,
)
def test_a_pool_lets_go_of_the_norms_output(pool, last, gathers, device):
    model, x = nn.Sequential(nn.BatchNorm2d(4), nn.ReLU(True), pool).to(device), image(device)
    x = x.contiguous(memory_format=torch.channels_last) if last else x
    assert check(model, x).has("with_indices_backward") != gathers
    model.to(device)
    saved = saved_shapes(lambda: torch.compile(model, backend=Traced())(x.double().requires_grad_()))
    assert saved.count(x.shape) == 1


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("shape", "last", "keywords", "repeats"),
    [
        ((2, 4, 3, 5), True, {"scale_factor": 2.0}, True),
        ((2, 4, 3, 5, 2), False, {"scale_factor": (1, 2, 4), "mode": "nearest-exact"}, True),
        ((2, 4, 3), False, {"scale_factor": 3}, False),
        ((2, 4, 3, 5), False, {"scale_factor": 2, "mode": "bilinear"}, False),
    ],
)
def test_nearest_upsampling_is_a_repetition(shape, last, keywords, repeats, device, caplog):
    x = torch.randn(shape, device=device)
    model = Block(lambda self, x: F.interpolate(self.conv(x), **keywords).relu_(), rank=len(shape) - 2)
    check(model.to(device), x.contiguous(memory_format=torch.channels_last) if last else x)
    assert ("upsampling by repetition" in caplog.text) == repeats


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize(
    ("pixels", "last", "keywords", "gathers"),
    [
        ((3, 5, 2), True, {"scale_factor": 2, "mode": "trilinear"}, True),
        ((4, 6), False, {"scale_factor": (1.5, 1), "mode": "bilinear"}, True),
        ((1, 7), True, {"size": (5, 57), "mode": "bilinear"}, True),
        ((9,), False, {"size": 10, "mode": "linear"}, True),
        ((5,), False, {"scale_factor": 1.5, "mode": "linear"}, False),
        ((4, 6), False, {"size": (8, 3), "mode": "bilinear"}, False),
        ((4, 6), False, {"scale_factor": 2, "mode": "bicubic"}, False),
    ],
)
def test_linear_upsampling_gathers_its_gradient(
    pixels, last, keywords, gathers, align_corners, device, caplog
):
    def body(self, x):
        return F.interpolate(self.conv(x), align_corners=align_corners, **keywords).relu_()

    x = torch.randn(2, *pixels, 4, device=device).movedim(-1, 1)
    check(Block(body, rank=len(pixels)).to(device), x if last else x.contiguous())
    assert ("whose gradient is gathered" in caplog.text) == gathers


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_norm_reads_a_global_pools_gradient_as_it_is_expanded(dynamic, device, monkeypatch):
    strides, run = [], _core.run_norm_backward
    monkeypatch.setattr(
        _core, "run_norm_backward", lambda *each: strides.append(each[2].stride()) or run(*each)
    )
    model = Block(lambda self, x: F.adaptive_avg_pool2d(F.silu(self.norm(self.conv(x))), 1)).to(device)
    check(model, image(device), backend="convgrad", dynamic=dynamic)
    assert strides[-1][2:] == (0, 0)


def test_a_loss_may_be_part_of_the_graph():
    check(Block(lambda self, x: (self.norm(self.conv(x)) * x).sum() + self.other(x).mean()), image())


def test_an_exported_converted_model_is_compiled():
    model = convgrad.nn.convert(
        nn.Sequential(nn.Conv2d(4, 4, 3), nn.GroupNorm(2, 4), nn.BatchNorm2d(4).eval())
    )
    x = image().contiguous(memory_format=torch.channels_last)
    program = torch.export.export(model, (x,)).module()
    torch.testing.assert_close(
        step(model, torch.compile(program, backend=Traced()), x), step(model, model, x)
    )


def _reads_statistics_first(self, x):
    y = self.conv(x)
    old = (self.norm.running_mean * 1.5 + self.norm.num_batches_tracked)[:, None, None]
    mean, var = self.norm.running_mean.repeat(2), self.norm.running_var.repeat(2)
    earlier = mean * 2
    ghost = (
        F.batch_norm(torch.cat([y, x], 1), mean, var, training=True) + (mean + var + earlier)[:, None, None]
    )
    return self.norm(y) + old + ghost[:, 2:6]


@pytest.mark.parametrize("backend", ["inductor", "convgrad"])
def test_inductor_reads_running_statistics_before_they_move(backend):
    check(Block(_reads_statistics_first), image(), backend=backend, converted=backend == "inductor", steps=2)


def test_a_view_gets_the_layout_that_was_traced():
    model = Block(lambda self, x: self.norm(x).relu().view(3, -1), nn.InstanceNorm2d(4))
    check(model, image().to(memory_format=torch.channels_last))


@pytest.mark.parametrize("norm", [nn.BatchNorm2d(4), nn.BatchNorm2d(4, affine=False), nn.GroupNorm(4, 4)])
def test_a_bias_that_is_not_finite_still_shows(norm):
    model, x = Block(lambda self, x: self.norm(self.conv(x)), norm, bias=True).double(), image().double()
    model.conv.bias.data[1:3] = torch.tensor([torch.inf, torch.nan])
    ours = copy.deepcopy(model)
    found, expected = step(ours, torch.compile(ours, backend=Traced()), x), step(model, model, x)
    for pair in zip(found, expected, strict=True):
        torch.testing.assert_close(*(each if each is None else each.nan_to_num(9, 9, 9) for each in pair))


def test_a_bias_is_added_before_the_sum_is_rounded():
    model = nn.Sequential(nn.Conv1d(2, 1, 1), nn.BatchNorm1d(1))
    nn.init.ones_(model[0].weight), nn.init.constant_(model[0].bias, -256)
    with torch.autocast("cpu", torch.bfloat16):
        output = torch.compile(model, backend=Traced())(torch.tensor([[[256, 256, 256], [0.125, 0.25, 0.5]]]))
    assert output.flatten().tolist() == pytest.approx([-1.069, -0.267, 1.336], abs=0.01)


def test_an_infinite_gradient_reaches_a_frozen_norm_after_a_bias():
    model = nn.Sequential(nn.Conv1d(1, 1, 1), nn.BatchNorm1d(1)).eval()
    nn.init.ones_(model[0].weight), nn.init.constant_(model[0].bias, -10)
    output = torch.compile(model, backend=Traced())(torch.tensor([[[1.0, 2, 4]]]))
    output.backward(torch.tensor([[[0, 0, torch.inf]]]))
    assert model[1].weight.grad.item() == -torch.inf


@pytest.mark.parametrize(
    ("owner", "name"), [(F, "batch_norm"), (F, "relu"), (F, "interpolate"), (torch, "batch_norm")]
)
def test_a_patch_with_pytorchs_name_is_left_alone(owner, name, monkeypatch):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, functools.wraps(original)(lambda *a, **k: original(*a, **k) - 1))
    graph = torch.fx.Graph()
    assert name_of(graph.call_function(getattr(F, name))) == ""
    check(Block(lambda self, x: F.interpolate(F.relu(self.norm(self.conv(x))), scale_factor=2)), image())


def residual(self, x):
    return F.silu(self.norm(self.conv(x)) + self.other(x))


@pytest.mark.parametrize("converted", [False, True])
def test_dynamic_shapes_compile_once(converted, caplog):
    model, traced = Block(residual, bias=True).double(), Traced()
    ours = convgrad.nn.convert(copy.deepcopy(model)) if converted else copy.deepcopy(model)
    compiled = torch.compile(ours, backend=traced, dynamic=True, fullgraph=True)
    for index, shape in enumerate([(3, 4, 5, 6), (7, 4, 9, 11)]):
        x = torch.randn(shape, dtype=torch.float64)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            torch.testing.assert_close(step(ours, compiled, x), step(model, model, x))
    assert "norm: batch norm + residual + silu" in caplog.messages


def test_a_checkpoint_is_fused_inside(caplog):
    model = Block(lambda self, x: checkpoint(residual, self, x, use_reentrant=False), nn.GroupNorm(2, 4))
    assert not check(model, image()).has("silu", "aten.convolution")


def test_rules_are_kept():
    def build():
        torch.manual_seed(1)
        return convgrad.nn.convert(
            Block(residual, bias=True).double(), weight_rule=lambda g: cg.lazy(g, scale=3.0, channels=[1])
        )

    ours, eager, x, traced = build(), build(), image().double(), Traced()
    torch.testing.assert_close(
        step(ours, torch.compile(ours, backend=traced, fullgraph=True), x), step(eager, eager, x)
    )
    assert not traced.has("silu")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("converted", [False, True])
@pytest.mark.parametrize("norm", [nn.BatchNorm2d(4), nn.GroupNorm(2, 4)], ids=["batch", "group"])
def test_autocast_rounds_all_parameters_at_once(norm, converted, device, caplog):
    model = Block(
        lambda self, x: self.other(F.silu(self.norm(self.conv(x)))), copy.deepcopy(norm), bias=True
    ).to(device)
    exact, ours, x, traced = (
        copy.deepcopy(model).double(),
        copy.deepcopy(model),
        image(device),
        Traced(),
    )
    ours = convgrad.nn.convert(ours) if converted else ours
    found = step(ours, torch.compile(ours, backend=traced, fullgraph=True), x, autocast=True)
    usual, expected = step(model, model, x, autocast=True), step(exact, exact, x.double())
    for own, theirs, right in zip(found, usual, expected, strict=True):
        assert own.dtype == theirs.dtype
        assert (own - right).abs().max() <= 3 * (theirs - right).abs().max() + 0.01 * right.abs().max()
    assert "4 parameters are rounded together" in caplog.messages
    assert traced.operators.count("aten._to_copy.default") == 2  # the input and its gradient


@pytest.mark.parametrize("device", DEVICES)
def test_layers_with_a_rule_share_the_rounding(device, caplog):
    model = nn.Sequential(nn.Conv2d(4, 4, 3), nn.Conv2d(4, 4, 1, bias=False)).to(device)
    convgrad.nn.convert(model, rule=lambda dy, layer: cg.lazy(dy, scale=layer.weight.flatten()[0]))
    x, traced = image(device), Traced()
    found = step(model, torch.compile(model, backend=traced, fullgraph=True), x, autocast=True)
    torch.testing.assert_close(found, step(model, model, x, autocast=True))
    assert "3 parameters are rounded together" in caplog.messages
    assert traced.operators.count("aten._to_copy.default") == 2  # the input and its gradient


@pytest.mark.parametrize("device", DEVICES)
def test_a_gated_input_is_computed_again(device):
    def gated(self, x):
        return self.conv(x * self.other(x.mean((2, 3), keepdim=True)).sigmoid())

    exact, model, x = Block(gated).double(), Block(gated).double().to(device), image(device).double()
    model.load_state_dict(exact.state_dict())
    compiled = torch.compile(model, backend="convgrad", fullgraph=True)
    torch.testing.assert_close(step(model, compiled, x), step(exact, exact, x.cpu()), check_device=False)
    assert saved_shapes(lambda: compiled(x.requires_grad_())).count(x.shape) == 1


@pytest.mark.parametrize("device", DEVICES)
def test_a_graphs_calls_are_planned_without_tensors(device):
    layers = [Block(residual), nn.Conv2d(4, 4, 1), nn.GroupNorm(2, 4), nn.BatchNorm2d(4).eval()]
    backend = Planned()
    check(nn.Sequential(*layers).to(device), image(device), backend=backend, dynamic=True)
    assert backend.kinds >= {
        "conv",
        "conv_batch_norm",
        "conv_norm_backward",
        "conv_group_norm",
        "frozen_batch_norm",
    }


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.usefixtures("_every_map_moves")
def test_calls_with_a_map_are_planned_without_tensors(device):
    backend = Planned()
    check(two_blocks().to(device), image(device).to(memory_format=torch.channels_last), backend=backend)
    assert backend.kinds >= {"norm_conv_batch_norm", "norm_conv_backward", "norm_conv_norm_backward"}


def test_a_dropout_that_drops_nothing_leaves_a_group_norm_in_16_bits():
    model = nn.Sequential(
        nn.Conv2d(4, 4, 1), nn.GroupNorm(2, 4), nn.SiLU(), nn.Dropout(0), nn.Conv2d(4, 4, 1)
    )
    dtypes = []

    def backend(module, _):
        rewrite(module, set(FUSIONS))
        dtypes.extend(
            each.kwargs["dtype"] for each in module.graph.nodes if each.target is backend_steps.norm
        )
        assert not any("dropout" in name_of(each) for each in module.graph.nodes)
        return module

    step(model, torch.compile(model, backend=backend), image(), autocast=True)
    assert dtypes == [torch.bfloat16]


def test_an_unknown_fusion_is_refused():
    compiled = torch.compile(Block(residual), backend="convgrad", options={"convgrad.forbid": "relu"})
    with pytest.raises(Exception, match="the fusions are activation, residual"):
        compiled(image())


@pytest.mark.parametrize("device", DEVICES)
def test_through_inductor_and_its_caches(device, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    counters = torch._dynamo.utils.counters["aot_autograd"]
    for hits in (0, 1):
        torch.compiler.reset()
        before = counters["autograd_cache_hit"]
        model = nn.Sequential(
            Block(residual, bias=True), Block(lambda self, x: self.norm(self.conv(x)) + x)
        ).to(device)
        check(model, image(device), backend="convgrad", mode="reduce-overhead", steps=4)
        assert counters["autograd_cache_hit"] - before == hits


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.usefixtures("_every_map_moves")
def test_inductor_takes_the_joined_calls_after_a_pass_of_the_users(device, caplog):
    seen = []
    options = {"post_grad_custom_post_pass": seen.append}
    x = image_like_outputs(device)
    check(two_blocks().to(device), x, backend="convgrad", options=options, dynamic=True, steps=2)
    assert len(seen) == 2
    assert caplog.text.count("the norm's map") == 6 + 8
    assert caplog.text.count("skip + relu") == 2


@pytest.mark.parametrize("device", DEVICES)
def test_a_residual_network_learns_digits_as_with_pytorch(device):
    digits = pytest.importorskip("sklearn.datasets").load_digits()
    images = torch.tensor(digits.images / 16, dtype=torch.float32, device=device)[:, None]
    labels = torch.tensor(digits.target, device=device)

    class Residual(nn.Sequential):
        def __init__(self):
            layers = [(nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(True)) for _ in range(2)]
            super().__init__(*layers[0], *layers[1][:2])

        def forward(self, x):
            return F.relu(super().forward(x) + x)

    def accuracy(compiled):
        torch.manual_seed(0)
        layers = nn.Conv2d(1, 16, 3), Residual(), Residual(), nn.Flatten(), nn.Linear(16 * 36, 10)
        model = nn.Sequential(*layers).to(device)
        run = torch.compile(model, backend="convgrad") if compiled else model
        optimizer = torch.optim.Adam(model.parameters(), 3e-3)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 150)
        for batch in torch.randint(1400, (150, 32)):
            optimizer.zero_grad()
            with torch.autocast(device, torch.bfloat16, enabled=compiled):
                F.cross_entropy(run(images[batch]), labels[batch]).backward()
            optimizer.step()
            schedule.step()
        return (model.eval()(images[1400:]).argmax(1) == labels[1400:]).float().mean()

    usual = accuracy(compiled=False)
    assert usual > 0.93
    assert accuracy(compiled=True) > usual - 0.015


def test_a_slope_that_the_compiler_has_made_an_input_is_fused():
    model = nn.Sequential(nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.LeakyReLU(0.1))
    assert not check(model, image(), dynamic=True).has("leaky_relu", "where")


def test_a_residual_may_be_changed_after_a_graph_break():
    def body(self, x):
        skip = self.other(x)
        y = F.relu(self.norm(self.conv(x)) + skip)
        torch._dynamo.graph_break()
        skip += y
        return skip

    check(Block(body), image(), fullgraph=False)
