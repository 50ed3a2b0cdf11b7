"""A rule is refused however the model's unread code comes by the layer's weight."""

import copy
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F
from torch.nn.utils import prune
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import convgrad.nn
from convgrad.nn import _unrouted, convert, revert, route
from support.modules import needs_torchscript, twice

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

REACHES = {
    "fetched": lambda model: model.first.weight,
    "list": lambda model: model.listed[0],
    "dict": lambda model: model.named["filters"].flip(2),
    "attribute": lambda model: model.alias,
    "parameters": lambda model: next(model.parameters()),
    "named_parameters": lambda model: 2 * dict(model.named_parameters())["first.weight"],
    "_parameters": lambda model: model.first._parameters["weight"][:, :, :1],
    "detached": lambda model: model.alias.detach()[:, :, 1:],
}
COMPUTED = {
    "pruned": lambda layer: prune.identity(layer, "weight"),
    "weight_norm": nn.utils.weight_norm,
    "spectral_norm": nn.utils.spectral_norm,
}


class Model(nn.Module):
    """It runs a step that it is handed, which convert cannot read."""

    def __init__(self, first=None):
        super().__init__()
        self.first, self.last = first or nn.Conv1d(4, 4, 3, padding=1), nn.Conv1d(4, 4, 1)
        self.listed, self.named = [self.first.weight], {"filters": self.first.weight}
        vars(self)["alias"] = self.first.weight
        self.register_buffer("blur", torch.ones(4, 4, 3))

    def forward(self, x, options):
        return self.last(options.step(self, self.first(x)))

    def decode(self, x, options):
        return options.step(self, x)


def ruled(model=None):
    torch.compiler.reset()
    return convert(model or Model(), input_rule=twice, where=lambda name, _: name.endswith("first"))


def train(model, step):
    x = torch.randn(2, 4, 9, requires_grad=True)
    model(x, SimpleNamespace(step=step)).sum().backward()


def convolving(reach):
    return lambda model, x: F.conv1d(x, reach(model))


def refused():
    return pytest.raises(RuntimeError, match=r"within convgrad\.nn\.route")


BY_ALIAS = convolving(REACHES["list"])


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("reach", REACHES)
def test_every_way_to_the_weight(reach, frozen):
    model = ruled().requires_grad_(not frozen)
    for call in model, model.decode:
        with refused():
            train(call, convolving(REACHES[reach]))


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("kind", COMPUTED)
def test_a_weight_that_is_a_plain_attribute(kind, frozen):
    model = Model()
    COMPUTED[kind](model.first)
    ruled(model).requires_grad_(not frozen)
    for call in model, model.decode:
        with refused():
            train(call, convolving(REACHES["fetched"]))


def _assigned():
    model = convert(Model())
    model.first.input_rule = twice
    return model


def _converted_later():
    model = convert(Model())
    convert(model.first, input_rule=twice)
    return model


def _never_converted():
    model = Model(convgrad.nn.Conv1d(4, 4, 3))
    model.first.input_rule = twice
    return model


@pytest.mark.parametrize(
    "make",
    [
        _never_converted,
        _assigned,
        _converted_later,
        lambda: Model(convgrad.nn.Conv1d(4, 4, 3, input_rule=twice)),
        lambda: copy.deepcopy(ruled()),
        lambda: pickle.loads(pickle.dumps(ruled())),
        lambda: ruled(nn.ModuleDict({"part": Model()}))["part"],
    ],
)
def test_every_way_to_a_model_with_a_rule(make):
    with refused():
        train(make(), BY_ALIAS)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
def test_within_a_checkpoint(reentrant, frozen):
    def checkpointed(step):
        return lambda model, x: checkpoint(step, model, x, use_reentrant=reentrant)

    model = ruled().requires_grad_(not frozen)
    for step in BY_ALIAS, convolving(REACHES["dict"]), checkpointed(BY_ALIAS):
        with refused():
            train(model, checkpointed(step))
    train(model, checkpointed(convolving(lambda model: model.blur)))
    checkpointed(BY_ALIAS)(model, torch.randn(2, 4, 9, requires_grad=True)).sum().backward()


