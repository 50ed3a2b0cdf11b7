"""Every way to an operation can do the same things: eager, compiled, exported and transformed."""

import copy

import pytest
import torch
from torch import func, nn
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import convgrad as cg
from convgrad import _core
from convgrad.compat import aten
from convgrad.nn import WeightGradientQueue, convert, functional
from support.modules import loss_of, step, twice, twins, unit_layer
from support.targets import every_device


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


class Passing(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        return function(*arguments, **keywords or {})


def block_twins(**options):
    torch.manual_seed(0)
    block = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4, **options), nn.Tanh(), nn.Conv2d(4, 2, 2))
    return *twins(block.double()), torch.randn(3, 3, 6, 7, dtype=torch.float64)


def normalize(x):
    return functional.batch_norm(x, None, None, training=True)


def definition(x):
    return (x - x.mean(0)) / (x.var(0, correction=0) + 1e-5).sqrt()


@pytest.fixture
def joint_calls(monkeypatch):
    """For each backward call of C's, which gradients it made."""
    calls, run = [], _core.run_conv_backward

    def note(geometry, recipes, *tensors):
        calls.append([each is not None for each in recipes])
        return run(geometry, recipes, *tensors)

    monkeypatch.setattr(_core, "run_conv_backward", note)
    return calls


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ({}, [[True, True, True]]),
        ({"weight_rule": twice}, [[True, False, True], [False, True, False]]),
        (dict.fromkeys(["input_rule", "weight_rule", "bias_rule"], twice), [[True, True, True]]),
    ],
    ids=["none", "one", "shared"],
)
def test_gradients_that_share_an_operand_are_one_call(rules, expected, compiled, joint_calls):
    layer = convert(nn.Conv1d(2, 2, 2), **rules)
    step(
        torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer, torch.randn(2, 2, 3)
    )
    assert joint_calls == expected


def test_atens_backward_is_one_call(joint_calls):
    x, w = torch.randn(2, 2, 3), torch.randn(2, 2, 2)
    arguments = (torch.randn(2, 2, 2), x, w, [2], [1], [0], [1], False, [0], 1, [True] * 3)
    assert_close(aten.convolution_backward(*arguments), torch.ops.aten.convolution_backward(*arguments))
    assert joint_calls == [[True] * 3]


@pytest.mark.parametrize("kind", ["plain", "checkpointed", "cumulative"])
def test_inductor_with_a_norm(kind):
    theirs, ours, x = block_twins(momentum=None if kind == "cumulative" else 0.3)
    call = (lambda x: checkpoint(ours, x, use_reentrant=False)) if kind == "checkpointed" else ours
    compiled = torch.compile(call, fullgraph=True)
    for batch in (x, 2 * x + 1):
        output = compiled(batch)
        assert_close(
            [output, *torch.autograd.grad(loss_of(output), ours.parameters())],
            [each for index, each in enumerate(step(theirs, batch)) if index != 1],
        )
    assert_close(ours.state_dict(), theirs.state_dict())
    if kind == "plain":
        ours.eval()
        assert_close(step(compiled, x), step(theirs.eval(), x))


@pytest.mark.parametrize("training", [False, True])
def test_an_exported_program_has_every_derivative(training):
    theirs, ours, x = block_twins()
    program = torch.export.export(ours.train(training), (x,)).module()
    assert_close(step(program, x), step(theirs.train(training), x))
    assert_close(program.state_dict(), theirs.state_dict())
    with forward_ad.dual_level(), torch.no_grad():
        dual = forward_ad.make_dual(x, x.cos())
        assert_close(*(forward_ad.unpack_dual(each(dual)).tangent for each in (program, theirs)))


@pytest.mark.parametrize("strict", [False, True])
@every_device
def test_an_exported_program_follows_autocast(target, strict):
    device = target.device
    layers = nn.Sequential(nn.Conv1d(2, 4, 3), nn.Linear(6, 6), nn.Conv1d(4, 4, 1), nn.GroupNorm(2, 4))
    (theirs, ours), x = twins(layers.to(device)), torch.randn(3, 2, 8, device=device)
    exported = torch.export.export(ours, (x,), strict=strict)
    assert_close(step(exported.module(), x), step(theirs, x), atol=1e-2, rtol=1e-2)
    assert "autocast" not in str(exported.run_decompositions().graph)
    with torch.autocast(device, torch.bfloat16):
        assert_close(exported.module()(x), theirs(x), atol=0.1, rtol=0.1)


def test_an_exported_program_under_torch_func_is_right_or_refused():
    theirs, ours, x = block_twins()
    program, theirs = torch.export.export(ours.eval(), (x,)).module(), theirs.eval()
    for transform in (func.grad, func.jacfwd):
        try:
            result = transform(lambda x: loss_of(program(x)))(x)
        except RuntimeError as error:
            assert "revert" in str(error)  # noqa: PT017
        else:
            assert_close(result, transform(lambda x: loss_of(theirs(x)))(x))


