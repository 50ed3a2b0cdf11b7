"""Small calls that broke other libraries. Those that need large tensors are in test_sizes.py."""

import pytest
import torch

import convgrad as cg
from support.layers import Layer
from support.problems import CONVOLUTIONS, PASSES, Problem
from support.targets import CPU, CPU_PLANNER, CUDA, CUDNN, GPU_PLANNER, REFERENCE, every_engine, on
from support.tensors import DTYPES, short_name

FIRST, LAST = ["first"] * 3, ["last"] * 3
STRIDED_1X1 = Layer((32, 4, 32, 32), (8, 4, 1, 1), stride=2)
LAYERS = {
    "strided-1x1": (STRIDED_1X1, LAST),
    "output-padding-below-dilation": (
        Layer((2, 2, 4, 4), (2, 2, 4, 5), (3, 2), (1, 2), 4, 2, True, (2, 3)),
        FIRST,
    ),
    "padding-above-kernel": (Layer((5, 2, 11, 14), (3, 2, 3, 3), padding=4), FIRST),
    "uneven-same": (Layer((4, 3, 11, 10), (8, 3, 4, 2), padding="same", dilation=(1, 3)), FIRST),
    "one-channel-mixed-layouts": (Layer((1, 1, 100, 100), (64, 1, 3, 3)), ["first", "last", "first"]),
}


@every_engine
@pytest.mark.parametrize("case", LAYERS)
def test_layer(target, rng, allocator, case):
    layer, layouts = LAYERS[case]
    for name in CONVOLUTIONS:
        problem = Problem(rng, target, name, layer, torch.float32, layouts=layouts)
        problem.check(problem.run())


@on(CPU)
@pytest.mark.parametrize("threads", [1, 2, 4])
def test_strided_1x1_stays_in_its_workspace(target, rng, allocator, request, threads):
    before = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(before))
    torch.set_num_threads(threads)
    for name in CONVOLUTIONS:
        problem = Problem(rng, target, name, STRIDED_1X1, torch.float32, layouts=LAST)
        problem.check(problem.run())


@every_engine
def test_strided_depthwise_of_ones(target):
    for channels in (23, 24, 25):
        x, dy = (torch.ones(1, channels, size, size, device=target.device) for size in (6, 3))
        dw = cg.conv_weight(x, (channels, 1, 3, 3), dy, 2, 1, groups=channels, engine=target.engine)
        assert dw.tolist() == [[[[4, 6, 6], [6, 9, 9], [6, 9, 9]]]] * channels


@every_engine
@pytest.mark.parametrize("name", [name for name in PASSES if name != "conv"])
def test_grad_output_is_one_expanded_scalar(target, rng, allocator, name):
    problem = Problem(rng, target, name, Layer((3, 8, 9, 10), (16, 8, 3, 3), padding=1), torch.float32)
    problem.dy = torch.tensor(3.0, device=target.device).expand(problem.dy.shape)
    problem.check(problem.run())


@on(REFERENCE, CPU, CUDA)
def test_bfloat16_bias_gradient_of_ones(target):
    dy = torch.ones(1, 2, 40, 40, dtype=torch.bfloat16, device=target.device)
    assert cg.conv_bias(dy, engine=target.engine).tolist() == [1600, 1600]


def test_grad_output_that_fits_another_input():
    with pytest.raises(ValueError, match="grad_output") as error:
        cg.conv_weight(torch.ones(1, 128, 49, 49), (32, 128, 3, 3), torch.ones(1, 32, 46, 46))
    assert str(error.value) == (
        "grad_output has height 46, but input height 49 with kernel 3, stride 1, padding 0 gives 47; "
        "46 fits an input height of 48"
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=short_name)
def test_cropped_grad_output_of_a_causal_layer(dtype):
    x, w = torch.ones(2, 64, 32, dtype=dtype), torch.ones(64, 1, 4, dtype=dtype)
    for function, args in [
        (cg.conv_weight, (x, w.shape)),
        (cg.conv_input, (x.shape, w)),
        (cg.conv_backward, (x, w)),
    ]:
        with pytest.raises(ValueError, match=r"grad_output has length 32.* gives 35"):
            function(*args, x, padding=3, groups=64)


@every_engine
@pytest.mark.parametrize("name", PASSES)
def test_batch_of_zero(target, rng, allocator, name):
    problem = Problem(rng, target, name, Layer((0, 3, 5, 5), (4, 3, 3, 3)), torch.float32, layouts=FIRST)
    shapes = {
        "conv": (0, 4, 3, 3),
        "conv_input": (0, 3, 5, 5),
        "conv_weight": (4, 3, 3, 3),
        "conv_bias": (4,),
    }
    assert torch.equal(problem.run().cpu(), torch.zeros(shapes.get(name, (0,))))


@on(CPU_PLANNER, GPU_PLANNER, CUDNN)
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_same_bits_twenty_times(target, rng, name):
    layer = Layer((8, 16, 28, 28), (32, 16, 3, 3), padding=1)
    problem = Problem(rng, target, name, layer, torch.float32, exact=False, layouts=FIRST)
    first = problem.run(deterministic=True)
    problem.check(first)
    assert all(torch.equal(problem.run(deterministic=True), first) for _ in range(20))


@on(CPU_PLANNER, GPU_PLANNER, CUDA)
@pytest.mark.parametrize(("allow_tf32", "most"), [(False, 1e-5), (True, 1e-3)])
def test_million_term_sums_stay_accurate(target, allow_tf32, most):
    """With a grad_output of ones, each tap's gradient is the sum of the input that it meets."""
    depth = 64 if target.on_gpu else 8
    generator = torch.Generator(target.device).manual_seed(0)
    x = torch.rand(1, 64, depth, 128, 128, device=target.device, generator=generator)
    dw = cg.conv_weight(
        x, (64, 64, 3, 3, 3), torch.ones_like(x), padding=1, allow_tf32=allow_tf32, engine=target.engine
    )
    sums = x[0].double()
    for _ in range(3):
        total = sums.sum(1)
        sums = torch.stack([total - sums[:, -1], total, total - sums[:, 0]], dim=-1)
    assert (dw / sums - 1).abs().max() <= most


def test_long_depthwise_sums_of_equal_terms_stay_accurate():
    """Equal terms round the same way each time, which is the worst case."""
    values = torch.linspace(0.5, 1.5, 64)
    x = values.expand(1, 2**16, 64).contiguous().movedim(-1, 1)
    dw = cg.conv_weight(x, (64, 1, 7), torch.ones_like(x), padding=3, groups=64)
    assert (dw[:, 0, 3].double() / (values.double() * 2**16) - 1).abs().max() <= 1e-5
