"""convert on modules with code of their own, route, coverage and revert."""

import copy
import functools
import gc
import pickle
import weakref
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import fuse_conv_bn_eval, fuse_linear_bn_eval, parametrize, prune
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import convgrad.nn
from convgrad.nn import WeightGradientQueue, convert, coverage, revert, route
from support.modules import loss_of, step, twice, twins


def same_padded(x, weight, bias):
    return F.conv1d(F.pad(x, (1, 1)), weight, bias)


class Same(nn.Conv1d):
    def forward(self, x):
        return same_padded(x, self.weight, self.bias)


class Causal(nn.Conv1d):
    def forward(self, x):
        return super().forward(F.pad(x, (2, 0)))


class Standardized(nn.Conv1d):
    def forward(self, x):
        weight = F.batch_norm(self.weight.reshape(1, 4, -1), None, None, training=True).view_as(self.weight)
        return self._conv_forward(x, weight, self.bias)


class Explicit(nn.ConvTranspose1d):
    def forward(self, x):
        return nn.ConvTranspose1d.forward(self, x).tanh()


class Mixer(nn.Module):
    """It uses its layer's weight, and never calls the layer."""

    def __init__(self, *sizes):
        super().__init__()
        self.conv1d = nn.Conv1d(*sizes)

    def forward(self, x):
        return self.mix(x).sin()

    def mix(self, x):
        return F.conv1d(x, weight=self.conv1d.weight.flip(2), bias=self.conv1d.bias)


class Picked(nn.Module):
    def __init__(self, *sizes):
        super().__init__()
        self.weight, self.queue = nn.Parameter(torch.randn(sizes)), "its own"
        self.function = F.conv1d

    def forward(self, x):
        return self.function(x, self.weight)


class Operator(nn.Conv1d):
    def forward(self, x):
        y = torch.convolution(x, self.weight, self.bias, [1], [0], [1], False, [0], 1)
        return y + torch.ops.aten.conv1d.default(x, self.weight).sin()


class Helped(Mixer):
    def forward(self, x):
        return self.mix(x, self.conv1d.weight.flip(2))

    def mix(self, x, weight):
        return F.conv1d(x, weight, self.conv1d.bias)


class Decoder(nn.Module):
    def forward(self, x, weight, bias):
        return F.conv_transpose1d(x, weight, bias)


class Tied(nn.Module):
    """It calls no function itself."""

    def __init__(self, *sizes):
        super().__init__()
        self.conv1d, self.decoder = nn.Conv1d(*sizes), Decoder()

    def forward(self, x):
        return self.decoder(x, self.conv1d.weight, self.conv1d.bias)


class Handing(Tied):
    def forward(self, x):
        return self.decoder(x, self.conv1d.weight.flip(2), self.conv1d.bias)


class NormAct(nn.BatchNorm1d):
    def __init__(self, channels, *_):
        super().__init__(channels)
        self.activation = nn.Tanh()

    def forward(self, x):
        return self.activation(super().forward(x))


class Float32Norm(nn.GroupNorm):
    def __init__(self, channels, *_):
        super().__init__(2, channels)


CONVOLUTIONS = [Same, Causal, Standardized, Explicit, Mixer, Picked, Operator]
every_kind = pytest.mark.parametrize("kind", [*CONVOLUTIONS, NormAct, Float32Norm])


def pair(kind, **backward):
    torch.manual_seed(0)
    torch.compiler.reset()
    return *twins(kind(4, 4, 3).double(), **backward), torch.randn(3, 4, 6, dtype=torch.float64)


@every_kind
def test_it_is_reached_and_still_runs_its_own_code(kind):
    theirs, ours, x = pair(kind)
    assert coverage(theirs, x).missed == {"": "it has not been converted"}
    report = coverage(ours, x)
    assert (report.conv_share, report.norm_share, report.missed) == (1, 1, {})
    assert report.rows
    assert isinstance(ours, kind)
    assert repr(ours) == repr(theirs)
    assert_close(step(ours, x), step(theirs, x))
    assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("way", ["eager", "compile", "pickle", "deepcopy", "reentrant", "checkpoint"])
@pytest.mark.parametrize("kind", CONVOLUTIONS)
def test_a_rule_is_applied_once(kind, way):
    theirs, ours, x = pair(kind, weight_rule=twice)
    ours = {"pickle": lambda each: pickle.loads(pickle.dumps(each)), "deepcopy": copy.deepcopy}.get(
        way, lambda each: each
    )(ours)
    call = torch.compile(ours, fullgraph=True, backend="aot_eager") if way == "compile" else ours
    x.requires_grad_()
    output = (
        checkpoint(call, x, use_reentrant=way == "reentrant")
        if way in ("reentrant", "checkpoint")
        else call(x)
    )
    loss_of(output).backward()
    _, dx, dw, *_ = step(theirs, x)
    assert_close([x.grad, next(ours.parameters()).grad], [dx, 2 * dw])


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("kind", [Mixer, Helped, Tied, Handing])
def test_a_rule_follows_its_layers_weight(kind, compiled):
    theirs, ours, x = pair(kind)
    ours.conv1d.weight_rule = twice
    call = torch.compile(ours, fullgraph=True, backend="aot_eager") if compiled else ours
    assert_close(step(call, x)[2], 2 * step(theirs, x)[2])
    convert(ours, weight_rule=twice).conv1d.weight_rule = None
    assert_close(step(call, x), step(theirs, x))