@pytest.mark.parametrize("inner", [func.jacfwd, func.jacrev], ids=["forward", "reverse"])
@pytest.mark.parametrize("outer", [func.jacfwd, func.jacrev], ids=["forward", "reverse"])
def test_higher_derivatives_in_any_mix_of_modes(outer, inner):
    x = torch.tensor([[0.0], [1], [2], [4]], dtype=torch.float64)
    assert_close(outer(inner(normalize))(x), outer(inner(definition))(x))
    assert_close(outer(outer(inner(normalize)))(x), outer(outer(inner(definition)))(x))

    def square(conv):
        return lambda x: conv(x.T[None], x.T[None, :, :2].sin(), x[0].cos())

    assert_close(*(outer(inner(square(each)))(x) for each in (functional.conv1d, nn.functional.conv1d)))


def through_operators(x):
    with Passing():
        return normalize(x)


def cumulative(x):
    return torch.compile(convert(nn.BatchNorm1d(1, momentum=None)), backend="aot_eager", fullgraph=True)(x)


@pytest.mark.parametrize("way", [through_operators, cumulative, lambda x: torch.vmap(normalize)(x[None])[0]])
def test_a_variance_beyond_float32(way):
    x = torch.tensor([[1.0], [2], [4]]) * 1e30
    assert_close(way(x), definition(x.double()).float())


def test_functionalize_names_the_remedy():
    with pytest.raises(RuntimeError, match="revert"):
        func.functionalize(convert(unit_layer()))(torch.ones(1, 1, 1))


def test_a_job_that_raises_stays_in_the_queue():
    def fails_once(dy):
        if not failed:
            failed.append(True)
            raise KeyError
        return cg.lazy(dy)

    failed, queue = [], WeightGradientQueue()
    model = convert(nn.Sequential(*(copy.deepcopy(unit_layer()) for _ in range(3))), queue=queue)
    model[1].weight_rule = fails_once
    model(torch.ones(1, 1, 1)).sum().backward()
    with pytest.raises(KeyError):
        queue.run()
    assert len(queue) == 2
    queue.run()
    assert [each.weight.grad.item() for each in model] == [1, 1, 1]


def test_a_hook_on_several_gradients_fires_beside_a_queue():
    layer, seen = convert(nn.Conv1d(1, 1, 1), queue=WeightGradientQueue()), []
    torch.autograd.graph.register_multi_grad_hook([layer.weight, layer.bias], seen.append)
    layer(torch.full((1, 1, 1), 3.0)).sum().backward()
    assert [[each.item() for each in gradients] for gradients in seen] == [[3, 1]]


def test_a_repeated_call_of_an_operator_is_right_for_its_own_arguments():
    """From the second round on, plain calls leave the dispatcher out."""
    operator, weight = torch.ops.convgrad.conv.default, torch.randn(4, 3, 3, 3)
    for _ in range(3):
        for size, stride, layout, dtype in [
            (6, 1, torch.contiguous_format, torch.float32),
            (7, 1, torch.contiguous_format, torch.float32),
            (6, 2, torch.contiguous_format, torch.float32),
            (6, 1, torch.channels_last, torch.float32),
            (6, 1, torch.contiguous_format, torch.float64),
        ]:
            x, w = torch.randn(2, 3, size, size).to(dtype, memory_format=layout), weight.to(dtype)
            settings = ([stride] * 2, [0, 0], [0, 0], [1, 1], 1, 0, [0, 0], None, None, None, False)
            bias = torch.randn(4, dtype=dtype)
            expected = nn.functional.conv2d(x, w, bias, stride)
            assert_close(operator(x, w, bias, *settings, bits=0), expected)
            assert_close(operator(x, w, bias, *settings[:-1], channels_last=True), expected)
            assert operator(x, w, bias.requires_grad_(), *settings, bits=0).grad_fn is not None


def test_a_repeated_call_of_an_operator_is_still_seen_by_modes_and_the_profiler():
    seen, x = [], torch.randn(4, 3)

    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            seen.append(function)
            return function(*arguments, **keywords or {})

    operator = torch.ops.convgrad.batch_norm_statistics.default
    for keywords in [{"input": x}, {"input": -x}]:
        assert_close(operator(**keywords)[0], keywords["input"].mean(0))
    operator(x), operator(x)
    with Noting():
        operator(x)
    with torch.profiler.profile() as trace:
        operator(x)
    assert seen == [operator]
    assert "convgrad::batch_norm_statistics" in [each.name for each in trace.events()]
