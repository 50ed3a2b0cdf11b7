"""The memory limit, and the slicing that meets it."""

import os
from pathlib import Path

import pytest
import torch

import convgrad as cg
from support.edits import built, random_edits
from support.layers import Layer, random_layer
from support.problems import OPERANDS, PASSES, Problem
from support.targets import CPU_PLANNER, GPU_PLANNER, every_device, every_engine, on
from support.tensors import DTYPES

MIB = 2**20


def random_call(rng, target, name):
    """A problem, keywords for running it, and the expected result."""
    p = Problem(rng, target, name, random_layer(rng, max_products=300_000), rng.choice(DTYPES))
    options = {"per_sample": rng.random() < 0.3} if name in ("conv_weight", "conv_bias") else {}
    operand = rng.choice(OPERANDS[name])
    tensor = getattr(p, operand)
    edits = random_edits(rng, tensor, p.layer.batched) if rng.random() < 0.5 else {}
    p.details = [operand, edits, options]
    expected = p.expected(**{operand: built(tensor, p.layer.batched, edits)}, **options)
    return p, {operand: cg.lazy(tensor, **edits), **options}, expected


@every_device
@pytest.mark.parametrize("name", PASSES)
def test_every_limit_is_met(target, examples, allocator, name):
    @examples(cpu=30, gpu=1)
    def check(rng):
        problem, options, expected = random_call(rng, target, name)
        unlimited = problem.explain(**options).workspace
        for limit in (0, rng.randint(1, 20_000), max(unlimited - 1, 0)):
            problem.details.append(limit)
            allocator.workspaces.clear()
            problem.check(problem.run(**options, workspace_limit=limit), expected)
            assert (
                sum(allocator.workspaces)
                == problem.explain(**options, workspace_limit=limit).workspace
                <= limit
            )


@every_engine
@pytest.mark.parametrize("name", PASSES)
def test_slices_of_huge_tensors_on_small_ones(target, examples, override, name):
    @examples(cpu=25, gpu=1)
    def check(rng):
        problem, options, expected = random_call(rng, target, name)
        slice_bytes = max(
            max(problem.x.nbytes, problem.dy.nbytes) // rng.randint(2, 6), 2 * problem.w.nbytes, 4096
        )
        slice_bytes *= 2 if target.engine == "cudnn" else 1  # its slices carry their padding
        problem.details.append(slice_bytes)
        override("slice_bytes", slice_bytes)
        problem.check(problem.run(**options), expected)


@every_engine
def test_16_bit_slices_are_summed_in_float32(target, override):
    """Each sample adds 1, which a bfloat16 sum would stop doing at 256."""
    x = torch.full((384, 2, 1024), 2**-5, dtype=torch.bfloat16, device=target.device)
    whole = cg.explain(cg.conv_weight, x, (2, 2, 1), x, engine=target.engine)
    override("slice_bytes", x[0].nbytes)
    assert (cg.conv_weight(x, (2, 2, 1), x, engine=target.engine) == 384).all()
    if target.engine != "reference":
        assert cg.explain(cg.conv_weight, x, (2, 2, 1), x, engine=target.engine).kernel != whole.kernel


@every_device
def test_norms_never_hold_all_samples_gradients(target):
    x = torch.empty(4096, 256, 4, 4, device=target.device)
    all_gradients = 4096 * 256 * 256 * 9 * 4
    plan = cg.explain(cg.conv_weight_norms, x, (256, 256, 3, 3), x, padding=1, workspace_limit=2**40)
    assert plan.workspace < all_gradients / 16