@pytest.mark.parametrize("way", ["pruned", "cached", "copied", "alone"])
def test_a_rule_follows_a_weight_that_is_not_the_parameter(way):
    theirs, ours, x = pair(Tied)
    if way == "alone":
        revert(ours)
    convert(ours.conv1d, weight_rule=twice)
    context = {"cached": parametrize.cached, "alone": route}.get(way, nullcontext)()
    if way == "pruned":
        prune.identity(ours.conv1d, "weight")
    if way == "cached":
        parametrize.register_parametrization(ours.conv1d, "weight", nn.LeakyReLU(1))
    ours = copy.deepcopy(ours) if way == "copied" else ours
    with context:
        loss_of(ours(x)).backward()
    assert_close(next(each.grad for each in ours.parameters() if each.ndim == 3), 2 * step(theirs, x)[2])


def flipped(layer):
    return layer.weight.flip(2)


@pytest.mark.parametrize("way", ["helper", "frozen", "given"])
def test_a_compiler_refuses_a_weight_that_it_could_not_follow(way):
    _, ours, x = pair(Tied)
    ours.conv1d.input_rule = twice
    ours.requires_grad_(way != "frozen")

    def run(x, weight=None):
        weight = flipped(ours.conv1d) if weight is None else weight
        return ours.decoder(x, weight, None)

    given = [flipped(ours.conv1d)] if way == "given" else []
    with pytest.raises(RuntimeError, match="cannot take that layer's rules"):
        torch.compile(run, backend="aot_eager")(x.requires_grad_(), *given)


def test_a_rule_follows_its_weight_into_a_compiled_checkpoint():
    theirs, ours, x = pair(Tied)
    ours.conv1d.input_rule = twice

    def run(x):
        return checkpoint(ours.decoder, x, flipped(ours.conv1d), None, use_reentrant=False)

    outputs = (
        torch.compile(run, backend="aot_eager")(x.requires_grad_()),
        theirs.decoder(x, flipped(theirs.conv1d), None),
    )
    found, plain = (torch.autograd.grad(each.sum(), x)[0] for each in outputs)
    assert_close(found, 2 * plain)


def test_a_compiler_takes_a_filter_that_a_layer_with_a_rule_has_made():
    _, ours, x = pair(Tied)
    ours.conv1d.weight_rule = twice

    def run(x):
        return ours.decoder(x[:, :3], ours.conv1d(x).type_as(ours.conv1d.weight), None)

    found = [
        torch.autograd.grad(each(x).sum(), ours.conv1d.weight)
        for each in (run, torch.compile(run, fullgraph=True, backend="aot_eager"))
    ]
    assert_close(*found)


def test_a_rule_stays_off_other_weights():
    class Two(Mixer):
        def forward(self, x):
            return F.conv1d(x, self.own.type_as(self.conv1d.weight)) + F.conv1d(x, self.conv1d.weight)

    model, x = Two(1, 1, 1, 1, 0, 1, 1, False), torch.ones(1, 1, 1)
    model.own = nn.Parameter(torch.ones(1, 1, 1))
    convert(model).conv1d.weight_rule = twice
    assert torch.autograd.grad(model(x), list(model.parameters())) == (1, 2)
    revert(model.conv1d)
    model.weight_rule = twice
    assert torch.autograd.grad(model(x), list(model.parameters())) == (2, 1)


class Recursive(nn.Conv1d):
    def forward(self, x):
        return super(self.__class__, self).forward(x)


@pytest.mark.parametrize("reason", ["super", "attribute", "replaced"])
def test_what_cannot_be_converted_still_runs_and_refuses_a_rule(reason):
    model = {"super": Recursive, "attribute": Same, "replaced": Mixer}[reason](4, 4, 3)
    if reason == "attribute":
        model.queue = []
    if reason == "replaced":
        model.forward = partial(model.forward)
    x = torch.randn(3, 4, 6)
    expected = model(x)
    with pytest.raises(ValueError, match=reason):
        convert(model, weight_rule=twice)
    assert_close(convert(model)(x), expected)


def test_a_class_whose_subclasses_need_a_keyword():
    class Registered(Mixer):
        def __init_subclass__(cls, name):
            pass

    assert coverage(convert(Registered(4, 4, 3)), torch.randn(3, 4, 6)).missed == {}


def test_a_checkpointed_norm_with_an_activation_within_a_route():
    norm, x = convgrad.nn.GroupNorm(2, 4, activation="silu"), torch.randn(3, 4, 6, requires_grad=True)
    with route():
        output = checkpoint(norm, x, use_reentrant=False)
    assert_close(*[torch.autograd.grad(loss_of(each), x) for each in (output, F.silu(F.group_norm(x, 2)))])


@every_kind
def test_revert(kind):
    theirs, ours, x = pair(kind, weight_rule=twice)
    assert [type(each) for each in revert(ours).modules()] == [type(each) for each in theirs.modules()]
    assert vars(ours).keys() == vars(theirs).keys()
    assert_close(step(ours, x), step(theirs, x))


