"""The options out, accumulate and dtype."""

import pytest
import torch

import convgrad as cg
from support.edits import built, random_edits
from support.layers import Layer, random_layer
from support.problems import OPERANDS, PASSES, Problem
from support.targets import CPU_PLANNER, every_engine, on
from support.tensors import DTYPES, LAYOUTS, generator_of, nan_buffer


@every_engine
@pytest.mark.parametrize("accumulate", [False, True], ids=["overwrite", "accumulate"])
@pytest.mark.parametrize("name", PASSES)
def test_out_in_any_layout_and_type(target, examples, name, accumulate):
    @examples(cpu=25, gpu=1)
    def check(rng):
        p = Problem(rng, target, name, random_layer(rng), rng.choice(DTYPES))
        operand = rng.choice(OPERANDS[name])
        tensor = getattr(p, operand)
        edits = random_edits(rng, tensor, p.layer.batched) if rng.random() < 0.4 else {}
        options = {"per_sample": rng.random() < 0.3} if name in ("conv_weight", "conv_bias") else {}
        expected = p.expected(**{operand: built(tensor, p.layer.batched, edits)}, **options)
        dtype, layout = rng.choice([p.dtype, *DTYPES]), rng.choice(LAYOUTS)
        dtype = dtype if expected.magnitude.max() < torch.finfo(dtype).max else torch.float32
        p.details = edits, options, dtype, layout
        out, buffer = nan_buffer(rng, expected.value.shape, layout, dtype, target.device)
        if accumulate:
            expected += out.copy_(torch.randint(-9, 10, out.shape, generator=generator_of(rng)))
        assert p.run(**{operand: cg.lazy(tensor, **edits)}, out=out, accumulate=accumulate, **options) is out
        p.check(out, expected, dtype)
        assert buffer.isnan().sum() == buffer.numel() - out.numel(), f"a write beside out, for {p}"


@every_engine
@pytest.mark.parametrize("name", ["conv", "conv_input", "conv_weight"])
def test_float32_result_of_16_bit_operands_is_not_rounded_to_16_bits(target, rng, name):
    layer = Layer((2, 16, 12, 12), (24, 16, 3, 3), padding=1)
    problem = Problem(rng, target, name, layer, rng.choice([torch.bfloat16, torch.float16]), exact=False)
    problem.check(problem.run(dtype=torch.float32), dtype=torch.float32)


@on(CPU_PLANNER)
def test_conv_backward_takes_triples(target, rng):
    p = Problem(rng, target, "conv_weight", Layer((2, 3, 9), (4, 3, 3)), torch.bfloat16)
    dw = torch.ones(p.w.shape)
    dtypes = (None, None, torch.float64)
    gradients = cg.conv_backward(p.x, p.w, p.dy, out=(None, dw, None), accumulate=True, dtype=dtypes)
    assert gradients[1] is dw
    p.check(dw, p.expected() + torch.ones(()), torch.float32)
    p.name = "conv_input"
    p.check(gradients[0])
    p.name = "conv_bias"
    p.check(gradients[2], dtype=torch.float64)


@on(CPU_PLANNER)
def test_conv_backward_per_sample_and_compact(target, rng):
    p = Problem(rng, target, "conv_weight", Layer((2, 3, 9), (4, 3, 3)), torch.float32)
    dx, dw, db = cg.conv_backward(p.x, p.w, cg.lazy(p.dy, channels=[3, 1]), per_sample=True, compact=True)
    assert dx.shape == p.x.shape
    p.check(dw, p.expected(per_sample=True)[:, [3, 1]])
    assert torch.equal(db, p.dy.sum(2)[:, [3, 1]])
