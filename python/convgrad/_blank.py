"""GPU arrays without memory, for `explain` alone: they let a call be compiled ahead of its data."""

import ctypes
from collections.abc import Sequence
from typing import Any, NoReturn

from convgrad._libraries import Library

_CUDA = 2
_TYPES = {"float64": (2, 64), "float32": (2, 32), "float16": (2, 16), "bfloat16": (4, 16)}  # DLPack's
_SPACING = 2**52  # bytes between the made-up addresses, so that no two arrays overlap

_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_CAPSULE_NAME = b"dltensor"  # a capsule keeps only a pointer to it


class _Description(ctypes.Structure):
    """cg_dl_tensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("rank", ctypes.c_int32),
        ("type", ctypes.c_uint8 * 2),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class Blank:
    """The arrays of one call each need a `number` of their own."""

    def __init__(
        self, shape: Sequence[int], strides: Sequence[int], dtype: str, gpu: int, number: int
    ) -> None:
        axes = ctypes.c_int64 * len(shape)
        address = (number + 1) * _SPACING
        self.description = _Description(
            address, (_CUDA, gpu), len(shape), _TYPES[dtype], 1, axes(*shape), axes(*strides), 0
        )


class Blanks(Library):
    """It refuses to make arrays, so a call is planned with `out`."""

    name = "convgrad's planner"

    def writable(self, out: Blank) -> Blank:
        return out

    def capsule(self, array: Blank) -> object:
        return _new_capsule(ctypes.addressof(array.description), _CAPSULE_NAME, None)

    def _refuse(self, *_: Any) -> NoReturn:
        raise TypeError("an array without memory can only be planned with")

    dtype_name = empty = vector = positions = _refuse  # type: ignore[assignment]


LIBRARY = Blanks()