def test_a_module_that_only_calls_its_layers_keeps_its_class():
    class Parent(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv2d, self.group_norm = nn.Conv2d(1, 1, 1), nn.GroupNorm(1, 1)

        def forward(self, x):
            return self.group_norm(self.conv2d(x))

    assert type(convert(Parent())) is Parent


def functional_model(x, weight):
    y = F.instance_norm(F.conv_transpose1d(F.conv1d(x, weight), weight).tanh()).sin()
    y = torch.group_norm(F.group_norm(y, 2).sin(), 1).sin()
    return torch.batch_norm(y, None, None, None, None, True, 0.1, 1e-5, False)


def test_route():
    model, x = nn.Module(), torch.randn(3, 4, 6, dtype=torch.float64)
    model.weight = nn.Parameter(torch.randn(4, 4, 3, dtype=torch.float64))
    model.forward = lambda x: functional_model(x, model.weight)
    _, dx, dw = step(model, x)
    assert (coverage(model, x).conv_share, coverage(model, x).norm_share) == (0, 0)
    with route(weight_rule=twice):
        assert coverage(model, x).missed == {}
        assert_close(step(model, x)[1:], [dx, 2 * dw])
    with route(queue=(queue := WeightGradientQueue())):
        loss_of(model(x)).backward()
    assert model.weight.grad is None
    queue.run()
    assert_close(model.weight.grad, dw)


def test_a_converted_layer_keeps_its_settings_within_a_route():
    theirs, ours, x = pair(nn.Conv1d)
    with route(weight_rule=twice):
        results = step(ours, x)
    assert_close(results, step(theirs, x))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_within_a_route(reentrant):
    x, weight = (torch.randn(shape, requires_grad=True) for shape in [(3, 4, 6), (4, 4, 3)])
    (expected,) = torch.autograd.grad(loss_of(functional_model(x, weight)), weight)
    with route():
        output = checkpoint(functional_model, x, weight, use_reentrant=reentrant)
    loss_of(output).backward()
    assert_close(weight.grad, expected, atol=1e-3, rtol=1e-3)
    with route(weight_rule=twice), pytest.raises(RuntimeError, match=r"enter route\(\) inside"):
        checkpoint(functional_model, x, weight, use_reentrant=reentrant)


def test_coverage_weighs_the_work_and_gives_reasons():
    model = nn.Sequential(
        nn.Conv1d(2, 4, 1), nn.BatchNorm1d(4), nn.LazyConv1d(6, 1), nn.Dropout(), nn.GroupNorm(2, 6, eps=0)
    )
    x = torch.randn(2, 2, 5)
    convert(model)(x)
    state, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    report = coverage(model, x)
    assert (report.conv_share, report.norm_share) == (0.25, 0.4)
    assert report.missed == {"2": "it has not been converted", "4": "its eps is 0"}
    assert "25.0% of the convolutions' operations" in str(report)
    assert_close([model.state_dict(), torch.get_rng_state()], [state, generator])


@pytest.mark.parametrize(
    "name", ["efficientnet_b0", "tf_efficientnet_b0", "resnetv2_50x1_bit", "nf_resnet26"]
)
def test_timm(name):
    timm = pytest.importorskip("timm")
    torch.manual_seed(0)
    model = timm.create_model(name, num_classes=3).double()
    for each in model.parameters():
        each.data += 0.01 * torch.randn_like(each)  # some start at zero, which would hide a branch
    theirs, ours = twins(model)
    x = torch.randn(2, 3, 40, 36, dtype=torch.float64)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        results = step(ours, x)
    operators = {each.name for each in profile.events() if each.name.startswith("aten::")}
    assert not [each for each in operators if "conv" in each or each.endswith(("_norm", "_norm_backward"))]
    assert_close(results, step(theirs, x), atol=1e-6, rtol=1e-6)
    assert type(convgrad.nn.revert(ours)) is type(theirs)


GAIN, CALLS = 1.0, 0


class Scaled(nn.Conv1d):
    def forward(self, x, shift=1.0, *, power=1):
        self.modes = torch._C._len_torch_function_stack()
        return (F.conv1d(F.relu(x), self.weight, self.bias) * GAIN + shift) ** power


class Counted(nn.Conv1d):
    def forward(self, x):
        global CALLS
        CALLS += 1
        return F.conv1d(x, self.weight, self.bias)


class Both(nn.Conv1d):
    def forward(self, x):
        return F.conv1d(x, self.weight, self.bias, padding=1) + same_padded(x, self.weight, self.bias)


def _steps_of(output):
    nodes = [output.grad_fn]
    for node in nodes:
        nodes += [each for each, _ in node.next_functions if each]
    return [each.name() for each in nodes if "Convolution" in each.name()]


@pytest.mark.parametrize(("kind", "count"), [(Scaled, 1), (Counted, 1), (Both, 2)])
def test_a_method_is_served_and_keeps_its_globals(kind, count, monkeypatch):
    (theirs, ours), x = twins(kind(4, 4, 3)), torch.randn(2, 4, 9)
    ours(x)
    monkeypatch.setitem(globals(), "GAIN", 3.0)
    before, output = CALLS, ours(x)
    assert CALLS - before == (kind is Counted)
    assert_close(output, theirs(x))
    assert _steps_of(output) == ["_ConvolutionBackward"] * count


def test_a_simple_method_needs_a_mode_only_for_its_settings(monkeypatch):
    monkeypatch.setattr(convgrad.nn._settings, "STEERED", {})
    layer, x = convert(Scaled(4, 4, 3)), torch.randn(2, 4, 9)
    layer(x)
    assert layer.modes == 0
    convert(layer, weight_rule=lambda grad: grad * 0)(x).sum().backward()
    assert layer.modes == 1
    assert not layer.weight.grad.any()


def _zero(grad):
    return grad * 0


def _has_no_gradient(model, weight):
    model.zero_grad()
    model(torch.randn(2, 4, 9)).sum().backward()
    return not weight.grad.any()


class Functional(nn.Module):
    def __init__(self, op=None):
        super().__init__()
        self.op, self.weight = op, nn.Parameter(torch.randn(4, 4, 3))


class Compares(Functional):
    def forward(self, x):
        return self.op(x, self.weight.transpose(0, 1) if self.op is F.conv_transpose1d else self.weight)


class Remembers(Functional):
    def forward(self, x):
        self.op = self.op or F.conv1d
        return self.op(x, self.weight)


class Holds(Functional):
    def forward(self, x):
        return getattr(self.op, "apply", self.op)(x, self.weight)


class Helper:
    def apply(self, x, weight):
        return F.conv1d(x, weight)


class NamesMethod(Functional):
    def __init__(self):
        super().__init__()
        self.layer = nn.ConvTranspose1d(4, 4, 3)
        self.weight = self.layer.weight

    def forward(self, x):
        return nn.ConvTranspose1d.forward(self.layer, x)


@pytest.mark.parametrize(
    "make",
    [
        partial(Compares, F.conv_transpose1d),
        Remembers,
        partial(Holds, F.conv1d),
        partial(Holds, Helper()),
        NamesMethod,
    ],
)
def test_a_function_that_is_handled_as_a_value_is_served(make):
    (theirs, ours), x = twins(make()), torch.randn(2, 4, 9)
    assert_close(ours(x), theirs(x))
    assert coverage(ours, x).conv_share == 1
    copied = pickle.loads(pickle.dumps(convert(ours, weight_rule=_zero)))
    assert _has_no_gradient(ours, ours.weight)
    assert _has_no_gradient(copied, copied.weight)


def test_a_rule_follows_the_weight_of_a_module_that_convolves_by_itself():
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = Remembers()

        def forward(self, x):
            return F.conv_transpose1d(self.encoder(x), self.encoder.weight)

    model = convert(Tied(), weight_rule=_zero, where=lambda name, _: name == "encoder")
    for each in (model, copy.deepcopy(model)):
        assert _has_no_gradient(each, each.encoder.weight)


def test_a_patched_class_runs_the_patch(monkeypatch):
    (theirs, ours), x = twins(Scaled(4, 4, 3)), torch.randn(2, 4, 9)
    monkeypatch.setattr(Scaled, "forward", lambda self, x: F.conv1d(x, 3 * self.weight))
    assert_close(ours(x), theirs(x))
    assert _has_no_gradient(convert(ours, weight_rule=_zero), ours.weight)


PATCHED = {
    "conv forward": (lambda: nn.Conv1d(4, 4, 3), nn.Conv1d, "forward"),
    "conv method": (lambda: nn.Conv1d(4, 4, 3), nn.Conv1d, "_conv_forward"),
    "conv function": (lambda: nn.Conv1d(4, 4, 3), F, "conv1d"),
    "transposed forward": (lambda: nn.ConvTranspose1d(4, 4, 3), nn.ConvTranspose1d, "forward"),
    "transposed function": (lambda: nn.ConvTranspose1d(4, 4, 3), F, "conv_transpose1d"),
    "batch norm's base": (lambda: nn.BatchNorm1d(4), nn.modules.batchnorm._BatchNorm, "forward"),
    "batch norm function": (lambda: nn.BatchNorm1d(4), F, "batch_norm"),
    "group norm forward": (lambda: nn.GroupNorm(2, 4), nn.GroupNorm, "forward"),
    "group norm function": (lambda: nn.GroupNorm(2, 4), F, "group_norm"),
    "instance norm method": (
        lambda: nn.InstanceNorm1d(4),
        nn.modules.instancenorm._InstanceNorm,
        "_apply_instance_norm",
    ),
    "instance norm function": (lambda: nn.InstanceNorm1d(4), F, "instance_norm"),
}


@pytest.mark.parametrize("patch", PATCHED)
def test_a_later_patch_of_pytorchs_own_code_runs_once(patch, monkeypatch):
    make, owner, name = PATCHED[patch]
    (theirs, ours), x, original = twins(make()), torch.randn(2, 4, 9), getattr(owner, name)
    before = ours(x)
    monkeypatch.setattr(owner, name, lambda *arguments, **keywords: 3 * original(*arguments, **keywords))
    assert_close([ours(x), theirs(x)], [3 * before] * 2)
    assert_close(*(torch.compile(each, backend="aot_eager")(x) for each in (ours, theirs)))
    if "norm" not in patch:
        assert _has_no_gradient(convert(ours, weight_rule=_zero), ours.weight)
    report = coverage(ours, x)
    assert report.conv_share == report.norm_share == 1


class Normalizing(nn.Module):
    def forward(self, x):
        return F.batch_norm(x, None, None, training=True)


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: nn.BatchNorm1d(4), "batch_norm"),
        (Normalizing, "batch_norm"),
        (lambda: nn.GroupNorm(2, 4), "group_norm"),
        (lambda: nn.InstanceNorm1d(4), "instance_norm"),
    ],
)
def test_a_patch_of_the_function_beneath_runs_once(make, name, monkeypatch):
    (theirs, ours), x, original = twins(make()), torch.randn(2, 4, 9), getattr(torch, name)
    before = ours(x)
    monkeypatch.setattr(torch, name, lambda *arguments: 3 * original(*arguments))
    with route():
        routed = theirs(x)
    assert_close([ours(x), theirs(x), routed], [3 * before] * 3)


