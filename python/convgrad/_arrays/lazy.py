"""Operands with edits that are applied as they are read."""

import operator
from collections.abc import Sequence
from numbers import Real
from typing import Any, Generic, NamedTuple, TypeVar, cast

from convgrad import _core
from convgrad._arrays import selections
from convgrad._arrays.flags import flag
from convgrad._arrays.libraries import Array, Library, is_traced, library_of

ArrayT = TypeVar("ArrayT")

_MAX_SPATIAL = 3
_NAMES = (
    "scale",
    "shift",
    "channels",
    "samples",
    "window",
    "activation",
    "threshold",
    "grid",
    "step",
    "seed",
    "dtype",
)

GRIDS = ("int8", "int4", "e4m3", "e5m2", "log4")  # in the order of cg_grid
_GRID_TYPES = {"torch.int8": "int8", "torch.float8_e4m3fn": "e4m3", "torch.float8_e5m2": "e5m2"}


_BYTE_TYPES = {"int8": 1, "uint8": 2, "float8_e4m3fn": 3, "float8_e5m2": 4}  # to cg_storage


class Coded(NamedTuple):
    """What an array of codes stands for."""

    storage: int  # a cg_storage
    dtype: Any
    shape: tuple[int, ...] | None = None  # None for the array's own
    strides: tuple[int, ...] | None = None


def _coded(tensor: Array, dtype: Any) -> Coded | None:
    own = str(getattr(tensor, "dtype", "")).removeprefix("torch.")
    if own in _BYTE_TYPES:
        return Coded(_BYTE_TYPES[own], "float32" if dtype is None else dtype)
    if dtype is not None and dtype != getattr(tensor, "dtype", dtype):
        raise TypeError(f"dtype is given, but tensor is {own}, and not int8, uint8 or float8")
    return None


def grid_name(grid: object) -> str:
    name = grid if isinstance(grid, str) else _GRID_TYPES.get(str(grid))
    if name not in GRIDS:
        raise ValueError(f"grid is {grid!r}, but should be 'int8', 'int4', 'e4m3', 'e5m2' or 'log4'")
    return name


def accept_seed(seed: Any) -> int | Array | None:
    library = library_of(seed)
    if seed is None or (library and (seed.ndim > 0 or not library.on_host(seed))):
        return seed
    try:
        return operator.index(seed)
    except TypeError:
        raise TypeError(f"seed is {seed!r}, but should be an integer, or an array of one int64") from None


def _factor(name: str, value: Any, default: float) -> float | Array:
    """A number, or an array that is not just a number on the host."""
    if value is None:
        return default
    library = library_of(value)
    if library and (value.ndim > 0 or not library.on_host(value)):
        return value
    number = value.item() if getattr(value, "ndim", None) == 0 else value
    if not isinstance(number, float | int | Real):
        raise TypeError(f"{name} has type {type(number).__name__}, but should be a real number or an array")
    return float(number)


def _accept_window(window: object) -> tuple[slice, ...] | None:
    if window is None:
        return None
    parts = tuple(window) if isinstance(window, tuple | list) else (window,)
    for part in parts:
        if not isinstance(part, slice):
            raise TypeError(
                f"window has an entry of type {type(part).__name__}, but should be a slice per spatial axis"
            )
    return parts


