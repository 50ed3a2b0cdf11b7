"""Lazy operands: equal to what they stand for, in every pass and on every engine."""

import numpy as np
import pytest
import torch

import convgrad as cg
from support.edits import COMBINATIONS, built, positions, random_choice, random_edits, spoil_unchosen
from support.layers import Layer, random_layer
from support.problems import OPERANDS, PASSES, Problem, wide
from support.targets import CPU, CPU_PLANNER, CUDA, PORTABLE, REFERENCE, every_device, every_engine, on
from support.tensors import DTYPES, short_name


def check_edits(problem, edits, **options):
    """`edits` holds those of "x", "dy" or both."""
    batched = problem.layer.batched
    problem.details = edits, options
    lazies, plain = {}, {}
    for operand, own in edits.items():
        tensor = getattr(problem, operand)
        spoil_unchosen(tensor, batched, own)
        lazies[operand] = cg.lazy(tensor, **own)
        plain[operand] = lazies[operand].materialize(batched=batched)
        assert torch.equal(plain[operand], built(tensor, batched, own)), problem
    expected = problem.expected(**plain, per_sample=options.get("per_sample", False))
    problem.check(problem.run(**lazies, **options), expected)
    problem.check(problem.run(**plain, **options), expected)


@every_engine
@pytest.mark.parametrize("names", COMBINATIONS, ids="+".join)
def test_edits_equal_the_call_on_materialize(target, examples, names):
    @examples(cpu=25, gpu=1)
    def check(rng):
        name = rng.choice([*PASSES, "conv", "conv_input", "conv_weight", "conv_weight"])
        layer = random_layer(rng, batched=True if "samples" in names else None)
        problem = Problem(rng, target, name, layer, rng.choice(DTYPES))
        operand = rng.choice(OPERANDS[name])
        check_edits(problem, {operand: random_edits(rng, getattr(problem, operand), layer.batched, names)})


@on(REFERENCE, CPU, PORTABLE, CPU_PLANNER, CUDA)
@pytest.mark.parametrize("name", ["conv_weight", "conv_weight_norms"])
def test_both_operands_lazy(target, examples, name):
    @examples(cpu=40, gpu=2)
    def check(rng):
        p = Problem(rng, target, name, random_layer(rng), rng.choice(DTYPES))
        edits = {"x": random_edits(rng, p.x, p.layer.batched), "dy": random_edits(rng, p.dy, p.layer.batched)}
        check_edits(p, edits, **({"per_sample": rng.random() < 0.5} if name == "conv_weight" else {}))


@on(REFERENCE, CPU, CUDA)
@pytest.mark.parametrize("dtype", DTYPES, ids=short_name)
def test_edited_values_are_rounded_to_the_operands_type(target, rng, dtype):
    """A convolution that copies its input shows each edited value."""
    x = Problem(rng, target, "conv", Layer((2, 5, 9), (5, 5, 1)), dtype, exact=False).x
    edits = {"scale": torch.linspace(0.1, 2.3, 5, device=x.device).view(5, 1), "shift": 0.375}
    lazy = cg.lazy(x, **edits)
    eps = torch.finfo(dtype).eps
    torch.testing.assert_close(lazy.materialize(), built(x, True, edits), rtol=eps, atol=eps)
    identity = torch.eye(5, dtype=dtype, device=x.device).unsqueeze(-1)
    copied = cg.conv(lazy, identity, dtype=torch.float64, allow_tf32=False, engine=target.engine)
    assert torch.equal(copied, lazy.materialize().double())


@every_engine
@pytest.mark.parametrize("name", ["conv_weight", "conv_bias"])
def test_compact_is_the_full_result_at_the_chosen_channels(target, examples, name):
    @examples(cpu=60, gpu=2)
    def check(rng):
        operand = rng.choice(OPERANDS[name])
        layer = random_layer(rng)
        axis = int(name == "conv_weight" and (operand == "x") != layer.transposed)
        while axis == 1 and layer.groups > 1:
            layer = random_layer(rng, grouped=False)
            axis = int((operand == "x") != layer.transposed)
        p = Problem(rng, target, name, layer, rng.choice(DTYPES))
        tensor, per_sample = getattr(p, operand), rng.random() < 0.3
        extent = tensor.shape[layer.batched]
        p.details = edits = {"channels": random_choice(rng, extent, tensor.device), "scale": 2}
        full = p.expected(**{operand: built(tensor, layer.batched, edits)}, per_sample=per_sample)
        index = (*[slice(None)] * (per_sample + axis), positions(edits["channels"], extent))
        p.check(
            p.run(**{operand: cg.lazy(tensor, **edits)}, compact=True, per_sample=per_sample), full[index]
        )


