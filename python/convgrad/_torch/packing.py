"""The operations that keep an activation in few bits, or a ReLU's mask in one.

They take a tensor in the order of an outline, which the pass that reads the codes is given again.
"""

import functools
import itertools
import math
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar, NamedTuple, Self, cast

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from convgrad import _core
from convgrad._arrays.lazy import Coded
from convgrad._arrays.packed import SEED_GAP, STORAGES, Packed
from convgrad._arrays.torch import LIBRARY
from convgrad._torch import private
from convgrad._torch.operation import Axes, Operation, Tensors, mapped_first
from convgrad._torch.outline import Outline, Outlines, Recipe, outline_of, recipe_of

BITS = {None: 0, "int8": 8, "int4": 4, "int2": 2}
RECTIFIERS = ("relu", "relu6", "leaky_relu")

BLOCK = 64  # elements, as cg_packed_bytes tells
_draws = itertools.count()
_PACKED = WeakIdKeyDictionary()


def bits_of(save: object) -> int:
    if not (save is None or isinstance(save, str)) or save not in BITS:
        raise ValueError(f"save is {save!r}, but should be 'int8', 'int4', 'int2' or None")
    return BITS[save]


def code_bytes(count: int, bits: int) -> int:
    return (count + BLOCK - 1) // BLOCK * _core.packed_bytes(STORAGES[bits], BLOCK)


def mask_bytes(count: int) -> int:
    return (count + 7) // 8


def restart_noise() -> None:
    global _draws
    _draws = itertools.count()


@functools.cache
def _replays(device: torch.device) -> Tensor:
    """What a CUDA graph adds to its seeds. Another thread's allocation is in no graph's pool."""

    def make() -> Tensor:
        count = torch.zeros((), dtype=torch.int64, device=device)
        torch.cuda.current_stream(device).synchronize()
        return count

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(make).result()


def seeds(like: Tensor) -> tuple[int, Tensor | None]:
    """Fresh on each call and each replay. PyTorch's generators are left alone, as dropout draws from them."""
    seed = (torch.initial_seed() << 32) + next(_draws) * SEED_GAP
    if not like.is_cuda:
        return seed, None
    count = _replays(like.device)
    return seed, count.add_(1) if torch.cuda.is_current_stream_capturing() else None


def _flat(tensor: Tensor, channels_last: bool) -> Tensor:
    return (tensor.movedim(1, -1) if channels_last else tensor).contiguous().view(-1)


def _with_channels(tensor: Tensor, channels_last: bool) -> Tensor:
    """The same memory, in which C still finds the channels."""
    flat = _flat(tensor, channels_last)
    if tensor.ndim < 2 or flat.numel() == 0:
        return flat
    return flat.view(-1, tensor.shape[1]) if channels_last else flat.view(*tensor.shape[:2], -1)


class _Encode(Operation):
    """Gives a tensor's codes."""

    positions = (0,)

    def __init__(self, channels_last: bool, number: Any) -> None:
        self.channels_last, self.number = channels_last, number

    @classmethod
    def parse(cls, *arguments: Any) -> Self:
        return cls(*arguments[1:])

    def arguments(self, *tensors: Any) -> Sequence[Any]:
        return tensors[0], self.channels_last, self.number

    def empty(self, tensor: Tensor) -> Tensor:
        return tensor.new_empty(self.outlines(tensor)[0].size, dtype=torch.uint8)  # type: ignore[union-attr]


class Pack(_Encode):
    name, schema = "pack", "(Tensor input, bool channels_last, int bits) -> Tensor"

    def outlines(self, *tensors: Any) -> Outlines:
        return [Outline((code_bytes(tensors[0].numel(), self.number),), torch.uint8)]

    def run(self, *tensors: Any) -> Any:
        codes = self.empty(tensors[0])
        _core.pack(
            _with_channels(tensors[0], self.channels_last), codes, STORAGES[self.number], *seeds(codes)
        )
        return codes


class SaveMask(_Encode):
    name, schema = "save_mask", "(Tensor output, bool channels_last, str activation) -> Tensor"

    def outlines(self, *tensors: Any) -> Outlines:
        return [Outline((mask_bytes(tensors[0].numel()),), torch.uint8)]

    def run(self, *tensors: Any) -> Any:
        mask = self.empty(tensors[0])
        _core.save_mask(
            _flat(tensors[0], self.channels_last), mask, 6 if self.number == "relu6" else math.nan
        )
        return mask