class Lazy(_core.LazyBase, Generic[ArrayT]):
    """What `lazy` returns."""

    __slots__ = ("_batched", "_channels", "_coded", "_given", "_library", "_samples", "_tensor", "_window")

    @property
    def _packed_storage(self) -> int:
        return 0

    def __init__(
        self,
        tensor: ArrayT,
        scale: Any,
        shift: Any,
        channels: Any,
        samples: Any,
        window: Any,
        activation: Any = None,
        threshold: Any = None,
        grid: Any = None,
        step: Any = None,
        seed: Any = None,
        dtype: Any = None,
    ) -> None:
        if isinstance(tensor, Lazy):
            raise TypeError("tensor is lazy already; give all edits to one lazy(), or materialize() it first")
        self._tensor: Array = tensor
        self._coded = _coded(tensor, dtype)
        self._window = _accept_window(window)
        if grid is None and step is not None:
            raise ValueError("step is given, but no grid whose unit it would be")
        if grid is None and threshold is None and seed is not None:
            raise ValueError("seed is given, but neither a threshold nor a grid that would use it")
        nonlinear = (activation, threshold, None if grid is None else grid_name(grid), step, seed, dtype)
        self._given: tuple[Any, ...] = (tensor, scale, shift, channels, samples, self._window, *nonlinear)
        spatial = len(self._window) if self._window else 1
        self._batched = getattr(tensor, "ndim", 0) != 1 + spatial  # where no weight tells
        self._library: Library | None = None
        if not is_traced(tensor):
            self._accept()

    def _accept(self) -> Library:
        """Checks the arrays. That has to wait while a compiler or torch.func traces them."""
        tensor, _, _, channels, samples, *_ = self._given
        library = library_of(tensor)
        if library is None:
            raise TypeError(
                f"tensor has type {type(tensor).__name__}, but should be a PyTorch, NumPy, CuPy or JAX array"
            )
        self._channels = selections.accept("channels", channels)
        self._samples = selections.accept("samples", samples)
        self._check_selections()
        values = self._value_edits()
        try:
            _core.check_factors(self, self._batched, values)
        except (TypeError, ValueError) as error:
            message = str(error).replace("grad_output's ", "").replace("grad_output", "tensor")
            raise type(error)(message) from None
        self._library = library
        return library

    @property
    def shape(self) -> tuple[int, ...]:
        return cast("tuple[int, ...]", self._tensor.shape)

    def materialize(self, *, batched: bool | None = None) -> ArrayT:
        """Builds the tensor that this stands for.

        A call learns from the weight whether the first axis is the batch. Here it is, unless the number of
        axes or the window rules that out, or `batched` is false.
        """
        batched = self._batched if batched is None else flag("batched", batched)
        return cast("ArrayT", _core.materialize(self, batched))

    def _with_batch(self) -> ArrayT:
        """For the extension."""
        return self.materialize(batched=True)

    def __repr__(self) -> str:
        edits = "".join(
            f", {name}" for name, edit in zip(_NAMES, self._given[1:], strict=True) if edit is not None
        )
        return f"<lazy {self._library or 'traced'} array of shape {tuple(self.shape)}{edits}>"

    def _check_selections(self) -> None:
        """What fits only another reading of the first axis is left to the call, which tells."""
        try:
            self._resolve(self._batched)
        except ValueError as error:
            try:
                self._resolve(batched=len(self.shape) == 2)  # a batch norm's [N, C]
            except ValueError:
                raise error from None

    def _resolve(self, batched: bool) -> tuple[Any, ...]:
        """Channels, samples, and the window's slices."""
        shape = tuple(self.shape)
        image = shape[1 + batched :]
        if len(shape) < 2 or len(image) > _MAX_SPATIAL:
            raise ValueError(
                f"tensor has shape {shape}, but should have {'a' if batched else 'no'} batch axis, channels "
                "and 1 to 3 spatial axes"
            )
        if self._samples is not None and not batched:
            raise ValueError(f"samples is given, but the tensor of shape {shape} has no batch axis")
        if self._window is not None and len(self._window) != len(image):
            raise ValueError(
                f"window has {len(self._window)} slices, but should have one for each spatial axis of {image}"
            )
        return (
            selections.resolve("channels", self._channels, shape[batched]),
            selections.resolve("samples", self._samples, shape[0]),
            *(
                selections.resolve_slice("window", *axis)
                for axis in zip(self._window or (), image, strict=False)
            ),
        )

    def _value_edits(self) -> tuple[Any, ...]:
        _, scale, shift, _, _, _, activation, threshold, grid, step, seed, _ = self._given
        return (
            _factor("scale", scale, 1.0),
            _factor("shift", shift, 0.0),
            activation,
            _factor("threshold", threshold, 0.0),
            0 if grid is None else 1 + GRIDS.index(grid),
            _factor("step", step, 1.0),
            accept_seed(seed),
            self._coded.storage if self._coded else 0,
        )

    def _edits(self, batched: bool, compact: bool) -> tuple[Any, ...]:
        """For the extension: those, channels, samples and the window's slices, as in a cg_edits."""
        library = self._library or self._accept()
        channels, samples, *window = self._resolve(batched)
        return (
            self._value_edits(),
            selections.place(channels, library, self._tensor, as_indices=compact),
            selections.place(samples, library, self._tensor, as_indices=False),
            *window,
        )


def lazy(
    tensor: ArrayT,
    *,
    scale: float | Array | None = None,
    shift: float | Array | None = None,
    channels: slice | Sequence[int] | Array | None = None,
    samples: slice | Sequence[int] | Array | None = None,
    window: slice | Sequence[slice] | None = None,
    activation: str | tuple[str, float] | None = None,
    threshold: float | Array | None = None,
    grid: str | None = None,
    step: float | Array | None = None,
    seed: int | Array | None = None,
    dtype: Any = None,
) -> Lazy[ArrayT]:
    """Stands for `tensor * scale + shift`, with zero outside the chosen channels, samples and window.

    It takes the place of `input`, `grad_output` or `weight`, and is edited as it is read. It holds its
    arrays, not copies: each call reads their values of that moment.

    `scale` and `shift` are numbers or arrays that broadcast to the tensor. `channels` and `samples` are a
    slice, a boolean mask or indices, on the host or the tensor's GPU. `window` is a slice per spatial axis.

    After the scale and shift comes the `activation`. Then magnitudes below `threshold` become zero, and
    values are rounded to the `grid` ("int8", "int4", "e4m3", "e5m2" or "log4") in units of `step`. With a
    `seed`, those two round up or down at random, so that the mean is the value itself.

    A tensor of int8, uint8 or float8 stands for one of `dtype`, which is float32 unless given.
    """
    return Lazy(
        tensor, scale, shift, channels, samples, window, activation, threshold, grid, step, seed, dtype
    )
