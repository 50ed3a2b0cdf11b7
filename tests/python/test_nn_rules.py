"""Rules that edit grad_output, and the queue that puts weight gradients off."""

import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.testing import assert_close

import convgrad as cg
from convgrad.nn import WeightGradientQueue
from support.modules import layer_twins, loss_of, step, twins


def strongest(dy):
    return dy.square().sum((0, 2, 3)).topk(2).indices


RULES = {
    "tensor": torch.tanh,
    "numbers": lambda dy: cg.lazy(dy, scale=0.3, shift=-1),
    "arrays": lambda dy: cg.lazy(dy, scale=dy > 0, shift=dy.mean((0, 2, 3), keepdim=True)),
    "indices": lambda dy: cg.lazy(dy, channels=strongest(dy)),
    "lists": lambda dy: cg.lazy(dy, channels=[-1, 0, 0], samples=[False, True]),
    "slices": lambda dy: cg.lazy(dy, shift=1.0, channels=slice(None, None, -2)),
    "window": lambda dy: cg.lazy(dy, shift=1.0, window=(slice(1, 3), slice(None, None, 2))),
}


def expected_step(model, x, rules):
    """Autograd's gradients, each from its own edit of grad_output."""
    output = model(x)
    (dy,) = torch.autograd.grad(loss_of(output), output)
    edits = [rule(dy) if rule else dy for rule in rules]
    edits = [each.materialize() if isinstance(each, cg.Lazy) else each for each in edits]
    pairs = zip([x, model.weight, model.bias], edits, strict=True)
    return [output, *(torch.autograd.grad(output, *pair, retain_graph=True)[0] for pair in pairs)]


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("which", range(3), ids=["input", "weight", "bias"])
def test_a_rule_edits_its_own_gradient_only(which, name):
    rules = [RULES[name] if index == which else None for index in range(3)]
    theirs, ours, x = layer_twins("2d", input_rule=rules[0], weight_rule=rules[1], bias_rule=rules[2])
    assert_close(step(ours, x), expected_step(theirs, x, rules))


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("way", ["compile", "func", "create_graph"])
def test_rules_hold_wherever_the_backward_pass_is_traced(way, name):
    rule = RULES[name]
    theirs, ours, x = layer_twins("2d", input_rule=rule, weight_rule=rule, bias_rule=rule)
    if way == "compile":
        torch.compiler.reset()
        gradients = step(torch.compile(ours, fullgraph=True, backend="aot_eager"), x)[1:]
    elif way == "func":
        loss = lambda x, parameters: loss_of(torch.func.functional_call(ours, parameters, x))  # noqa: E731
        dx, rest = torch.func.grad(loss, (0, 1))(x, dict(ours.named_parameters()))
        gradients = [dx, *rest.values()]
    else:
        gradients = torch.autograd.grad(loss_of(ours(x)), [x, *ours.parameters()], create_graph=True)
    assert_close(list(gradients), expected_step(theirs, x, [rule] * 3)[1:])


def test_a_rule_is_differentiated_too():
    rule = RULES["arrays"]
    _, ours, x = layer_twins("2d", input_rule=rule, weight_rule=rule, bias_rule=rule)
    output = ours(x)
    dy = torch.randn_like(output, requires_grad=True)
    inputs = (x, *ours.parameters())
    assert torch.autograd.gradcheck(
        lambda dy: torch.autograd.grad(output, inputs, dy, create_graph=True), dy, fast_mode=True
    )