@pytest.mark.parametrize("frozen", [False, True])
def test_under_autocast_on_another_thread(frozen):
    model = ruled().requires_grad_(not frozen)
    with ThreadPoolExecutor(1) as pool, refused():
        pool.submit(torch.autocast("cpu")(train), model.decode, BY_ALIAS).result()


@pytest.mark.gpu
@pytest.mark.parametrize("reentrant", [False, True])
def test_on_a_gpu(reentrant):
    model, x = ruled().cuda(), torch.randn(2, 4, 9, device="cuda", requires_grad=True)
    options = SimpleNamespace(step=lambda model, x: checkpoint(BY_ALIAS, model, x, use_reentrant=reentrant))
    options.step(model, x).sum().backward()
    with refused():
        model(x, options).sum().backward()


def test_a_neighbour_in_a_flat_buffer_is_another_weight():
    model, flat = Model(), torch.randn(2, 4, 4, 3)
    model.first.weight, model.blur = nn.Parameter(flat[0]), flat[1]
    train(ruled(model), convolving(lambda model: model.blur))


def test_a_rule_may_convolve_with_its_layers_weight():
    def step(model, x):
        output = model.first(x)
        return torch.autograd.grad(output.square().sum(), x, create_graph=True)[0]

    model = ruled()
    model.first.input_rule = lambda grad: F.conv1d(grad, model.first.weight, padding=1)
    train(model, step)


def test_a_result_that_the_model_keeps():
    def keep(model, x):
        model.kept = BY_ALIAS(model, x)
        return x

    model = ruled()
    train(model, keep)
    with refused():
        model.kept.sum().backward()


def test_under_a_transform():
    model, options = ruled(), SimpleNamespace(step=convolving(REACHES["parameters"]))

    def loss(parameters):
        return torch.func.functional_call(model, parameters, (torch.randn(2, 4, 9), options)).sum()

    with refused():
        torch.func.grad(loss)(dict(model.named_parameters()))


def test_under_a_transform_of_the_input_alone():
    model, options = ruled(), SimpleNamespace(step=BY_ALIAS)
    with refused():
        torch.vmap(torch.func.grad(lambda x: model.decode(x, options).sum()))(torch.randn(3, 2, 4, 9))


def across_a_break(reach):
    def step(model, x):
        weight = reach(model)
        torch._dynamo.graph_break()
        return F.conv1d(x, weight)

    return step


@pytest.mark.parametrize(
    ("step", "frozen"),
    [
        (BY_ALIAS, False),
        (BY_ALIAS, True),
        (across_a_break(REACHES["fetched"]), False),
        (across_a_break(REACHES["named_parameters"]), False),
        (torch.compiler.disable(BY_ALIAS), False),
    ],
)
def test_compiled(step, frozen):
    with refused():
        train(torch.compile(ruled().requires_grad_(not frozen), backend="aot_eager"), step)


@pytest.mark.parametrize("step", [convolving(REACHES["detached"]), across_a_break(REACHES["list"])])
def test_a_compiled_method(step):
    with refused():
        train(torch.compile(ruled().decode, backend="aot_eager"), step)


def test_a_frozen_weight_with_a_trained_update():
    model, other = ruled().requires_grad_(False), torch.ones(4, 4, 3, requires_grad=True)
    for update in torch.ones(4, 3, requires_grad=True), other:
        with refused():
            train(model, convolving(lambda model, update=update: model.alias + update))
    train(model, convolving(lambda _: other.flip(2) * other))


def test_a_frozen_weight_with_other_sizes():
    with refused():
        train(ruled().requires_grad_(False), convolving(lambda model: F.pad(model.alias, (1, 1))))


def _without_grad(weight):
    with torch.no_grad():
        return 2 * weight


DETACHED = {  # and whether it is still the weight
    "detach": (lambda weight: weight.detach(), True),
    "data": (lambda weight: weight.data, True),
    "cast": (lambda weight: weight.detach().double(), True),
    "straight through": (lambda weight: weight + (weight.round() - weight).detach(), True),
    "scaled": (lambda weight: 2 * weight.detach(), False),
    "scaled data": (lambda weight: 2 * weight.data, False),
    "no_grad": (_without_grad, False),
}