@pytest.mark.parametrize("wraps", [False, True])
@pytest.mark.parametrize("name", ["relu", "max_pool1d", "batch_norm"])
def test_a_patch_runs_once_within_a_route_and_with_save(name, wraps, monkeypatch):
    model, x = nn.Sequential(Normalizing(), nn.ReLU(), nn.MaxPool1d(2)), torch.randn(2, 4, 9)
    original = getattr(F, name)

    def patch(*arguments, **keywords):
        return original(*arguments, **keywords).sin()

    def routed(x):
        with route():
            return model(x)

    monkeypatch.setattr(F, name, functools.wraps(original)(patch) if wraps else patch)
    runs = (model, routed, convert(copy.deepcopy(model), save="int8"))
    expected, *found = ((y := run(x.requires_grad_()), *torch.autograd.grad(loss_of(y), x)) for run in runs)
    assert_close(found, [expected] * 2)


EARLY_PATCHES = """
import functools, torch
from torch import nn
from torch.nn import functional as F
conv3d, elu = torch.conv3d, F.elu
F.elu = lambda input, **keywords: -elu(input, **keywords)
nn.Conv1d.forward = torch.autocast("cpu", enabled=False)(lambda self, x: F.conv1d(x, -self.weight))
nn.BatchNorm1d.forward = nn.Identity.forward
F.group_norm = torch.compiler.disable(lambda *arguments: -torch.group_norm(*arguments))
F.instance_norm = functools.partial(lambda x, *_, **__: -x)
torch.conv3d = lambda *arguments: -conv3d(*arguments)
from convgrad.nn import convert
class Calling(nn.Module):
    def forward(self, x):
        return F.elu(F.group_norm(torch.conv1d(x, x.new_ones(4, 4, 1)), 2))
class Cubic(nn.Conv3d):
    def forward(self, x):
        return torch.conv3d(x[..., None, None], self.weight)
x = torch.randn(2, 4, 9)
for layer in nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4), nn.GroupNorm(2, 4), nn.InstanceNorm1d(4), Calling():
    print(torch.allclose(layer(x), convert(layer)(x), atol=1e-5))
layer = convert(Cubic(4, 4, 1), weight_rule=torch.zeros_like)
layer(x).sum().backward()
print(not layer.weight.grad.any())
"""