class Unpack(Operation):
    """`after` is not read. It makes a compiler unpack in the backward pass, and not before it must."""

    name = "unpack"
    positions: ClassVar[Sequence[int]] = (0, 1)
    schema = (
        "(Tensor codes, Tensor after, SymInt[] size, ScalarType dtype, bool channels_last, int bits)"
        " -> Tensor"
    )

    def __init__(self, outline: Outline, bits: int) -> None:
        self.outline, self.bits = outline, bits

    @classmethod
    def parse(cls, *arguments: Any) -> Self:
        return cls(Outline(*arguments[2:5]), arguments[5])

    def arguments(self, *tensors: Any) -> Sequence[Any]:
        return *tensors, *self.outline, self.bits

    def outlines(self, *tensors: Any) -> Outlines:
        return [self.outline]

    def run(self, *tensors: Any) -> Any:
        result = self.outline.empty(tensors[0])
        _core.unpack(tensors[0], STORAGES[self.bits], _with_channels(result, self.outline.channels_last))
        return result


class UnpackRelu(Unpack):
    """A ReLU's output from its mask, and from its own codes or those of the input of the norm before it. It
    is zero just where the mask is, so it also tells the derivative."""

    name, positions = "unpack_relu", (0, 1, 6, 7, 8)
    schema = Unpack.schema.replace(") ->", ", Tensor mask, Tensor? scale, Tensor? shift) ->")

    def arguments(self, *tensors: Any) -> Sequence[Any]:
        return *super().arguments(*tensors[:2]), *tensors[2:]

    def run(self, *tensors: Any) -> Any:
        codes, _, mask, scale, shift = tensors
        result = self.outline.empty(codes)
        _core.unpack_relu(
            codes, STORAGES[self.bits], mask, scale, shift, _with_channels(result, self.outline.channels_last)
        )
        return result


class ApplyMask(Operation):
    name, positions = "apply_mask", (0, 1)
    schema = "(Tensor grad_output, Tensor mask, bool channels_last, float slope) -> Tensor"

    def __init__(self, channels_last: bool, slope: float) -> None:
        self.channels_last, self.slope = channels_last, slope

    @classmethod
    def parse(cls, *arguments: Any) -> Self:
        return cls(*arguments[2:])

    def arguments(self, *tensors: Any) -> Sequence[Any]:
        return *tensors, self.channels_last, self.slope

    def outlines(self, *tensors: Any) -> Outlines:
        return [Outline(tensors[0].shape, tensors[0].dtype, self.channels_last)]

    def run(self, *tensors: Any) -> Any:
        grad, mask = tensors
        result = Outline(grad.shape, grad.dtype, self.channels_last).empty(grad)
        _core.apply_mask(_flat(grad, self.channels_last), mask, self.slope, _flat(result, self.channels_last))
        return result

    def saves(self, needs: Sequence[bool]) -> Sequence[bool]:
        return False, True

    def gradients(self, saved: Tensors, wanted: Outlines, *grads: Any) -> Tensors:
        return self(grads[0], saved[1]), None

    def batched(self, count: int, axes: Axes, *tensors: Any) -> tuple[Any, Any]:
        grads = mapped_first(tensors[0], axes[0], count)
        return torch.stack([self.dispatch(each, tensors[1]) for each in grads]), 0


def pack(tensor: Tensor, bits: int) -> tuple[Tensor, Outline]:
    """The keepers of one intermediate tensor share its codes. A compiler merges equal calls by itself."""
    outline = outline_of(tensor)
    operation = Pack(outline.channels_last, bits)
    if torch.compiler.is_compiling() or type(tensor) is not Tensor or tensor.grad_fn is None:
        return operation.compute(tensor.detach()), outline
    state = (
        bits,
        private.version_of(tensor),
        outline,
        tensor.is_cuda and torch.cuda.current_stream(tensor.device),
    )
    known, earlier = _PACKED.get(tensor, (None, None))  # type: ignore[no-untyped-call]
    codes = earlier() if known == state else None
    if codes is None:
        codes = operation.compute(tensor.detach())
        _PACKED[tensor] = state, weakref.ref(codes)
    return codes, outline


def check_first_order() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "a layer has kept its input in few bits, so its gradient cannot be differentiated again; convert "
            "a model that needs create_graph=True with save=None"
        )


def unpack(codes: Tensor, outline: Outline, bits: int, grad: Tensor) -> Tensor:
    check_first_order()
    after = grad if torch.compiler.is_compiling() or type(grad) is not Tensor else codes
    return Unpack(outline, bits).compute(codes, after)  # type: ignore[no-any-return]


class Codes(NamedTuple):
    """A packed tensor, for an operation that can read it so."""

    tensor: Tensor
    bits: int
    channels_last: bool


def as_operand(codes: Tensor, outline: Outline, bits: int) -> Packed[Tensor]:
    """For C, which reads the codes themselves."""
    check_first_order()
    shape, strides, dtype = cast("Recipe", recipe_of(outline))
    return Packed(codes, Coded(STORAGES[bits], dtype, shape, strides), LIBRARY)


def save_mask(output: Tensor, activation: str) -> tuple[Tensor, bool]:
    """With its layout."""
    channels_last = outline_of(output).channels_last
    return SaveMask(channels_last, activation).compute(output.detach()), channels_last
