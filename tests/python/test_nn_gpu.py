"""The PyTorch layer on a GPU. The tests share one layer, so as to share its kernels."""

import pytest
import torch
from torch import nn
from torch.backends import cudnn

import convgrad as cg
from convgrad import _core
from convgrad._torch import eager_conv
from convgrad.nn import WeightGradientQueue
from support.modules import assert_near, loss_of, step, twins

pytestmark = pytest.mark.gpu

TF32 = 3e-3


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def layer_twins(**backward):
    """PyTorch's is on the CPU, in float64."""
    torch.manual_seed(0)
    theirs, ours = twins(nn.Conv2d(32, 32, 3, padding=1), **backward)
    return theirs.double(), ours.cuda(), torch.randn(4, 32, 16, 16, device="cuda")


def expected_step(theirs, x):
    return [each.cuda() for each in step(theirs, x.double().cpu())]


def test_gradients_follow_the_tf32_and_determinism_settings():
    theirs, ours, x = layer_twins()
    assert_near(step(ours, x), expected_step(theirs, x), TF32)
    with cudnn.flags(enabled=True, allow_tf32=False, deterministic=True):
        first, second = step(ours, x), step(ours, x)
    assert_near(first, expected_step(theirs, x), 2e-5)
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
def test_autocast_of_a_weight_that_outweighs_its_input(kind):
    theirs, ours = twins(kind(128, 96, 3, padding=1))
    theirs, ours, x = theirs.double(), ours.cuda(), torch.randn(1, 128, 6, 6, device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        results = step(ours, x)
    assert_near(results, expected_step(theirs, x), 0.03)
    assert all(each.is_contiguous() for each in results)


def test_a_rule_is_shown_such_a_weight_in_its_own_layout():
    layouts = []
    ours = twins(nn.Conv2d(128, 96, 3), rule=lambda dy, layer: layouts.append(layer.weight.stride()) or dy)[1]
    with torch.autocast("cuda", torch.bfloat16):
        step(ours.cuda(), torch.randn(1, 128, 6, 6, device="cuda"))
    assert layouts == [ours.weight.stride()]


def test_autocast_in_channels_last_with_kernels_compiled_ahead():
    theirs, ours, x = layer_twins()
    ours, x = ours.to(memory_format=torch.channels_last), x.to(memory_format=torch.channels_last)
    with torch.autocast("cuda", torch.bfloat16):
        output, results = ours(x), step(ours, x)
    assert_near(results, expected_step(theirs, x), 0.03)
    assert [each.dtype for each in results] == [torch.bfloat16] + [torch.float32] * 3
    assert [each.stride() for each in results[:3]] == [x.stride(), x.stride(), ours.weight.stride()]
    (planned,) = eager_conv.plan_backward(output.grad_fn.routine, None, x.get_device())
    operands, out = (x.bfloat16(), ours.weight.bfloat16(), output), (None, *results[2:])
    assert planned.result() == _core.plan(
        cg.conv_backward, *operands, padding=1, mask=(False, True, True), out=out
    )


def test_a_whole_step_replays_in_a_cuda_graph():
    theirs, ours, x = layer_twins()
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(ours, x)
    with torch.cuda.graph(graph, stream=stream):
        results = step(ours, x)
    x.normal_()
    graph.replay()
    assert_near(results, expected_step(theirs, x), TF32)


def test_a_pruning_rule_in_eager_mode_compiled_and_queued():
    channels = torch.tensor([1, 5, 9, 30], device="cuda")
    theirs, ours, x = layer_twins(weight_rule=lambda dy: cg.lazy(dy, channels=channels))
    expected = expected_step(theirs, x)
    expected[2] = torch.zeros_like(expected[2]).index_copy(0, channels, expected[2][channels])
    assert_near(step(ours, x), expected, TF32)
    assert_near(step(torch.compile(ours, fullgraph=True, backend="aot_eager"), x), expected, TF32)
    ours.queue = WeightGradientQueue()
    loss_of(ours(x)).backward()
    ours.queue.run()
    assert_near([ours.weight.grad], expected[2:3], TF32)


def test_batch_norm_in_eager_mode_captured_and_compiled():
    theirs, ours = twins(nn.BatchNorm2d(32).cuda())
    x = torch.randn(4, 32, 16, 16, device="cuda")
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        assert_near(step(ours, x), step(theirs, x), 1e-4)
    with torch.cuda.graph(graph, stream=stream):
        results = step(ours, x)
    x.normal_()
    graph.replay()
    assert_near(results, step(theirs, x), 1e-4)
    del results, graph
    assert_near(step(torch.compile(ours, fullgraph=True, backend="aot_eager"), x), step(theirs, x), 1e-4)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