def test_patches_from_before_the_import_run(python):
    assert python(EARLY_PATCHES).split() == ["True"] * 6


def _by_product(self, x, *_):
    return torch.einsum("ncl,kc->nkl", x, self.weight[..., 0])


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("patched", [False, True])
@pytest.mark.parametrize("method", ["forward", "_conv_forward"])
def test_a_rule_is_refused_where_a_layer_does_not_convolve(method, patched, compiled, monkeypatch):
    if patched:
        monkeypatch.setattr(nn.Conv1d, method, _by_product)
    layer = (nn.Conv1d if patched else type("Pointwise", (nn.Conv1d,), {method: _by_product}))(4, 4, 1)
    x = torch.randn(2, 4, 9)
    assert_close(convert(layer)(x), _by_product(layer, x))
    convert(layer, weight_rule=_zero)
    with torch.no_grad():
        assert_close(layer(x), _by_product(layer, x))
    with pytest.raises(RuntimeError, match="without a convolution"):
        (torch.compile(layer, backend="aot_eager") if compiled else layer)(x)


def test_a_rule_is_refused_within_a_compiled_checkpoint_too():
    kind = type("Pointwise", (nn.Conv1d,), {"_conv_forward": _by_product})
    layer = convert(kind(4, 4, 1), weight_rule=_zero)
    run = torch.compile(lambda x: checkpoint(layer, x, use_reentrant=False), backend="aot_eager")
    with pytest.raises(RuntimeError, match="without a convolution"):
        run(torch.randn(2, 4, 9))


