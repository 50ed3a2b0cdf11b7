"""NumPy arrays."""

import numpy as np
import pytest
import torch

import convgrad as cg
from support.edits import built, random_edits
from support.layers import random_layer
from support.problems import OPERANDS, PASSES, Problem
from support.targets import CPU, REFERENCE, on


def as_numpy(rng, value):
    """The same values, running backwards through memory along some axes."""
    if not isinstance(value, torch.Tensor):
        return value
    axes = tuple(axis for axis in range(value.ndim) if rng.random() < 0.25)
    return np.flip(np.flip(value.numpy(), axes).copy(), axes) if axes else value.numpy()


@on(REFERENCE, CPU)
@pytest.mark.parametrize("name", PASSES)
def test_pass_equals_pytorch(target, examples, name):
    @examples(cpu=30, gpu=0)
    def check(rng):
        p = Problem(
            rng, target, name, random_layer(rng), rng.choice([torch.float64, torch.float32, torch.float16])
        )
        operand = rng.choice(OPERANDS[name])
        tensor = getattr(p, operand)
        p.details = edits = random_edits(rng, tensor, p.layer.batched) if rng.random() < 0.5 else {}
        expected = p.expected(**{operand: built(tensor, p.layer.batched, edits)})
        lazy = cg.lazy(as_numpy(rng, tensor), **{key: as_numpy(rng, value) for key, value in edits.items()})
        function, args, keywords = p.arguments(**{operand: lazy})
        args = [as_numpy(rng, each) for each in args]
        result = function(*args, **keywords)
        p.check(torch.from_numpy(result), expected)
        out = as_numpy(rng, torch.full(result.shape, torch.nan))
        assert function(*args, **keywords, out=out) is out
        p.check(torch.from_numpy(out.copy()), expected, torch.float32)


def swapped(array):
    return array.astype(array.dtype.newbyteorder())


def unaligned(array):
    copy = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def record_field(array):
    records = np.zeros(array.shape, [("value", array.dtype), ("tag", np.uint8)])
    records["value"] = array
    return records["value"]


def read_only(array):
    return np.broadcast_to(array, array.shape)


@pytest.mark.parametrize("odd", [swapped, unaligned, record_field, read_only])
def test_odd_memory_is_read_but_not_written(odd):
    dy = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    assert cg.conv_bias(odd(dy)).tolist() == dy.sum((0, 2)).tolist()
    assert np.array_equal(cg.lazy(dy, scale=odd(dy)).materialize(), dy * dy)
    with pytest.raises(ValueError, match=r"^out "):
        cg.conv_bias(dy, out=odd(np.zeros(3, np.float32)))


@pytest.mark.parametrize("dtype", [np.float64, np.dtype("float64"), "float64", float])
def test_dtype_spellings(dtype):
    assert cg.conv_bias(np.ones((1, 2, 3), np.float16), dtype=dtype).dtype == np.float64


@pytest.mark.parametrize("dtype", ["complex64", "uint32", "longdouble", "object", "datetime64[s]", "U1"])
def test_other_types_are_refused(dtype):
    with pytest.raises(TypeError, match="grad_output has dtype"):
        cg.conv_bias(np.zeros((1, 2, 3), dtype))


def test_masked_arrays_are_refused():
    with pytest.raises(TypeError, match="grad_output has type MaskedArray"):
        cg.conv_bias(np.ma.ones((1, 2, 3)))


def test_result_owns_its_memory_in_the_operands_layout():
    x = np.ones((2, 5, 6, 3), np.float32).transpose(0, 3, 1, 2)
    y = cg.conv(x, np.ones((4, 3, 1, 1), np.float32), stride=np.int64(1), padding=np.zeros(2, int))
    assert y.flags.owndata
    assert y.transpose(0, 2, 3, 1).flags.c_contiguous
    assert cg.conv(x[:0], np.ones((4, 3, 1, 1), np.float32)).shape == (0, 4, 5, 6)
