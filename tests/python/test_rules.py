"""rule= and where=, and the ready-made rules against their formulas in plain PyTorch."""

import copy
import io
import math
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import convgrad as cg
from convgrad.nn import Gradients, WeightGradientQueue, convert, functional, revert, route
from convgrad.rules import ErrorFeedback, Prune, Quantize, RandomChannels, TopChannels

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()
    torch.manual_seed(0)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.Tanh(), nn.Conv2d(8, 8, 1)).double()


def batch(index=0, samples=4, device="cpu"):
    return torch.randn(samples, 3, 6, 7, generator=torch.Generator().manual_seed(index)).to(
        device, torch.float64
    )


def gradients(model, x, run=None):
    model.zero_grad()
    x = x.clone().requires_grad_()
    (model if run is None else run)(x).sin().sum().backward()
    return [x.grad, *[each.grad for each in model.parameters()]]


def compiled(model, backend="aot_eager"):
    return torch.compile(model, backend=backend, fullgraph=True)


def edited(rule, dy):
    result = rule(dy, None)
    return result.materialize() if isinstance(result, cg.Lazy) else result


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))

    def forward(self, dy, layer):
        return dy * self.count.add_(1)


# ---- rule= and where= ----


def test_a_rule_is_shown_its_layer_once():
    seen, model, x = [], network(), batch()
    model[0].weight.requires_grad_(False)
    convert(model, rule=lambda dy, layer: seen.append(layer) or dy)
    model(x).sum().backward()
    assert [(each.name, each.module) for each in seen] == [("2", model[2]), ("0", model[0])]
    assert_close((seen[1].input, seen[1].weight), (x, model[0].weight))


@pytest.mark.parametrize("way", ["eager", "compiled", "queued"])
def test_each_gradient_gets_its_own_operand(way):
    def rule(dy, layer):
        return Gradients(weight=cg.lazy(dy, scale=layer.input.numel()), bias=dy * layer.weight.shape[1])

    queue, x = WeightGradientQueue() if way == "queued" else None, batch()
    model = convert(
        network(), rule=rule, bias_rule=lambda dy: dy * 2, queue=queue, where=lambda name, _: name == "0"
    )
    gradients(model, x, compiled(model) if way == "compiled" else None)
    if queue is not None:
        queue.run()
    _, dw, db, *others = gradients(network(), x)
    assert_close([each.grad for each in model.parameters()], [dw * x.numel(), db * 6, *others])


def test_where_leaves_the_others_their_rules():
    model = convert(network(), rule=Counting())
    first = model[0].rule
    convert(model, rule=None, where=lambda _, module: module.kernel_size == (1, 1))
    assert (model[0].rule, model[2].rule) == (first, None)
    assert [key for key in model.state_dict() if "rule" in key] == ["0.rule.count"]
    assert list(revert(model).state_dict()) == list(network().state_dict())


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_a_module_is_copied_for_each_layer_with_its_state(backend):
    rule = Counting()
    model = convert(network(), rule=rule)
    run = backend and compiled(model, backend)
    for count in (1, 2):
        assert_close(gradients(model, batch(), run)[0], gradients(network(), batch())[0] * count**2)
    assert [each.count for each in (rule, model[0].rule, model[2].rule)] == [0, 2, 2]
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        gradients(twin, batch())
        assert [twin.state_dict()["0.rule.count"], model[0].rule.count] == [3, 2]


def test_functions_and_their_callers_take_a_rule():
    class Caller(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner, self.own = nn.Conv1d(2, 2, 1), nn.Parameter(torch.ones(2, 2, 1))

        def forward(self, x):
            return nn.functional.conv1d(nn.functional.conv1d(x, self.inner.weight * 2), self.own)

    names, x = [], torch.ones(1, 2, 3, requires_grad=True)

    def rule(dy, layer):
        names.append(layer.name)
        return dy

    convert(nn.Sequential(Caller()), rule=rule)(x).sum().backward()
    convert(nn.Sequential(Caller()), rule=rule, where=lambda _, module: module.groups == 1)(
        x
    ).sum().backward()
    functional.conv1d(x, torch.ones(2, 2, 1), rule=rule).sum().backward()
    with route(rule=rule):
        nn.functional.conv1d(x, torch.ones(2, 2, 1)).sum().backward()
    assert names == ["0", "0.inner", "0.inner", "", ""]


@pytest.mark.parametrize(
    ("rule", "error", "text"),
    [
        (lambda dy, layer: None, TypeError, "rule returned a NoneType"),
        (lambda dy, layer: Gradients(bias=dy[0]), ValueError, "rule returned shape"),
        (lambda dy, layer: dy * layer.input.data.zero_().sum(), RuntimeError, "wrote to layer.input"),
        (TopChannels, TypeError, "is the class TopChannels, but should be an instance"),
        (ErrorFeedback(lambda dy, layer: Gradients(dy)), TypeError, "should return one operand"),
    ],
)
def test_a_wrong_rule_is_refused(rule, error, text):
    with pytest.raises(error, match=text):
        gradients(convert(network(), rule=rule), batch())


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: TopChannels(25), "keep is 25, but should be a share"),
        (lambda: RandomChannels(0), "keep is 0"),
        (lambda: Prune(1), "sparsity is 1"),
        (lambda: Quantize("int7"), "grid is 'int7'"),
        (lambda: Quantize("int8", per="row"), "per is 'row'"),
        (lambda: Prune(0.5, gradients="weights"), "gradients is 'weights'"),
    ],
)
def test_a_wrong_setting_is_refused(make, text):
    with pytest.raises(ValueError, match=text):
        make()