class Gated(nn.Conv1d):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.gate = nn.Conv1d(*sizes)

    def forward(self, x):
        return _by_product(self, x) * self.gate(x)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_childs_convolution_does_not_stand_for_the_layers_own(compiled):
    layer = convert(Gated(4, 4, 1), weight_rule=_zero)
    with pytest.raises(RuntimeError, match="without a convolution"):
        (torch.compile(layer, backend="aot_eager") if compiled else layer)(torch.randn(2, 4, 9))


class Parent(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Conv1d(4, 4, 1), nn.Conv1d(4, 4, 1)


class Handed(Parent):
    def forward(self, x, function):
        return self.last(function(x, self.first.weight))


class Importing(Parent):
    def forward(self, x):
        from support.modules import convolve

        return self.last(convolve(x, self.first.weight))


class Lending(Parent):
    filters = property(lambda self: self.first.weight * 2)

    def lend_weight(self, x, options):
        return self.last(options.function(x, self.filters))

    def lend_layer(self, x, options):
        return self.last(options.layer_function(self.first, x))

    @torch.autocast("cpu", enabled=False)
    def lend_to_checkpoint(self, x, options):
        return self.last(checkpoint(options.function, x, self.first.weight, use_reentrant=False))

    def lend_to_reentrant(self, x, options):
        return self.last(checkpoint(options.layer_function, self.first, x, use_reentrant=True))

    def normalize(self, x, options):
        return self.last(self.first(x)) / options.function(x.detach(), self.first.weight.detach()).exp()

    def read_type(self, x):
        return self.last(self.first(x.to(self.first.weight.dtype))) * self.first.weight.norm()


class Penalising(Parent):
    def forward(self, x):
        return self.last(x.to(self.last.weight.dtype)), self.first.weight.square().sum()


WAYS = {
    "eager": lambda model: model,
    "compiled": lambda model: torch.compile(model, backend="aot_eager"),
    "transformed": lambda model: (
        lambda x: torch.func.vjp(
            lambda own: torch.func.functional_call(model, own, x), dict(model.named_parameters())
        )[0]
    ),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_rule_is_refused_where_a_computed_weight_is_not_convolved_with(way):
    layer = nn.utils.weight_norm(type("Pointwise", (nn.Conv1d,), {"forward": _by_product})(4, 4, 1))
    with pytest.raises(RuntimeError, match="without a convolution"):
        WAYS[way](convert(layer, weight_rule=_zero))(torch.randn(2, 4, 9))


@pytest.mark.parametrize("way", WAYS)
def test_a_rule_follows_its_weight_to_a_function_that_a_method_imports(way):
    model = convert(Importing(), weight_rule=_zero, where=lambda name, _: name == "first")
    loss_of(WAYS[way](model)(torch.randn(2, 4, 9))).backward()
    assert not model.first.weight.grad.any()
    assert model.last.weight.grad.any()


def test_a_rule_follows_its_weight_to_a_function_that_is_an_argument():
    model = convert(Handed(), weight_rule=_zero, where=lambda name, _: name == "first")
    loss_of(model(torch.randn(2, 4, 9), F.conv1d)).backward()
    assert not model.first.weight.grad.any()


def _routed(function, *arguments):
    with route():
        return function(*arguments)


def test_a_route_around_compiled_code_takes_a_layers_rule_or_refuses():
    model, x = (
        convert(Lending(), weight_rule=_zero, where=lambda name, _: name == "first"),
        torch.randn(2, 4, 9),
    )
    loss_of(_routed(WAYS["compiled"](model.lend_layer), x, OPTIONS)).backward()
    assert not model.first.weight.grad.any()
    with pytest.raises(RuntimeError, match="cannot take that layer's rules"):
        _routed(WAYS["compiled"](model.lend_weight), x, OPTIONS)


OPTIONS = SimpleNamespace(function=F.conv1d, layer_function=lambda layer, x: F.conv1d(x, layer.weight))


@pytest.mark.parametrize("way", ["eager", "compiled"])
@pytest.mark.parametrize("method", ["lend_weight", "lend_layer", "lend_to_checkpoint"])
@pytest.mark.parametrize("parametrized", [False, True])
def test_a_rule_is_refused_where_its_weight_goes_to_unread_code(method, way, parametrized):
    torch.compiler.reset()
    model, x = Lending(), torch.randn(2, 4, 9)
    if parametrized:
        nn.utils.parametrizations.weight_norm(model.first)
    convert(model).first.weight_rule = _zero
    with pytest.raises(RuntimeError, match=r"within convgrad\.nn\.route"):
        loss_of(WAYS[way](getattr(model, method))(x, OPTIONS)).backward()
    if method != "lend_to_checkpoint" and not (parametrized and way == "compiled"):  # a route refuses those
        loss_of(WAYS[way](_routed)(getattr(model, method), x, OPTIONS)).backward()
        assert not any(each.grad.any() for each in model.first.parameters() if each.ndim > 1)
        assert model.last.weight.grad.any()


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("method", ["lend_weight", "lend_layer", "lend_to_reentrant"])
def test_so_is_a_rule_for_the_inputs_gradient_alone(method, frozen):
    model, x = (
        convert(Lending().requires_grad_(not frozen), input_rule=_zero),
        torch.randn(2, 4, 9, requires_grad=True),
    )
    loss = loss_of(getattr(model, method)(x, OPTIONS))
    with pytest.raises(RuntimeError, match=r"within convgrad\.nn\.route"):
        loss.backward(inputs=None if "reentrant" in method else [x])


@pytest.mark.parametrize("way", ["eager", "compiled"])
def test_other_uses_of_a_weight_with_a_rule_are_not_refused(way):
    model, x = convert(Lending(), weight_rule=twice), torch.randn(2, 4, 9)
    loss_of(WAYS[way](model.read_type)(x)).backward()
    loss_of(WAYS[way](model.normalize)(x, OPTIONS)).backward()
    weight = model.first.weight
    plain = weight.detach().requires_grad_()
    found, expected = (torch.autograd.grad(F.conv1d(x, each).sum(), each) for each in (weight, plain))
    assert_close(found, expected)
    assert not weight._backward_hooks


def test_another_layer_with_a_rule_may_be_dropped_during_a_compilation():
    torch.compiler.reset()
    model = convert(Importing(), weight_rule=_zero, where=lambda name, _: name == "first")
    others = [convgrad.nn.Conv1d(4, 4, 1, input_rule=twice)]
    other = weakref.ref(others[0])

    def dropping(graph, _):
        others.clear()
        gc.collect()
        return graph

    run = torch.compile(model, backend=dropping, fullgraph=True)
    for _ in range(2):
        loss_of(run(torch.randn(2, 4, 9))).backward()
        assert not model.first.weight.grad.any()
        gc.collect()
        assert other() is None


def test_following_a_weight_keeps_no_activation_alive():
    model = convert(Handed(), weight_rule=_zero)

    def scale(x, weight):
        earlier = weakref.ref(x * weight.norm())
        assert earlier() is None
        return x

    with torch.no_grad():
        model(torch.randn(2, 4, 9), scale)


def test_a_penalty_on_a_layer_with_a_rule_keeps_its_gradient():
    model = convert(Penalising(), weight_rule=_zero)
    sum(each.sum() for each in model(torch.randn(2, 4, 9))).backward()
    assert_close(model.first.weight.grad, 2 * model.first.weight)


_BY_RANK = {3: F.conv1d, 4: F.conv2d}


@functools.cache
def _picked():
    return F.conv1d


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: _BY_RANK[x.ndim](x, self.filters),
        lambda self, x: self.table[0](x, self.filters),
        lambda self, x, function=F.conv1d: function(x, self.filters),
        lambda self, x: self.function(x, self.filters),
        lambda self, x: _picked()(x, self.filters),
    ],
)
def test_a_function_is_found_however_a_class_picks_it(forward):
    namespace = {"forward": forward, "table": (F.conv1d,), "function": property(lambda _: F.conv1d)}
    model = type("Picking", (nn.Module,), namespace)()
    model.filters = nn.Parameter(torch.ones(4, 4, 1))
    convert(model, weight_rule=_zero)(torch.randn(2, 4, 9)).sum().backward()
    assert not model.filters.grad.any()


