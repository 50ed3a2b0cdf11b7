"""Activations in 8, 4 or 2 bits."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, cast

from convgrad import _core
from convgrad._arrays.lazy import ArrayT, Coded, Lazy, accept_seed, lazy
from convgrad._arrays.libraries import Array, Library, library_of

STORAGES = {8: 5, 4: 6, 2: 7}  # bits to cg_storage

SEED_GAP = 0x9E3779B97F4A7C15  # keeps drawn seeds away from the small ones that people give
_drawn = itertools.count(1)


class Packed(Lazy[ArrayT]):
    """What `pack` returns."""

    __slots__ = ()

    _coded: Coded
    _library: Library

    def __init__(self, codes: Array, coded: Coded, library: Library) -> None:
        self._tensor, self._coded, self._library = codes, coded, library
        self._channels = self._samples = self._window = None
        self._given = (codes, *[None] * 10, coded.dtype)
        self._batched = len(self.shape) != 2

    @property
    def shape(self) -> tuple[int, ...]:
        return cast("tuple[int, ...]", self._coded.shape)

    @property
    def dtype(self) -> Any:
        return self._coded.dtype

    @property
    def _packed_storage(self) -> int:
        return self._coded.storage

    @property
    def nbytes(self) -> int:
        return len(self._tensor)

    def materialize(self, *, batched: bool | None = None) -> ArrayT:
        """Builds the rounded tensor, in the layout of the one that was packed."""
        storage, dtype, shape, strides = cast("tuple[Any, ...]", self._coded)
        out = self._library.empty(self._tensor, shape, strides, self._library.dtype_name(dtype))
        _core.unpack(self._tensor, storage, out)
        return cast("ArrayT", out)

    def __reduce__(self) -> tuple[Any, ...]:
        return Packed, (self._tensor, self._coded, self._library)

    def __repr__(self) -> str:
        return f"<packed {self._library} array of shape {self.shape}, {self.nbytes} bytes>"


def is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether the elements follow each other in some order of the axes."""
    axes = sorted((stride, size) for size, stride in zip(shape, strides, strict=True) if size > 1)
    return 0 in shape or all(
        stride == math.prod(size for _, size in axes[:index]) for index, (stride, _) in enumerate(axes)
    )


def pack(tensor: ArrayT, bits: int = 4, *, seed: int | Array | None = None) -> Packed[ArrayT]:
    """Keeps a tensor in 8, 4 or 2 bits an element, and one more for each block's least value and step.

    Values are rounded up or down at random, so that the mean is the value itself. Each call without a `seed`
    draws new noise. The result takes the place of the tensor in any call.
    """
    if isinstance(tensor, Lazy):
        tensor = tensor.materialize()
    values: Array = tensor
    library = library_of(values)
    if library is None:
        raise TypeError(
            f"tensor has type {type(tensor).__name__}, but should be a PyTorch, NumPy, CuPy or JAX array"
        )
    if bits not in STORAGES:
        raise ValueError(f"bits is {bits!r}, but should be 8, 4 or 2")
    seed = next(_drawn) * SEED_GAP if seed is None else accept_seed(seed)
    if not is_dense(values.shape, _core.strides(values)):
        copy = lazy(values[None] if values.ndim == 1 else values).materialize(batched=values.ndim > 2)
        values = copy[0] if values.ndim == 1 else copy
    size = _core.packed_bytes(STORAGES[bits], math.prod(values.shape))
    codes = library.empty(values, (size,), (1,), "uint8")
    _core.pack(values, codes, STORAGES[bits], seed, None)
    return Packed(
        codes, Coded(STORAGES[bits], values.dtype, tuple(values.shape), _core.strides(values)), library
    )
