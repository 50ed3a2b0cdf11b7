"""Every pass against PyTorch in float64."""

import pytest
import torch

import convgrad as cg
from support.layers import Layer, random_layer
from support.problems import CONVOLUTIONS, PASSES, Problem, wide
from support.targets import (
    CPU,
    CPU_PLANNER,
    CUDA,
    CUDNN,
    GPU_PLANNER,
    PORTABLE,
    REFERENCE,
    every_device,
    every_engine,
    on,
)
from support.tensors import DTYPES, short_name


@on(REFERENCE, CPU, PORTABLE, CPU_PLANNER, CUDA, CUDNN)
@pytest.mark.parametrize("dtype", DTYPES, ids=short_name)
@pytest.mark.parametrize("name", PASSES)
def test_pass_equals_pytorch(target, examples, name, dtype):
    @examples(cpu=25, gpu=2 if name in CONVOLUTIONS else 1)
    def check(rng):
        exact = Problem(rng, target, name, random_layer(rng), dtype)
        real = Problem(rng, target, name, exact.layer, dtype, exact=False, layouts=exact.layouts)
        for problem in (exact, real):
            problem.check(problem.run())


@on(CUDA, GPU_PLANNER)
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_pass_under_tf32(target, examples, name):
    @examples(cpu=0, gpu=2)
    def check(rng):
        problem = Problem(rng, target, name, random_layer(rng), torch.float32, exact=rng.random() < 0.5)
        problem.check(problem.run(allow_tf32=True), tf32=True)


@on(REFERENCE)
@pytest.mark.parametrize("name", PASSES)
def test_exact_examples_can_tell_right_from_wrong(target, rng, name):
    """Most results must be neither zero nor let off with a tolerance."""
    shares = []
    for _ in range(20):
        problem = Problem(rng, target, name, random_layer(rng), torch.bfloat16)
        expected = problem.expected()
        strict = problem.tolerance(expected, torch.bfloat16) == 0
        shares.append(((expected.value != 0) & (strict | (name == "conv_weight_norms"))).double().mean())
    assert torch.stack(shares).mean() > 0.6


@every_engine
def test_adjoint_identity(target, examples):
    @examples(cpu=40, gpu=1)
    def check(rng):
        p = Problem(rng, target, "conv", random_layer(rng), torch.float64, exact=False)
        options = {**p.layer.geometry, "engine": target.engine}
        forward = wide(cg.conv(p.x, p.w, **options) * p.dy).sum().item()
        backward = wide(cg.conv_input(p.x.shape, p.w, p.dy, **options) * p.x).sum().item()
        weight = wide(cg.conv_weight(p.x, p.w.shape, p.dy, **options) * p.w).sum().item()
        assert backward == pytest.approx(forward, abs=1e-8), p
        assert weight == pytest.approx(forward, abs=1e-8), p


@every_engine
@pytest.mark.parametrize("name", ["conv_weight", "conv_bias"])
def test_per_sample_equals_a_loop(target, examples, name):
    @examples(cpu=40, gpu=2)
    def check(rng):
        p = Problem(rng, target, name, random_layer(rng, batched=True), rng.choice(DTYPES))
        expected = p.expected(per_sample=True)
        p.check(p.run(per_sample=True), expected)
        p.check(
            torch.stack([p.run(x=x[None], dy=dy[None]) for x, dy in zip(p.x, p.dy, strict=True)]), expected
        )


@every_device
def test_conv_backward_equals_its_three_passes(target, examples):
    @examples(cpu=30, gpu=1)
    def check(rng):
        p = Problem(rng, target, "conv_weight", random_layer(rng), rng.choice(DTYPES))
        mask = [rng.random() < 0.8 for _ in range(3)]
        gradients = cg.conv_backward(p.x, p.w, cg.lazy(p.dy, scale=2), **p.layer.geometry, mask=mask)
        for p.name, wanted, gradient in zip(
            ["conv_input", "conv_weight", "conv_bias"], mask, gradients, strict=True
        ):
            if wanted:
                p.check(gradient, p.expected(dy=2 * p.dy))
            else:
                assert gradient is None


@on(CPU)
@pytest.mark.parametrize("threads", [1, 3, 7])
def test_any_number_of_threads(target, examples, threads, request):
    before = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(before))

    @examples(cpu=25, gpu=0)
    def check(rng):
        torch.set_num_threads(1)
        problem = Problem(rng, target, rng.choice(PASSES), random_layer(rng), torch.float32)
        expected = problem.expected()
        torch.set_num_threads(threads)
        problem.check(problem.run(), expected)


@on(CPU_PLANNER)
@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_result_has_the_operands_layout(target, rng, name, layout):
    layer = Layer((2, 4, 5, 6, 7), (3, 4, 2, 3, 2))
    result = Problem(rng, target, name, layer, torch.float32, layouts=[layout] * 3).run()
    memory_format = torch.contiguous_format if layout == "first" else torch.channels_last_3d
    assert result.is_contiguous(memory_format=memory_format)


@on(CPU_PLANNER)
@pytest.mark.parametrize(
    ("padding", "pairs"),
    [
        (1, [(1, 1), (1, 1)]),
        ([2], [(2, 2), (2, 2)]),
        ((1, 2), [(1, 1), (2, 2)]),
        ((1, [0, 3]), [(1, 1), (0, 3)]),
        ([(2, 0)], [(2, 0), (2, 0)]),
        ("valid", [(0, 0), (0, 0)]),
        ("same", [(1, 2), (1, 1)]),
    ],
)
def test_padding_spellings(target, rng, padding, pairs):
    problem = Problem(rng, target, "conv", Layer((2, 3, 7, 8), (4, 3, 4, 3), padding=pairs), torch.float32)
    problem.check(problem.run(padding=padding))


@on(CPU_PLANNER)
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_same_padding_of_a_transposed_convolution_multiplies_the_size(target, rng, name):
    layer = Layer((2, 3, 5, 6), (3, 4, 4, 5), stride=(2, 3), padding="same", transposed=True)
    assert layer.output_size == (2, 4, 10, 18)
    problem = Problem(rng, target, name, layer, torch.float32)
    problem.check(problem.run())