class Recomputing(nn.Conv1d):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


class Demodulating(nn.Conv1d):
    def forward(self, x):
        return super().forward(x) / self.weight.square().sum((1, 2)).unsqueeze(1)


class Casting(nn.Conv1d):
    def _conv_forward(self, x, weight, bias):
        return super()._conv_forward(x, weight.to(x.dtype), bias)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("kind", [Recomputing, Demodulating, Casting])
def test_a_layer_that_convolves_keeps_its_rule(kind, compiled):
    layer, x = convert(kind(4, 4, 1), input_rule=_zero), torch.randn(2, 4, 9, requires_grad=True)
    whole = kind is Casting
    run = partial(checkpoint, layer, use_reentrant=False) if whole else layer
    loss_of((torch.compile(run, backend="aot_eager", fullgraph=whole) if compiled else run)(x)).backward()
    assert layer.weight.grad.any()
    assert not x.grad.any()


def test_a_layer_with_a_rule_may_skip_itself():
    layer = convert(type("Skipped", (nn.Conv1d,), {"forward": lambda _, x: x})(4, 4, 1), weight_rule=_zero)
    x = torch.randn(2, 4, 9, requires_grad=True)
    assert layer(x) is x


def test_a_patched_norm_keeps_its_activation(monkeypatch):
    monkeypatch.setattr(nn.GroupNorm, "forward", lambda _, x: -x)
    x = torch.randn(2, 4, 9)
    assert_close(convgrad.nn.GroupNorm(2, 4, activation="relu")(x, x.cos()), (x.cos() - x).relu())


def test_a_norms_activation_is_not_lost_with_the_module():
    model = nn.Sequential(nn.Conv1d(4, 4, 1), convgrad.nn.BatchNorm1d(4, activation="relu"))
    with pytest.raises(ValueError, match="would be lost with Identity"):
        model[1] = nn.Identity()
    model[1] = nn.Sequential(model[1])
    model[1][0].activation = None
    model[1][0] = nn.Identity()


