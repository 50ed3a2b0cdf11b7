"""The queue that puts weight gradients off."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import convgrad as cg
from convgrad.nn import WeightGradientQueue, convert
from support.modules import layer_twins, loss_of, twins, unit_layer


def two_channels(dy):
    return cg.lazy(dy, channels=[0, 2])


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
    _, at_once = twins(nn.Conv2d(3, 4, 3), weight_rule=two_channels)
    _, later = twins(at_once, weight_rule=two_channels, queue=queue)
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
    with queue.including_weights():
        gradient = torch.autograd.grad(loss_of(ours[2](received)), received)
    sent.backward(gradient)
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


def at(value):
    return torch.full((1, 1, 1), float(value), requires_grad=True)


def plain_then_named(layer):
    layer(at(1)).backward()
    x = at(10)
    layer(x).backward(inputs=[x, layer.weight])


def input_alone(layer):
    x = at(10)
    torch.autograd.grad(layer(x), x)


@pytest.mark.parametrize(
    ("backward", "shares", "gradient"),
    [
        (lambda layer: layer(torch.ones(1, 1, 1)).backward(inputs=[layer.weight]), 1, 1),
        (plain_then_named, 2, 11),
        (input_alone, 0, None),
    ],
)
def test_the_queue_gets_just_the_shares_that_autograd_wants(backward, shares, gradient):
    queue = WeightGradientQueue()
    layer = convert(unit_layer(), queue=queue)
    backward(layer)
    assert (len(queue), layer.weight.grad) == (shares, None)
    queue.run()
    assert layer.weight.grad == gradient


def twice_over(model, x):
    loss = loss_of(model(x))
    loss.backward(retain_graph=True)
    loss.backward()


def penalty(model, x):
    loss = loss_of(model(x))
    (dx,) = torch.autograd.grad(loss, x, create_graph=True)
    (loss + dx.square().sum()).backward()


BACKWARD_PASSES = {
    "returned": lambda model, x: torch.autograd.grad(loss_of(model(x)), list(model.parameters())),
    "first-alone": lambda model, x: loss_of(model(x)).backward(inputs=[next(model.parameters())]),
    "last-alone": lambda model, x: loss_of(model(x)).backward(inputs=[model[2].weight]),
    "bias-alone": lambda model, x: loss_of(model(x)).backward(inputs=[model[2].bias]),
    "weight-decay": lambda model, x: (loss_of(model(x)) + model[2].weight.square().sum()).backward(),
    "shared": lambda model, x: (loss_of(model(x)) + loss_of(model(x.flip(0) * 2))).backward(),
    "twice": twice_over,
    "penalty": penalty,
    "checkpoint": lambda model, x: loss_of(checkpoint(model, x, use_reentrant=False)).backward(),
    "reentrant": lambda model, x: loss_of(checkpoint(model, x, use_reentrant=True)).backward(),
}


@pytest.mark.parametrize("name", BACKWARD_PASSES)
def test_any_backward_pass_ends_as_without_a_queue(name):
    queue = WeightGradientQueue()
    theirs, ours = twins(network(), queue=queue)
    x = torch.randn(2, 2, 5, 5, dtype=torch.float64, requires_grad=True)
    assert_close(BACKWARD_PASSES[name](ours, x), BACKWARD_PASSES[name](theirs, x))
    queue.run()
    assert_close(gradients_of(ours), gradients_of(theirs))


def test_a_weights_hook_sees_the_real_gradient_once():
    queue, seen = WeightGradientQueue(), []
    layer = convert(unit_layer(), queue=queue)
    layer.weight.register_hook(lambda gradient: seen.append(gradient.item()))
    layer(at(3)).backward()
    queue.run()
    assert seen == [3]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_a_model_gets_its_gradients(clone):
    queue = WeightGradientQueue()
    layer = clone(convert(unit_layer(), queue=queue))
    layer(at(1)).backward()
    assert (len(queue), layer.weight.grad) == (0, 1)
    layer.queue.run()  # so its owner knows of the copy's queue
    layer(at(2)).backward()
    assert layer.weight.grad == 1
    layer.queue.run()
    assert layer.weight.grad == 3


@pytest.mark.gpu
def test_the_queue_may_run_on_another_stream():
    queue, side = WeightGradientQueue(), torch.cuda.Stream()
    layer = convert(nn.Conv1d(8, 8, 1, bias=False, device="cuda"), queue=queue)
    for slow in (None, torch.cuda.current_stream(), side):  # the first round compiles
        layer.zero_grad()
        if slow:
            with torch.cuda.stream(slow):
                torch.cuda._sleep(10**8)
        layer(torch.ones(4, 8, 2**16, device="cuda")).sum().backward()
        with torch.cuda.stream(side):
            queue.run()
        reused = [torch.zeros(4, 8, 2**16, device="cuda") for _ in range(4)]
        torch.cuda.synchronize()
        assert (layer.weight.grad == 2**18).all()
        del reused


def test_hooks_see_the_whole_gradient_of_a_weight_that_the_loss_also_uses():
    queue, seen = WeightGradientQueue(), []
    layer = convert(nn.Conv1d(1, 1, 1, bias=False), queue=queue)
    layer.weight.register_hook(lambda grad: grad.clamp(max=1.5))
    layer.weight.register_post_accumulate_grad_hook(lambda weight: seen.append(weight.grad.item()))
    for penalty in (1, 0, 1):
        layer.zero_grad()
        loss = layer(torch.ones(1, 1, 1)).sum()
        (loss + layer.weight.sum() if penalty else loss).backward()
        assert len(queue) == 1 - penalty
        queue.run()
    assert seen == [1.5, 1, 1.5]


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
def test_an_old_backward_hook_still_edits_the_weights_gradient():
    queue = WeightGradientQueue()
    layers, x = twins(nn.Conv1d(2, 3, 2), queue=queue), torch.randn(2, 2, 5)
    for layer in layers:
        layer.register_backward_hook(
            lambda _, grads, __: tuple(each if each is None else 2 * each for each in grads)
        )
        loss_of(layer(x)).backward()
    queue.run()
    assert_close(*map(gradients_of, layers))


@pytest.mark.parametrize("keywords", [{}, {"rule": lambda dy, _: cg.lazy(dy, scale=1.0)}])
def test_a_pipeline_may_receive_into_its_buffers_again(keywords):
    queue = WeightGradientQueue()
    stages = twins(
        nn.Sequential(nn.Conv1d(2, 3, 2), nn.Conv1d(3, 2, 1), nn.Flatten()), queue=queue, **keywords
    )
    x, dy = torch.zeros(2, 10, requires_grad=True), torch.zeros(2, 8)
    for _ in range(3):
        for buffer in (x, dy):
            buffer.data.normal_()  # which leaves its version, as torch.distributed.recv does
        for stage in stages:
            stage(x.view(2, 2, 5)).backward(dy)
    assert len(queue) == 6
    queue.run()
    assert_close(*map(gradients_of, stages))
