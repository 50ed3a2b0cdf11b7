"""cg.magnitudes, against PyTorch in float64."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import convgrad as cg
from support.targets import CPU, CUDA, REFERENCE, on

own_engines = on(REFERENCE, CPU, CUDA)

ORDERS = {"sum": 1, "l2": 2, "max": torch.inf}
KEPT = {"tensor": None, "sample": 0, "channel": 1}
VIEWS = {
    "first": lambda x: x,
    "last": lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1),
    "strided": lambda x: x[:, 1::2, ..., 1:],
    "expanded": lambda x: x[:1, :, ..., :1].expand(x.shape),
    "vectors": lambda x: x.movedim(1, -1).flatten(0, -2).contiguous(),
}


def expected(x, kind, per):
    axes = [axis for axis in range(x.ndim) if axis != KEPT[per]]
    return torch.linalg.vector_norm(x.double(), ORDERS[kind], axes).reshape(-1)


@own_engines
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        (torch.bfloat16, (3, 24, 40, 56)),
        (torch.float16, (2, 7, 3, 4, 5)),
        (torch.float32, (2, 2100, 9)),
        (torch.float64, (5, 3, 2500)),
    ],
    ids=str,
)
def test_each_kind_and_scope(target, dtype, shape, view):
    x = VIEWS[view](torch.randn(shape, device=target.device).to(dtype))
    for kind in ORDERS:
        for per in KEPT:
            found = cg.magnitudes(x, kind, per, engine=target.engine)
            assert found.dtype == torch.promote_types(dtype, torch.float32)
            assert_close(found.double(), expected(x, kind, per), rtol=0 if kind == "max" else 1e-6, atol=0)


@own_engines
@pytest.mark.parametrize("view", ["first", "last"])
@pytest.mark.parametrize("kind", ORDERS)
def test_what_is_not_finite_reaches_its_own_entry(target, kind, view):
    x = torch.randn(4, 8, 50, 60, device=target.device)
    x[0, 1, 0, 0], x[2, 3, 7, 7], x[3, 5, 1, 1] = torch.nan, -torch.inf, 1e30
    for per in KEPT:
        found = cg.magnitudes(VIEWS[view](x), kind, per, engine=target.engine)
        assert_close(found, expected(x, kind, per).float(), equal_nan=True)


@own_engines
def test_no_elements_give_zero(target):
    x = torch.empty(0, 3, 4, device=target.device)
    found = [cg.magnitudes(x, "max", per, engine=target.engine).tolist() for per in KEPT]
    assert found == [[0], [], [0, 0, 0]]


def test_numpy_arrays():
    assert cg.magnitudes(np.array([[1.0, -2.0], [-3.0, 4.0]]), per="channel").tolist() == [4, 6]


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ((torch.ones(3),), ValueError, "batch, channels"),
        ((torch.ones(2, 3, dtype=torch.int32),), TypeError, "int32"),
        ((torch.ones(2, 3), "mean"), ValueError, "'sum', 'l2', 'max'"),
        ((torch.ones(2, 3), "max", 1), ValueError, "per is 1"),
    ],
)
def test_refusals(arguments, error, words):
    with pytest.raises(error, match=words):
        cg.magnitudes(*arguments)
