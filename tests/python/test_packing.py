"""cg.pack, and operands of one byte an element. tests/c/test_packing.c forces each family."""

import pickle

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import convgrad as cg

pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
EXACT = {"rtol": 0, "atol": 0, "equal_nan": True}

LAYOUTS = {
    "first": lambda x: x,
    "last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "transposed": lambda x: x.transpose(0, 3),
    "strided": lambda x: x[:, ::2, 1:],
    "expanded": lambda x: x[:1].expand(3, -1, -1, -1),
    "matrix": lambda x: x[0, :, :, 0],
    "vector": lambda x: x[0, :, 0, 0],
    "number": lambda x: x[0, 0, 0, 0],
    "empty": lambda x: x[:0],
}


@pytest.mark.parametrize("bits", [8, 4, 2])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_element_moves_by_less_than_a_step(layout, bits, device):
    x = LAYOUTS[layout](torch.rand(3, 6, 9, 11, device=device) * 5 - 2)
    packed = cg.pack(x, bits)
    assert (packed.shape, packed.dtype) == (x.shape, x.dtype)
    assert packed.nbytes == -(-x.numel() // 64) * 8 * (bits + 1)
    assert_close(packed.materialize(), x, rtol=0, atol=5.0001 / (2**bits - 1))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
def test_the_mean_over_fresh_noise_is_the_tensor(dtype, device):
    x = torch.rand(2, 3, 50, device=device).to(dtype)
    mean = torch.stack([cg.pack(x, 2).materialize().double() for _ in range(400)]).mean(0)
    assert_close(mean, x.double(), rtol=0, atol=0.045)
    assert abs((mean - x).mean()) < 0.002


def test_neighbours_are_rounded_independently(device):
    x = torch.full((16384, 64), 1.5, device=device)
    x[:, 0], x[:, 1] = 0, 3
    ups = cg.pack(x.flatten(), 2, seed=0).materialize().view_as(x)[:, 8:24]
    assert_close(ups.T.corrcoef(), torch.eye(16, device=device), rtol=0, atol=0.035)


@pytest.mark.parametrize(
    "shape", [(2, 16, 8, 8), (3, 6, 9, 11), (1, 35, 8, 9), (2, 12, 9, 7), (130, 8, 1, 1)], ids=str
)
def test_channels_last_keeps_a_small_channel_apart_from_a_large_one(shape, device):
    sizes = 10.0 ** (torch.arange(shape[1], device=device) % 5).view(-1, 1, 1)
    x = ((torch.rand(shape, device=device) + 3) * sizes).contiguous(memory_format=torch.channels_last)
    packed = cg.pack(x, 4)
    assert packed.nbytes == -(-x.numel() // 64) * 40
    assert_close(packed.materialize() / sizes, x / sizes, rtol=0, atol=1.001 / 15)


def test_one_seed_gives_one_result(device):
    x = torch.randn(4, 100, device=device)
    first, again, other = (
        cg.pack(x, seed=each).materialize() for each in (3, torch.tensor([3], device=device), 4)
    )
    assert_close(first, again, **EXACT)
    assert not torch.equal(first, other)
    assert_close(pickle.loads(pickle.dumps(cg.pack(x, seed=3))).materialize(), first, **EXACT)


@pytest.mark.parametrize("bits", [8, 4, 2])
def test_nan_and_infinity_stay_where_they_are(bits, device):
    x = torch.randn(4, 64, device=device)
    x[0, 3], x[1, 60], x[2, 0], x[2, 9] = torch.nan, torch.inf, -torch.inf, torch.nan
    result = cg.pack(x, bits).materialize()
    assert torch.equal(result.isfinite(), x.isfinite())
    assert_close(result[~x.isfinite()], x[~x.isfinite()], **EXACT)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("layout", ["first", "last"])
def test_backward_calls_take_a_packed_input(layout, dtype, device):
    x, dy = (LAYOUTS[layout](torch.randn(4, 16, 9, 9, device=device).to(dtype)) for _ in range(2))
    w, (_, mean, invstd) = (
        torch.randn(16, 16, 3, 3, device=device).to(dtype),
        cg.batch_norm(x, None, None, None, None, True, 0.1, 1e-5),
    )
    packed = cg.pack(x)
    for call in (
        lambda x: cg.conv_weight(x, w.shape, dy, padding=1, allow_tf32=False),
        lambda x: cg.conv_backward(x, w, dy, padding=1, allow_tf32=False),
        lambda x: cg.batch_norm_backward(dy, x, None, mean, invstd, training=True),
        lambda x: cg.group_norm_backward(dy, x, None, mean.view(4, 4), invstd.view(4, 4)),
    ):
        assert_close(
            call(packed), call(packed.materialize()), rtol=0.02 if dtype.itemsize == 2 else 1e-4, atol=1e-3
        )


@pytest.mark.parametrize("stored", [torch.int8, torch.uint8, torch.float8_e4m3fn, torch.float8_e5m2])
def test_every_byte_is_read_as_pytorch_reads_it(stored, device):
    q = torch.arange(256, device=device).to(torch.uint8).view(stored).reshape(2, 8, 4, 4)
    assert_close(cg.lazy(q).materialize(), q.float(), **EXACT)
    scale = torch.full((8, 1, 1), 0.25, device=device)
    edited = cg.lazy(q, scale=scale, shift=1, dtype=torch.bfloat16)
    assert_close(edited.materialize(), (q.float() / 4 + 1).bfloat16(), **EXACT)


def test_a_convolution_takes_int8_operands(device):
    x, dy = (torch.randint(-9, 9, (2, 8, 6, 6), device=device, dtype=torch.int8) for _ in range(2))
    result = cg.conv_weight(cg.lazy(x, scale=0.5), (8, 8, 3, 3), cg.lazy(dy), padding=1)
    assert_close(
        result.cpu(), torch.nn.grad.conv2d_weight(x.cpu() / 2, (8, 8, 3, 3), dy.cpu().float(), padding=1)
    )


def test_numpy_arrays_give_the_same(device):
    x = torch.randn(2, 3, 40, device=device)
    packed = cg.pack(x.cpu().numpy(), seed=1)
    np.testing.assert_allclose(packed.materialize(), cg.pack(x, seed=1).materialize().cpu(), atol=1e-6)
    assert cg.lazy(np.ones((1, 2, 3), np.int8), dtype=np.float64).materialize().dtype == np.float64


def test_bad_arguments_are_named(device):
    x = torch.randn(2, 3, 4, device=device)
    with pytest.raises(ValueError, match="bits is 3"):
        cg.pack(x, 3)
    with pytest.raises(TypeError, match="tensor is int64"):
        cg.pack(x.long())
    with pytest.raises(TypeError, match="tensor has type list"):
        cg.pack([1.0])
    with pytest.raises(TypeError, match="not int8, uint8 or float8"):
        cg.lazy(x, dtype=torch.bfloat16)
