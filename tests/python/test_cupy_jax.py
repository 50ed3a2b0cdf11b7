"""CuPy's and JAX's arrays. The GPU tests use the layer of test_gpu.py."""

import os

import numpy as np
import pytest
import torch

import convgrad as cg

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or JAX takes most of the GPU's memory

CHANNELS = [3, 1, 30]


@pytest.fixture
def host():
    """Input, weight and grad_output: small integers, so that every engine gives the same bits."""
    generator = np.random.default_rng(0)
    shapes = [(4, 32, 16, 16), (32, 32, 3, 3), (4, 32, 16, 16)]
    return [generator.integers(-2, 3, shape).astype(np.float32) for shape in shapes]


def results(x, w, dy, channels):
    pruned = cg.lazy(dy, scale=2, channels=channels)
    return [
        cg.conv(x, w, padding=1, allow_tf32=True),
        cg.conv_weight(x, w.shape, pruned, padding=1, allow_tf32=True),
        cg.conv_bias(pruned, compact=True),
        pruned.materialize(),
    ]


def assert_equal(actual, expected, to_host):
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(to_host(ours), theirs, strict=True)


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def jax_device(request):
    try:
        return pytest.importorskip("jax").devices(request.param)[0]
    except RuntimeError:
        pytest.skip("JAX has no GPU")


def test_jax(host, jax_device):
    import jax

    x, w, dy = jax.device_put(host, jax_device)
    mask = np.isin(np.arange(32), CHANNELS)
    for choice, on_host in [(CHANNELS, CHANNELS), (jax.device_put(mask, jax_device), mask)]:
        actual = results(x + 1, w, dy, choice)  # the sum may still be under way
        assert all(isinstance(each, jax.Array) and each.devices() == {jax_device} for each in actual)
        assert_equal(actual, results(host[0] + 1, *host[1:], on_host), np.asarray)


def test_jax_types_and_wrong_calls():
    jax = pytest.importorskip("jax")
    dy = jax.device_put(np.ones((1, 2, 40, 40), jax.numpy.bfloat16), jax.devices("cpu")[0])
    first, second = cg.conv_bias(dy), cg.conv_bias(cg.lazy(dy, scale=2))
    assert (first.dtype, first.tolist(), second.tolist()) == (dy.dtype, [1600] * 2, [3200] * 2)
    assert cg.conv_bias(dy[:0], dtype=jax.numpy.float32).tolist() == [0, 0]
    with pytest.raises(ValueError, match="out is a JAX array, which is read-only"):
        cg.conv_bias(dy, out=first)
    with pytest.raises(TypeError, match="dtype is float64"):
        cg.conv_bias(dy, dtype=np.float64)
    with pytest.raises(TypeError, match=r"grad_output has type \w*Tracer"):
        jax.jit(cg.conv_bias)(dy)
    with pytest.raises(TypeError, match="weight is from PyTorch, but input is from JAX"):
        cg.conv(dy, torch.ones(1, 2, 1, 1))


@pytest.mark.gpu
def test_cupy(host):
    cupy = pytest.importorskip("cupy")
    x, w, dy = map(cupy.asarray, host)
    for choice in (CHANNELS, cupy.array(CHANNELS)):
        assert_equal(results(x, w, dy, choice), results(*host, CHANNELS), cupy.ndarray.get)
    out = cupy.asarray(np.ones(32, np.float32))
    assert cg.conv_bias(dy, out=out, accumulate=True) is out
    assert_equal([out], [host[2].sum((0, 2, 3)) + 1], cupy.ndarray.get)
    assert_equal([cg.lazy(dy[:, :, ::-1]).materialize()], [host[2][:, :, ::-1]], cupy.ndarray.get)
    last = dy.reshape(4, 16, 16, 32).transpose(0, 3, 1, 2)
    assert cg.lazy(last).materialize().strides == last.strides


@pytest.mark.gpu
def test_cupy_runs_on_its_current_stream(host):
    cupy = pytest.importorskip("cupy")
    source, dy = cupy.asarray(host[2]), cupy.asarray(np.zeros_like(host[2]))
    cg.conv_bias(dy)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            torch.cuda._sleep(300_000_000)
        dy.data.copy_from_device_async(source.data, dy.nbytes, stream)
        db = cg.conv_bias(dy)
        assert_equal([db], [host[2].sum((0, 2, 3))], cupy.ndarray.get)