class Reader(Model):
    def forward(self, x, options):
        weight = options.filter_of(self.first.weight)
        return F.conv1d(x.to(weight.dtype), weight)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("kind", DETACHED)
def test_what_is_computed_from_a_detached_weight_is_another_filter(kind, frozen):
    filter_of, is_weight = DETACHED[kind]
    model, options = ruled(Reader()).requires_grad_(not frozen), SimpleNamespace(filter_of=filter_of)
    x = torch.randn(2, 4, 9, requires_grad=True)
    (found,) = torch.autograd.grad(model(x, options).sum(), x)
    (plain,) = torch.autograd.grad(revert(model)(x, options).sum(), x)
    assert_close(found, (2 if is_weight else 1) * plain)

    def step(model, x):
        return Reader.forward(model, x, options).float()

    with refused() if is_weight or frozen else nullcontext():
        train(ruled().requires_grad_(not frozen), step)
    unread = ruled().requires_grad_(not frozen)
    unread.load_state_dict(model.state_dict())
    with route():
        output = unread.decode(x, SimpleNamespace(step=step))
    assert_close(torch.autograd.grad(output.sum(), x)[0], found)


def _on_a_thread(model, x):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(F.conv1d, x, model.alias).result()


UNUSUAL_CALLS = {
    "thread": _on_a_thread,
    "checkpoint": lambda model, x: checkpoint(F.conv1d, x, 2 * model.alias, use_reentrant=True),
    "backend": lambda model, x: torch.ops.aten.thnn_conv2d(x[:, :, None], model.alias[:, :, None], (1, 3)),
    "time first": lambda model, x: torch.conv_tbc(
        x.permute(2, 0, 1).contiguous(), model.alias.permute(2, 1, 0).contiguous(), torch.ones(4)
    ),
}


@pytest.mark.parametrize("call", UNUSUAL_CALLS)
def test_every_way_to_convolve(call):
    with refused():
        train(ruled().decode, UNUSUAL_CALLS[call])


@torch.compiler.allow_in_graph
def _opaque(x, weight):
    return F.conv1d(x, 2 * weight)


def test_a_function_that_the_compiler_does_not_look_into():
    with refused():
        train(torch.compile(ruled().decode, backend="aot_eager"), lambda model, x: _opaque(x, model.alias))
    train(torch.compile(ruled().decode, backend="aot_eager"), lambda model, x: _opaque(x, model.blur))


class Decoder(nn.Module):
    """It never calls its layer, and is not converted."""

    def __init__(self, **rules):
        super().__init__()
        self.layer = convgrad.nn.Conv1d(4, 4, 3, **rules)

    def forward(self, x):
        return F.conv1d(x, self.layer.weight.flip(2))