@on(REFERENCE, CPU, CUDA)
@pytest.mark.parametrize(
    "edits", [{"channels": []}, {"samples": slice(0)}, {"window": [slice(3, 3)]}], ids=str
)
def test_choosing_nothing(target, rng, edits):
    for name in PASSES:
        problem = Problem(rng, target, name, Layer((2, 3, 9), (4, 3, 3)), torch.float32)
        check_edits(problem, {OPERANDS[name][-1]: {**edits, "shift": 1}})


@every_device
def test_clipping_each_samples_gradient(target, rng):
    p = Problem(
        rng, target, "conv_weight", Layer((5, 4, 8, 8), (6, 4, 3, 3), padding=1), torch.float64, exact=False
    )
    norms = cg.conv_weight_norms(p.x, p.w.shape, p.dy, padding=1)
    scale = (norms.median() / norms).clamp(max=1)
    each = p.expected(per_sample=True).value
    lengths = each.flatten(1).norm(dim=1).view(-1, 1, 1, 1, 1)
    clipped = p.run(dy=cg.lazy(p.dy, scale=scale.view(-1, 1, 1, 1)))
    torch.testing.assert_close(wide(clipped), (each * (lengths.median() / lengths).clamp(max=1)).sum(0))


@every_device
def test_each_call_reads_the_arrays_anew(target):
    dy = torch.ones(2, 4, 3, device=target.device)
    scale, shift = torch.ones(4, 1, device=target.device), torch.tensor(0.0)
    channels, samples = np.array([0, 1]), torch.tensor([True, True], device=target.device)
    lazy = cg.lazy(dy, scale=scale, shift=shift, channels=channels, samples=samples)
    assert cg.conv_bias(lazy).tolist() == [6, 6, 0, 0]
    dy.fill_(2), scale.fill_(3), shift.fill_(1)
    channels[0], samples[0] = 3, False
    assert cg.conv_bias(lazy).tolist() == [0, 21, 0, 21]


@pytest.mark.parametrize(
    "number", [2, 2.0, np.float32(2), np.int64(2), np.array(2.0), torch.tensor(2)], ids=repr
)
def test_numbers(number):
    assert cg.lazy(torch.ones(1, 1, 1), scale=number, shift=number).materialize().item() == 4


@pytest.mark.parametrize(
    "channels",
    [
        (3, 1),
        range(1, 4, 2),
        [np.int8(1), np.int64(3)],
        np.array([3, 1], ">u2"),
        torch.tensor([1, -1], dtype=torch.int8),
        [np.False_, True, False, True],
        slice(None, None, -2),
    ],
    ids=repr,
)
def test_host_choices(channels):
    assert cg.conv_bias(cg.lazy(torch.ones(1, 4, 1), channels=channels)).tolist() == [0, 1, 0, 1]


def test_whether_the_first_axis_is_the_batch():
    tensor = torch.ones(3, 2, 1)
    assert cg.lazy(tensor, channels=[1]).materialize().sum() == 3
    assert cg.lazy(tensor, channels=[1]).materialize(batched=False).sum() == 2
    assert cg.lazy(tensor, channels=[1], window=[slice(None)] * 2).materialize().sum() == 2
    assert cg.conv(cg.lazy(tensor, channels=[1]), torch.ones(1, 3, 1, 1)).sum() == 2


def test_shape_layout_and_repr():
    tensor = torch.ones(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    lazy = cg.lazy(tensor, scale=2, channels=[0])
    assert lazy.shape == tensor.shape
    assert lazy.materialize().stride() == tensor.stride()
    assert repr(lazy) == "<lazy PyTorch array of shape (2, 3, 4, 5), scale, channels>"
