"""A rule is refused however the model's unread code comes by the layer's weight."""

import copy
import pickle
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import convgrad.nn
from convgrad.nn import convert, revert, route
from support.modules import twice

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

REACHES = {
    "fetched": lambda model: model.first.weight,
    "list": lambda model: model.listed[0],
    "dict": lambda model: model.named["filters"].flip(2),
    "attribute": lambda model: model.alias,
    "parameters": lambda model: next(model.parameters()),
    "named_parameters": lambda model: 2 * dict(model.named_parameters())["first.weight"],
    "_parameters": lambda model: model.first._parameters["weight"][:, :, :1],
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
    with refused():
        train(ruled().requires_grad_(not frozen), convolving(REACHES[reach]))


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("kind", COMPUTED)
def test_a_weight_that_is_a_plain_attribute(kind, frozen):
    model = Model()
    COMPUTED[kind](model.first)
    with refused():
        train(ruled(model).requires_grad_(not frozen), convolving(REACHES["fetched"]))


def _assigned():
    model = convert(Model())
    model.first.input_rule = twice
    return model


def _converted_later():
    model = convert(Model())
    convert(model.first, input_rule=twice)
    return model


@pytest.mark.parametrize(
    "make",
    [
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


@pytest.mark.parametrize("reentrant", [False, True])
def test_within_a_checkpoint(reentrant):
    with refused():
        train(ruled(), lambda model, x: checkpoint(BY_ALIAS, model, x, use_reentrant=reentrant))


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


def test_a_route_applies_the_rule():
    model, x = ruled(), torch.randn(2, 4, 9, requires_grad=True)
    with route():
        output = model(x, SimpleNamespace(step=BY_ALIAS))
    (found,) = torch.autograd.grad(output.sum(), x)
    (plain,) = torch.autograd.grad(revert(model)(x, SimpleNamespace(step=BY_ALIAS)).sum(), x)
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
    train(model, lambda model, x: F.conv1d(x, torch.ones(4, 4, 2)))
    train(model, lambda model, x: F.conv1d(x, x.repeat(2, 1, 1)))


def test_a_filter_that_the_layer_made_may_cross_a_break():
    step = across_a_break(lambda model: model.first(torch.ones(4, 4, 2)))
    train(torch.compile(ruled(), backend="aot_eager"), step)


def test_a_model_without_rules_has_no_hooks():
    for model in convert(Model()), revert(ruled()), convert(ruled(), input_rule=None):
        assert not any(each._forward_hooks or each._forward_pre_hooks for each in model.modules())


def test_a_failed_pass_leaves_nothing_behind():
    model = ruled()
    with pytest.raises(ZeroDivisionError):
        train(model, lambda *_: 1 / 0)
    with refused():
        train(model, BY_ALIAS)


def test_a_pass_that_has_run_its_own_backward_pass():
    def step(model, x):
        output = F.conv1d(x, model.blur)
        torch.autograd.grad(output.sum(), x)
        model.kept = output
        return x

    train(ruled().requires_grad_(False), step)


def test_a_watched_model_compiles_whole_within_a_checkpoint():
    model, options = ruled(), SimpleNamespace(step=lambda _, x: x)
    x = torch.randn(2, 4, 9, requires_grad=True)
    run = torch.compile(
        lambda x: checkpoint(model, x, options, use_reentrant=False), backend="aot_eager", fullgraph=True
    )
    assert_close(*[torch.autograd.grad(each.sum(), x) for each in (run(x), model(x, options))])