@pytest.mark.parametrize("rule", [lambda dy: dy.float() * 2, lambda dy: cg.lazy(dy.float(), scale=2)])
def test_a_rule_may_return_another_type(rule):
    theirs, ours, x = layer_twins("2d", weight_rule=rule)
    assert_close(step(ours, x)[2], 2 * step(theirs, x)[2], atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(
    ("rule", "error", "message"),
    [
        (lambda dy: None, TypeError, "weight_rule returned a NoneType"),
        (lambda dy: dy[:1], ValueError, r"weight_rule returned shape \(1, 4, 4, 8\)"),
    ],
)
def test_wrong_rules(rule, error, message):
    _, ours, x = layer_twins("2d", weight_rule=rule)
    with pytest.raises(error, match=message):
        step(ours, x)


def network():
    torch.manual_seed(0)
    first = parametrizations.weight_norm(nn.Conv2d(2, 3, 3, bias=False))
    return nn.Sequential(first, nn.ReLU(inplace=True), nn.ConvTranspose2d(3, 2, 2, 2)).double()


def gradients_of(model):
    return [each.grad for each in model.parameters()]


@pytest.mark.parametrize("shape", [(2, 2, 5, 5), (2, 5, 5)], ids=["batch", "no-batch"])
def test_the_queue_runs_each_microbatch_when_asked(shape):
    queue = WeightGradientQueue()
    theirs, ours = twins(network(), queue=queue)
    hooked = []
    ours[2].weight.register_post_accumulate_grad_hook(hooked.append)
    batches, waiting = torch.randn(2, *shape, dtype=torch.float64), []
    for x in batches:
        loss_of(ours(x)).backward()
        assert len(queue) == 2
        waiting.append(queue.take())
    assert [each is None for each in gradients_of(ours)] == [True, True, True, False]  # all but the bias
    assert not hooked
    for x, each in zip(batches, waiting, strict=True):
        loss_of(theirs(x)).backward()
        each.run()
        assert len(each) == 0
        assert_close(gradients_of(ours)[:3], gradients_of(theirs)[:3])
    assert len(hooked) == 2
    assert_close(gradients_of(ours), gradients_of(theirs))


def test_the_queue_with_a_rule_autocast_and_a_compiler():
    queue, x = WeightGradientQueue(), torch.randn(2, 3, 7, 6)
    _, at_once = twins(nn.Conv2d(3, 4, 3), weight_rule=RULES["indices"])
    _, later = twins(at_once, weight_rule=RULES["indices"], queue=queue)
    torch.compiler.reset()
    for model in (at_once, torch.compile(later, backend="aot_eager")):
        with torch.autocast("cpu", torch.bfloat16):
            output = model(x)
        loss_of(output).backward()
    assert len(pickle.loads(pickle.dumps(queue))) == 0
    assert later.weight.grad is None
    queue.run()
    assert_close(gradients_of(later), gradients_of(at_once))


def test_the_queue_notices_a_changed_input():
    queue = WeightGradientQueue()
    _, ours, x = layer_twins("2d", queue=queue)
    loss_of(ours(x)).backward()
    x.detach().zero_()
    with pytest.raises(RuntimeError, match="modified in place"):
        queue.run()
    with pytest.raises(ValueError, match="queue is given"):
        torch.vmap(ours)(x)


def test_an_adversarial_example_adds_no_weight_gradient():
    queue = WeightGradientQueue()
    theirs, ours = twins(network(), queue=queue)
    x = torch.randn(2, 2, 5, 5, dtype=torch.float64, requires_grad=True)
    for model in (theirs, ours):
        (dx,) = torch.autograd.grad(loss_of(model(x)), x)
        loss_of(model(x.detach() + dx.sign())).backward()
        loss_of(model(x)).backward(inputs=[x])
    assert len(queue) == 2
    queue.run()
    assert_close(gradients_of(ours), gradients_of(theirs))


def test_a_pipeline_stage_may_ask_for_its_input_alone():
    queue = WeightGradientQueue()
    theirs, ours = twins(network(), queue=queue)
    x = torch.randn(2, 2, 5, 5, dtype=torch.float64)
    loss_of(theirs(x)).backward()
    sent = ours[:2](x)
    received = sent.detach().requires_grad_()
    sent.backward(torch.autograd.grad(loss_of(ours[2](received)), received))
    queue.run()
    assert_close(gradients_of(ours)[:3], gradients_of(theirs)[:3])


@pytest.mark.parametrize("loss", [loss_of, torch.sum])
def test_a_gradient_penalty_with_a_queue(loss):
    queue = WeightGradientQueue()
    layers = nn.Conv2d(2, 3, 3), nn.Tanh(), nn.ConvTranspose2d(3, 2, 2, 2)
    theirs, ours = twins(nn.Sequential(*layers).double(), queue=queue)
    x = torch.randn(2, 2, 5, 5, dtype=torch.float64, requires_grad=True)
    for model in (theirs, ours):
        (dx,) = torch.autograd.grad(loss(model(x)), x, create_graph=True)
        dx.square().sum().backward()
    queue.run()
    assert_close(gradients_of(ours)[:3], gradients_of(theirs)[:3])