# ---- The formulas ----


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("keep", [0.3, torch.tensor(0.3), lambda _: 0.3])
def test_top_channels(keep, device):
    dy = torch.randn(4, 20, 5, device=device)
    means = dy.abs().mean((0, 2), keepdim=True)
    assert_close(edited(TopChannels(keep), dy), dy * (means >= means.flatten().sort().values[-6]))


@pytest.mark.parametrize("device", DEVICES)
def test_random_channels(device):
    dy, rule = torch.ones(1, 12, 2, device=device), RandomChannels(0.25)
    draws = torch.stack([edited(rule, dy)[0, :, 0] for _ in range(2000)])
    assert (draws.sort().values == torch.tensor([0] * 9 + [4] * 3, device=device)).all()
    assert (draws.mean(0) - 1).abs().max() < 0.15
    chosen = draws.bool().float()
    pairs = (chosen.T @ chosen / len(chosen)).fill_diagonal_(1 / 22)
    assert (pairs - 1 / 22).abs().max() < 0.02
    assert (chosen[1:].T @ chosen[:-1] / len(chosen) - 1 / 16).abs().max() < 0.025
    layer = rule.for_layer()
    assert sum(torch.equal(edited(rule, dy), edited(layer, dy)) for _ in range(100)) < 5


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("sparsity", [0, 0.2, 0.5, 0.75, 0.95])
def test_prune(sparsity, device):
    dy = torch.randn(8, 16, 2000, device=device)
    threshold = dy.abs().mean() * math.sqrt(math.pi) * torch.tensor(sparsity).erfinv()
    assert (edited(Prune(sparsity, unbiased=False), dy) != dy * (dy.abs() >= threshold)).sum() < 10
    pruned = edited(Prune(sparsity), dy)
    assert (pruned == 0).float().mean().item() == pytest.approx(sparsity, abs=0.01)
    assert len(pruned[(pruned != dy) & (pruned != 0)].abs().unique()) <= 1
    assert (pruned * dy).sum().item() == pytest.approx(dy.square().sum().item(), rel=0.03)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("per", "axes"), [("tensor", (0, 1, 2)), ("sample", (1, 2)), ("channel", (0, 2))])
def test_quantize(per, axes, device):
    dy = torch.randn(3, 4, 50, dtype=torch.float64, device=device)
    step = dy.abs().amax(axes, True) / 127
    assert_close(edited(Quantize("int8", per=per, unbiased=False), dy), (dy / step).round() * step)
    rule = Quantize("log4", per=per)
    draws = torch.stack([edited(rule, dy) for _ in range(500)])
    assert set((draws / step * (64 / 127)).abs().round(decimals=6).unique().tolist()) == {
        0,
        *(2**e for e in range(7)),
    }
    assert (draws.mean(0) - dy).abs().max() < 0.2


def test_error_feedback():
    rule, error = ErrorFeedback(Quantize("int4")), torch.zeros(4, 3, 5, dtype=torch.float64)
    for samples in (3, 4, 2, 4):
        dy = torch.randn(samples, 3, 5, dtype=torch.float64)
        owed = dy + error[:samples]
        step = owed.abs().max() / 7
        sent = (owed / step).round() * step
        error[:samples] = owed - sent
        assert_close(edited(rule, dy), sent)


RULES = {
    "top": lambda: TopChannels(0.5, gradients="weight"),
    "random": lambda: RandomChannels(lambda passes: 1 - passes / 8),
    "prune": lambda: Prune(lambda passes: passes / 8, gradients=("input", "weight")),
    "quantize": lambda: Quantize("e4m3"),
    "feedback": lambda: ErrorFeedback(RandomChannels(0.25)),
}


@pytest.mark.parametrize("make", [*RULES.values(), lambda: ErrorFeedback(Prune(0.99)), lambda: Prune(0.9)])
def test_zeros_stay_and_an_overflow_shows_once(make):
    model = convert(network(), rule=make())
    for factor in (0, math.inf, *[1] * 30):
        model.zero_grad()
        (model(batch()).sum() * factor).backward()
        assert model[2].weight.grad.isfinite().all() == (factor != math.inf)
        assert factor != 0 or not model[0].weight.grad.any()
    assert model[2].weight.grad.abs().max() < 1e4