@pytest.mark.parametrize("make", [lambda: nn.BatchNorm1d(4), lambda: nn.Conv1d(4, 4, 1)])
def test_a_patch_that_takes_more_arguments_gets_them_or_is_refused(make, monkeypatch):
    earlier, x = convert(make()), torch.randn(2, 4, 9)
    monkeypatch.setattr(type(make()), "forward", lambda _, x, mask=None: x * mask)
    assert_close(convert(make())(x, x.cos()), x * x.cos())
    with pytest.raises(TypeError, match=r"revert the layer|positional arguments"):
        earlier(x, x.cos())


@pytest.mark.parametrize(
    ("fold", "layer"), [(fuse_conv_bn_eval, nn.Conv1d(4, 4, 1)), (fuse_linear_bn_eval, nn.Linear(4, 4))]
)
def test_folding_refuses_to_lose_an_activation(fold, layer):
    norm, x = copy.deepcopy(convgrad.nn.BatchNorm1d(4, activation="relu").eval()), torch.randn(2, 4, 4)
    with pytest.raises(ValueError, match="would lose its activation"):
        fold(layer.eval(), norm)
    norm.activation = None
    assert_close(fold(layer, norm)(x), norm(layer(x)))


@pytest.mark.parametrize(("name", "value"), [("activation", "relu"), ("input_rule", _zero)])
def test_a_converted_subclass_of_pytorchs_norm_refuses_what_it_would_ignore(name, value):
    with pytest.raises(AttributeError, match=r"ignore the activation|only a convolution"):
        setattr(convert(type("Own", (nn.BatchNorm1d,), {})(4)), name, value)


def test_a_deleted_activation_is_gone():
    norm = convgrad.nn.GroupNorm(2, 4, activation="relu")
    del norm.activation
    assert norm(torch.randn(2, 4, 9)).min() < 0


@pytest.mark.parametrize(
    "call",
    [
        partial(F.instance_norm, eps=0.0),
        lambda x: F.batch_norm(x, None, None, x[:1, :, :1].contiguous(), None, True),
    ],
)
def test_a_route_takes_the_calls_that_pytorch_does(call):
    x = torch.randn(2, 4, 9)
    with route():
        found = call(x)
    assert_close(found, call(x))


def test_coverage_restores_a_lazy_norm_beside_an_expanded_buffer():
    model = nn.Sequential(nn.LazyBatchNorm1d())
    model.register_buffer("blur", torch.ones(1).expand(3))
    coverage(model, torch.randn(2, 4, 9))
    assert not model[0].running_mean.any()
    assert model[0].num_batches_tracked == 0


def test_a_subclass_takes_an_activation_later():
    class Halved(convgrad.nn.GroupNorm):
        def forward(self, x):
            return super().forward(x) / 2

    norm, x = Halved(2, 4), torch.randn(2, 4, 9)
    norm.activation = "relu"
    assert_close(norm(x), F.group_norm(x, 2).relu() / 2)


@pytest.mark.parametrize("reentrant", [False, True])
def test_coverage_tells_of_a_checkpoint_that_a_route_cannot_serve(reentrant):
    class Checkpointing(nn.Conv1d):
        def forward(self, x):
            return checkpoint(lambda x: F.conv1d(x, self.weight), x, use_reentrant=reentrant)

    model, x = Checkpointing(4, 4, 3), torch.randn(2, 4, 9, requires_grad=True)
    with route():
        assert coverage(model, x).conv_share == 0


@pytest.mark.parametrize("kind", [Same, Standardized])
def test_a_checkpointed_subclass_compiles_whole(kind, monkeypatch):
    monkeypatch.setattr(convgrad.nn._settings, "STEERED", {})  # other tests' layers with rules may be alive
    (theirs, ours), x = twins(kind(4, 4, 3)), torch.randn(2, 4, 9)
    torch.compiler.reset()
    run = torch.compile(
        lambda x: checkpoint(ours, x, use_reentrant=False), backend="aot_eager", fullgraph=True
    )
    run(x).sum().backward()
    theirs(x).sum().backward()
    assert_close(ours.weight.grad, theirs.weight.grad)


def test_coverage_takes_an_inner_gradient_and_restores_rebound_buffers():
    class Penalty(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv1d(4, 4, 1)
            self.register_buffer("count", torch.zeros(()))

        def forward(self, x):
            self.count = self.count + 1
            torch.conv_tbc(x.detach(), torch.ones(1, 9, 2), torch.zeros(2))
            return torch.autograd.grad(self.conv(x).square().sum(), x, create_graph=True)[0]

    model = convert(Penalty())
    assert list(coverage(model, torch.randn(2, 4, 9, requires_grad=True)).missed) == [""]
    assert model.count == 0


def test_a_reverted_model_exports_to_onnx():
    pytest.importorskip("onnxscript")
    from onnx.reference import ReferenceEvaluator

    model, x = (
        nn.Sequential(Same(4, 4, 3), nn.BatchNorm1d(4), nn.Conv1d(4, 2, 3)).eval(),
        torch.randn(2, 4, 9),
    )
    expected = convert(model)(x).detach()
    program = torch.onnx.export(revert(model), (x,), input_names=["x"], verbose=False).model_proto
    assert_close(torch.from_numpy(ReferenceEvaluator(program).run(None, {"x": x.numpy()})[0]), expected)