@every_device
@pytest.mark.parametrize(("groups", "limit"), [(1, 50_000), (2, 12_000), (5, 9_000)])
def test_norms_of_gradients_above_the_limit_go_by_bands_of_channels(target, groups, limit):
    generator = torch.Generator().manual_seed(groups)
    x, dy = (torch.randn(3, channels, 6, 7, generator=generator) for channels in (40, 70))
    shape, kept = (70, 40 // groups, 3, 3), torch.arange(70) % 3 > 0
    each = cg.conv_weight(
        x.double(), shape, (dy * kept.view(-1, 1, 1)).double(), padding=1, groups=groups, per_sample=True
    )
    arguments = x.to(target.device), shape, cg.lazy(dy.to(target.device), channels=kept.to(target.device))
    options = {"padding": 1, "groups": groups, "workspace_limit": limit}
    plan = cg.explain(cg.conv_weight_norms, *arguments, **options)
    assert plan.workspace <= limit < each[0].numel() * 4
    assert plan.kernel.startswith("cpu_") or target.device != "cpu"
    norms = cg.conv_weight_norms(*arguments, **options)
    torch.testing.assert_close(norms.cpu().double(), each.flatten(1).norm(dim=1), rtol=2e-3, atol=0)


# Without PyTorch, and with no temporaries, so that the process's peak is the call's.
CPU_PEAK = """
import sys, numpy as np, convgrad as cg

def kilobytes(field):
    return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith(field))

depth, height, limit = map(int, sys.argv[1:])
x, dy = (np.ones((1, 64, depth, height, 128), np.float32) for _ in range(2))
scale, out = np.full((64, 1, 1, 1), 2, np.float32), np.ones((64, 64, 3, 3, 3), np.float32)

def run(x, dy):
    edited = cg.lazy(dy, scale=scale, shift=scale)
    cg.conv_weight(x, out.shape, edited, padding=1, out=out, workspace_limit=limit)

run(x[:, :, :1, :2, :8], dy[:, :, :1, :2, :8])  # starts the threads and loads the code
before = kilobytes("VmRSS")
run(x, dy)
assert (out[:, :, 1, 1, 1] == 4 * x[0, 0].size).all()
print((kilobytes("VmHWM") - before) * 1024)
"""


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="needs Linux's account of memory")
@pytest.mark.parametrize(
    ("depth", "height", "limit", "most"),
    [(64, 128, 256 * MIB, 32 * MIB), (2, 128, MIB, 3 * MIB // 2), (1, 16, 0, MIB // 4)],
)
def test_peak_memory_of_an_edited_3d_layer_on_the_cpu(python, depth, height, limit, most):
    stacks = (len(os.sched_getaffinity(0)) - 2) * 48 * 1024  # each further thread may keep a tile on its own
    assert int(python(CPU_PEAK, str(depth), str(height), str(limit))) <= most + max(stacks, 0)


@on(GPU_PLANNER)
@pytest.mark.parametrize(("depth", "limit", "most"), [(64, None, 32 * MIB), (8, MIB, MIB), (2, 0, 0)])
def test_peak_memory_of_an_edited_3d_layer_on_a_gpu(target, depth, limit, most):
    x = torch.ones(1, 64, depth, 128, 128, device=target.device)
    scale = torch.full((64, 1, 1, 1), 2.0, device=target.device)
    out = torch.ones(64, 64, 3, 3, 3, device=target.device)
    torch.cuda.reset_peak_memory_stats()
    counter = "requested_bytes.all"  # not rounded up to the allocator's blocks
    before = torch.cuda.memory_stats()[f"{counter}.current"]
    cg.conv_weight(
        x, out.shape, cg.lazy(x, scale=scale, shift=scale), padding=1, out=out, workspace_limit=limit
    )
    assert torch.cuda.memory_stats()[f"{counter}.peak"] - before <= most
    assert (out[:, :, 1, 1, 1] == 4 * x[0, 0].numel()).all()


@on(CPU_PLANNER)
def test_explain_runs_nothing(target, rng, allocator):
    p = Problem(rng, target, "conv_weight", Layer((2, 16, 9, 9), (16, 16, 3, 3)), torch.float32)
    out = torch.full(p.w.shape, 7.0)
    plan = p.explain(out=out, engine="reference", benchmark=True)
    assert (plan.engine, plan.kernel.split()[0]) == ("reference", "reference")
    assert (out == 7).all()
    assert out._version == 0
    assert not allocator.buffers


def test_explain_of_conv_backward_joins_its_passes():
    x, w = torch.ones(2, 16, 9, 9), torch.ones(16, 16, 1, 1)
    passes = [cg.explain(cg.conv_input, x.shape, w, x), cg.explain(cg.conv_weight, x, w.shape, x)]
    joined = cg.explain(cg.conv_backward, x, w, x, mask=(True, True, False))
    assert joined.kernel == f"{passes[0].kernel} + {passes[1].kernel}"
    assert joined.workspace == max(each.workspace for each in passes)