# ---- State, schedules and compilers ----


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", RULES)
def test_a_resumed_run_continues_with_the_same_bits(name, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)  # cuDNN serves float64
    model = convert(network().to(device), rule=RULES[name]())
    model.load_state_dict(network().state_dict())
    for index in range(2):
        gradients(model, batch(index, device=device))
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    file.seek(0)
    resumed = network().to(device)
    torch.manual_seed(1)
    convert(resumed, rule=RULES[name]()).load_state_dict(torch.load(file, map_location="cpu"))
    for x in (batch(2, device=device), batch(3, device=device)):
        assert_close(gradients(resumed, x), gradients(model, x), rtol=0, atol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "backend"), [*((each, "aot_eager") for each in RULES), ("feedback", "convgrad")]
)
def test_compiled_once_it_does_as_in_eager_mode(name, backend, device):
    model = convert(network().to(device), rule=RULES[name]())
    eager, run = copy.deepcopy(model), compiled(model, backend)
    for index in range(4):
        x = batch(index, device=device)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            assert_close(gradients(model, x, run), gradients(eager, x))
    for samples in (3, 5, 4):
        x = batch(samples, samples, device)
        assert_close(gradients(model, x, run), gradients(eager, x))
    assert_close(model.state_dict(), eager.state_dict())


def test_a_setting_reaches_every_layer():
    keep = torch.tensor(0.5)
    rule = TopChannels(keep)
    model = convert(network(), rule=rule)
    run = compiled(model)

    def rows():
        return [int(each.flatten(1).any(1).sum()) for each in gradients(model, batch(), run)[1::2]]

    assert rows() == [4, 4]
    keep.fill_(0.25)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert rows() == [2, 2]
    rule.keep = 1
    assert rows() == [8, 8]


def test_layers_draw_noise_of_their_own():
    rule = Quantize("int4")
    layers = [convert(nn.Conv1d(1, 1, 1), rule=rule) for _ in range(2)]
    dy = torch.randn(1, 1, 100)
    assert not torch.equal(*[edited(each.rule, dy) for each in layers])


@pytest.mark.gpu
@pytest.mark.parametrize("name", RULES)
def test_a_cuda_graph_follows_the_state(name):
    model, x = convert(network().cuda(), rule=RULES[name]()), batch(device="cuda")
    eager, stream, graph = copy.deepcopy(model), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        gradients(model, x)
    gradients(eager, x)
    with torch.cuda.graph(graph, stream=stream):
        found = gradients(model, x)
    for _ in range(3):
        graph.replay()
        assert_close(found, gradients(eager, x))


@pytest.mark.parametrize("rule", [Quantize("int8"), Prune(0.01)], ids=repr)
def test_a_gradient_penalty_reaches_every_layer(rule):
    found = []
    for model in (network(), convert(network(), rule=rule)):
        x = batch().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        found.append(torch.autograd.grad(slope.square().sum(), model[2].weight)[0])
    assert (found[1] - found[0]).norm() < 0.05 * found[0].norm()


def test_loading_replaces_the_errors_only_with_those_of_a_checkpoint():
    model = convert(network(), rule=ErrorFeedback(Quantize("int4")))
    fresh = copy.deepcopy(model.state_dict())
    gradients(model, batch())
    before = copy.deepcopy(model.state_dict())
    model.load_state_dict(model.state_dict())
    model.load_state_dict({"0.weight": before["0.weight"]}, strict=False)
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(each.any() for each in model[0].rule.errors.values())
    model.load_state_dict(fresh)
    assert not any(each.any() for each in model[0].rule.errors.values())


def test_no_error_is_sent_on_a_gradient_of_zeros():
    rule, dy = ErrorFeedback(Quantize("int4")), batch()
    edited(rule, dy)
    before = copy.deepcopy(rule.errors)
    assert not edited(rule, dy * 0).any()
    assert_close(rule.errors, before, rtol=0, atol=0)


def test_a_rule_given_on_the_meta_device_keeps_its_state():
    def build():
        return convert(network(), rule=RandomChannels(lambda passes: 1 / (passes + 2), seed=3))

    with torch.device("meta"):
        model = build()
    model.to_empty(device="cpu").load_state_dict(network().state_dict())
    assert_close(gradients(model, batch()), gradients(build(), batch()))


def test_a_rule_counts_under_torch_func():
    model, x = convert(network(), rule=Quantize("int4", seed=1)), batch()
    expected = gradients(copy.deepcopy(model), x)[1:]
    found = torch.func.grad(lambda own: torch.func.functional_call(model, own, x).sin().sum())(
        dict(model.named_parameters())
    )
    assert_close(list(found.values()), expected)


def test_a_fixed_threshold_compiles_with_dynamic_shapes():
    model, x = nn.Conv1d(2, 3, 3), torch.randn(4, 2, 9)
    convert(model, rule=Prune(0.5, unbiased=False))
    compiled = torch.compile(model, backend="aot_eager", dynamic=True)
    assert_close(*(torch.autograd.grad(each(x).square().sum(), model.weight) for each in (compiled, model)))