RECORDERS = {
    "export": lambda model, x: torch.export.export(model, (x,)),
    "strict export": lambda model, x: torch.export.export(model, (x,), strict=True),
    "trace": lambda model, x: torch.jit.trace(model, (x,)),
    "make_fx": lambda model, x: make_fx(model)(x),
}


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize(
    "recorder", [pytest.param(each, marks=[needs_torchscript] * (each == "trace")) for each in RECORDERS]
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_graph_that_never_calls_the_layer(recorder, frozen):
    with refused():
        RECORDERS[recorder](Decoder(input_rule=twice).requires_grad_(not frozen), torch.randn(2, 4, 9))


def test_a_rule_that_comes_after_a_compilation():
    ruled()
    model, x = Decoder(), torch.randn(2, 4, 9)
    compiled = torch.compile(model, backend="aot_eager")
    compiled(x).sum().backward()
    model.layer.weight_rule = twice
    with refused():
        compiled(x).sum().backward()


def test_a_graph_that_was_compiled_for_another_block():
    ruled()
    x, blocks = torch.randn(2, 4, 9), [Decoder(), Decoder(), Decoder(weight_rule=twice)]
    for each in blocks:
        each.compile(backend="aot_eager")
    blocks[0](x).sum().backward()
    with torch.compiler.set_stance("fail_on_recompile"):
        blocks[1](x).sum().backward()
    with refused():
        blocks[2](x).sum().backward()


@pytest.mark.parametrize("is_late", [False, True])
def test_a_frozen_filter_that_crosses_a_break_in_a_shared_graph(is_late, monkeypatch):
    class Broken(Decoder):
        def forward(self, x):
            weight = 2 * self.layer.weight
            torch._dynamo.graph_break()
            return F.conv1d(x, weight)

    ruled()
    monkeypatch.setattr(
        _unrouted, "steered_layers", lambda: [each.layer for each in blocks]
    )  # not other tests'
    x, blocks = torch.randn(2, 4, 9, requires_grad=True), [Broken().requires_grad_(False) for _ in range(2)]
    first, second = (torch.compile(each, backend="aot_eager") for each in blocks)
    if is_late:
        first(x).sum().backward()
    blocks[1].layer.input_rule = twice
    with refused():
        (first(x) + second(x)).sum().backward()


@pytest.mark.parametrize("frozen", [False, True])
def test_a_function_that_was_compiled_outside_the_model(frozen):
    model = ruled().requires_grad_(not frozen)
    function = torch.compile(lambda x, weight: F.conv1d(x, weight), backend="aot_eager")
    function(torch.randn(2, 4, 9, requires_grad=True), model.alias).sum().backward()
    with refused():
        train(model.decode, lambda model, x: function(x, model.alias))


def test_a_method_with_another_name_for_self():
    class Terse(Decoder):
        def decode(s, x):
            return F.conv1d(x, s.layer.weight)

    with pytest.raises(RuntimeError, match=r"test_nn_unrouted\.py:\d+"):
        Terse(weight_rule=twice).decode(torch.randn(2, 4, 9)).sum().backward()


class Standardised(nn.Conv1d):
    def forward(self, x):
        return F.conv1d(x, 2 * self.weight)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("kind", [nn.Conv1d, Standardised])
def test_a_layer_that_was_not_converted_has_its_own_weight(kind, compiled):
    model = ruled().requires_grad_(False)
    model.tied = kind(4, 4, 3, bias=False)
    model.tied.weight = model.first.weight
    train(torch.compile(model, backend="aot_eager") if compiled else model, lambda model, x: model.tied(x))


def test_a_frozen_layer_has_no_weight_rule_to_lose():
    model = convert(Model(), weight_rule=twice).requires_grad_(False)
    train(model, convolving(lambda model: model.blur.repeat(2, 1, 1)[:4]))


def test_autocasts_copy_of_an_equal_filter_may_be_the_weight():
    model = ruled().requires_grad_(False)
    model.blur = model.first.weight.clone()
    with torch.autocast("cpu"), refused():
        train(model, BY_ALIAS)


def test_another_models_rule_causes_no_compilation():
    other, x = ruled(), torch.randn(2, 4, 9)
    compiled = torch.compile(Decoder(), backend="aot_eager")
    expected = compiled(x)
    other.first.weight_rule = twice
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_close(compiled(x), expected)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("reach", ["list", "dict"])
def test_a_route_applies_the_rule(reach, frozen):
    model, x = ruled().requires_grad_(not frozen), torch.randn(2, 4, 9, requires_grad=True)
    options = SimpleNamespace(step=convolving(REACHES[reach]))
    with route():
        output = model(x, options)
    (found,) = torch.autograd.grad(output.sum(), x)
    (plain,) = torch.autograd.grad(revert(model)(x, options).sum(), x)
    assert_close(found, 4 * plain)


@pytest.mark.parametrize("compiled", [False, True])
def test_code_outside_the_model_may_convolve(compiled):
    model, options = ruled(), SimpleNamespace(step=lambda model, x: x * model.first.weight.norm())

    def loss(x):
        before = F.conv1d(x, model.first.weight, padding=1)
        return model(before, options).sum() + BY_ALIAS(model, x).sum()

    run = torch.compile(loss, backend="aot_eager", fullgraph=True) if compiled else loss
    run(torch.randn(2, 4, 9)).backward()


@pytest.mark.parametrize("frozen", [False, True])
def test_the_model_may_convolve_with_other_filters(frozen):
    model = ruled().requires_grad_(not frozen)
    train(model, lambda model, x: F.conv1d(x, model.blur))
    train(model, lambda model, x: F.conv1d(x, x.repeat(2, 1, 1)))
    with route() if frozen else nullcontext():
        train(model, lambda model, x: F.conv1d(x, torch.ones(4, 4, 2)))


def test_a_resized_filter_that_crosses_a_break():
    with refused():
        step = across_a_break(lambda model: F.pad(model.alias, (1, 1)))
        train(torch.compile(ruled(), backend="aot_eager"), step)


def test_a_model_has_no_hooks():
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in ruled().modules())


