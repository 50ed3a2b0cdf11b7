"""What the extension needs from an array library. A new library is a subclass and a line in `_ADAPTERS`."""

import functools
import importlib
import sys
from abc import ABC, abstractmethod
from typing import Any

Array = Any

SMALL_SCRATCH = 2**18  # bytes; making an array for so little would be a good part of such a call's time

# A library's module and array type, and the module whose LIBRARY adapts it.
_ADAPTERS = (
    ("torch", "Tensor", "convgrad._arrays.torch"),
    ("numpy", "ndarray", "convgrad._arrays.numpy"),
    ("cupy", "ndarray", "convgrad._arrays.cupy"),
    ("jax", "Array", "convgrad._arrays.jax"),
)


class Library(ABC):
    """Types go by their NumPy names. `like` is an operand, and tells the device."""

    name: str

    def __str__(self) -> str:
        return self.name

    def accepts(self, array_type: type) -> bool:
        """Whether this subclass of the library's array type means what its memory holds."""
        return True

    def readable(self, array: Array) -> Array:
        """The array, or a copy if its memory does not hold plain, aligned values."""
        return array

    @abstractmethod
    def writable(self, out: Array) -> Array:
        """The array. Raises ValueError unless plain values may be written to its memory."""

    def written(self, out: Array) -> None:  # noqa: B027 (most libraries need not know)
        """Called after a write to the caller's array."""

    def capsule(self, array: Array) -> object:
        """For a type without the exchange table: a "dltensor" capsule, or None for the buffer protocol."""
        return None

    def on_host(self, array: Array) -> bool:
        return True

    def gpu(self, array: Array) -> int:
        """The index of the GPU that an array in managed memory belongs to, which DLPack does not tell."""
        return int(array.device.id)

    def stream(self, like: Array) -> int:
        """The handle of the GPU's current stream, for a type without DLPack's exchange table."""
        return 0

    def queued(self, like: Array) -> None:  # noqa: B027 (most libraries order their work by the stream)
        """For such a type too: called when a call has queued its work, while its arrays are still held."""

    def defaults(self, like: Array) -> tuple[bool, bool, bool, bool, int]:
        """allow_tf32, deterministic, benchmark, whether a GPU call must do without cuDNN, and the number of
        CPU threads (0 leaves it to OpenMP)."""
        return False, False, False, False, 0

    @abstractmethod
    def dtype_name(self, dtype: Any) -> str:
        """Raises TypeError unless `dtype` names one of the library's types."""

    @abstractmethod
    def empty(self, like: Array, shape: tuple[int, ...], strides: tuple[int, ...], dtype: str) -> Array:
        """A new dense array. Strides count elements."""

    def scratch(self, like: Array, size: int) -> Array | None:
        """An array of `size` bytes, or None to take them from the heap."""
        if size <= SMALL_SCRATCH and self.on_host(like):
            return None
        return self.empty(like, (size,), (1,), "bool")

    @abstractmethod
    def vector(self, like: Array, values: list[int], dtype: str) -> Array:
        """A new array of `values`, made without waiting for a GPU."""

    @abstractmethod
    def positions(self, mask: Array) -> Array:
        """The indices at which a vector is true. It may wait for a GPU."""


@functools.cache
def library_of_type(array_type: type) -> Library | None:
    """Imports no library: a type can only be one's array type if that is loaded already."""
    for module, base, adapter in _ADAPTERS:
        if issubclass(array_type, getattr(sys.modules.get(module), base, ())):
            library: Library = importlib.import_module(adapter).LIBRARY
            return library if library.accepts(array_type) else None
    return None


def library_of(value: object) -> Library | None:
    value_type: Any = type(value)
    return library_of_type(value_type)


def is_traced(value: object) -> bool:
    """Whether it is a PyTorch tensor that only stands for one, as under torch.compile or torch.func."""
    if not hasattr(value, "__torch_function__"):
        return False
    import torch  # a compiler would read all of sys.modules, which may change meanwhile

    if not isinstance(value, torch.Tensor):
        return False
    if torch.compiler.is_compiling() or library_of(value) is None or value.is_meta:
        return True
    try:
        torch.utils.dlpack.to_dlpack(value)  # type: ignore[attr-defined]
    except (BufferError, RuntimeError):  # it has no memory of its own
        return bool(value.is_floating_point())
    return False