FIRST_RULE = """
import torch, convgrad.nn

def is_watched():
    return "AutogradCPU" in torch._C._dispatch_dump("aten::convolution")

layer = convgrad.nn.Conv1d(1, 1, 1, queue=convgrad.nn.WeightGradientQueue())
assert not is_watched()
layer.input_rule = torch.neg
assert is_watched()
output = torch.conv1d(torch.ones(1, 1, 1), layer.weight)
"""


def test_pytorch_is_left_alone_until_the_first_rule():
    process = subprocess.run([sys.executable, "-c", FIRST_RULE], capture_output=True, text=True, check=False)
    assert (process.returncode, process.stderr) == (0, "")


def test_a_pass_that_has_run_its_own_backward_pass():
    def step(model, x):
        output = F.conv1d(x, model.blur)
        torch.autograd.grad(output.sum(), x)
        model.kept = output
        return x

    train(ruled().requires_grad_(False), step)


def test_a_model_with_a_rule_compiles_whole_within_a_checkpoint():
    model, options = ruled(), SimpleNamespace(step=lambda _, x: x)
    x = torch.randn(2, 4, 9, requires_grad=True)
    run = torch.compile(
        lambda x: checkpoint(model, x, options, use_reentrant=False), backend="aot_eager", fullgraph=True
    )
    assert_close(*[torch.autograd.grad(each.sum(), x) for each in (run(x), model(x, options))])


@pytest.mark.parametrize("step", [lambda model, x: model.teacher(x), convolving(lambda model: model.blur)])
def test_autocasts_copy_of_another_frozen_filter_is_accepted(step):
    model = ruled().requires_grad_(False)
    model.teacher = nn.utils.weight_norm(nn.Conv1d(4, 4, 3)).requires_grad_(False)
    with torch.autocast("cpu"):
        train(model, step)
        with refused():
            train(model, BY_ALIAS)


def test_an_ensemble_under_vmap():
    model, options = ruled(), SimpleNamespace(step=convolving(REACHES["fetched"]))
    stacked, _ = torch.func.stack_module_state([Model(), Model()])
    inputs = (torch.randn(2, 4, 9, requires_grad=True), options)
    with refused():
        torch.vmap(lambda each: torch.func.functional_call(model, each, inputs))(stacked).sum().backward()


def test_a_filter_that_a_reentrant_checkpoint_is_handed_and_changes():
    def step(model, x):
        return checkpoint(
            lambda x, weight: F.conv1d(x, 2 * weight), x, model.alias.flip(2), use_reentrant=True
        )

    with refused():
        train(ruled(), step)


def test_a_frozen_filter_with_one_more_axis():
    with refused():
        train(
            ruled().requires_grad_(False),
            lambda model, x: F.conv2d(x[:, :, None], 2 * model.alias[:, :, None])[:, :, 0],
        )


AFTER_A_COMPILATION = """
import sys, torch, convgrad.nn
class Model(torch.nn.Sequential):
    def decode(self, x, function):
        return function(x, self[0].weight)
model, x = Model(torch.nn.Conv1d(4, 4, 3)), torch.randn(2, 4, 9)
torch.compile(model.decode, backend="eager")(x, torch.conv1d)
convgrad.nn.convert(model)
def assign(x):
    model[0].weight_rule = torch.sign
    return x + 1
(torch.compile(assign, backend="eager") if sys.argv[1] == "compiled" else assign)(x)
try:
    torch.compile(model.decode, backend="eager")(x, torch.conv1d)
except RuntimeError as error:
    print("would lose its rule" in str(error))
"""


@pytest.mark.parametrize("place", ["eager", "compiled"])
def test_the_first_rule_comes_after_a_compilation(python, place):
    assert python(AFTER_A_COMPILATION, place) == "True\n"
