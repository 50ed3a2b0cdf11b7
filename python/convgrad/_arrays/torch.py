"""PyTorch tensors."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.backends import cudnn
from torch.utils import dlpack

from convgrad import _core
from convgrad._arrays.libraries import Library

_DTYPES = (
    "float32",
    "float64",
    "bfloat16",
    "float16",
    "int32",
    "int64",
    "bool",
)  # in cg_dtype's order, from 1


def _empty(device: Any, shape: Any, strides: Any, dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


# What the extension calls for plain tensors, in place of the methods below.
PLAIN_TYPES: dict[str, object] = {"tensor": Tensor, "parameter": torch.nn.Parameter}
_core.use_torch(
    {
        "dtypes": (None, *(getattr(torch, name) for name in _DTYPES)),
        "is_neg": Tensor.is_neg,
        "is_inference": Tensor.is_inference,
        "empty_on_cpu": partial(_empty, "cpu"),
        "empty_on_gpu": lambda gpu, recipe: _empty(gpu, *recipe),
        **PLAIN_TYPES,
    }
)


class PyTorch(Library):
    name = "PyTorch"

    def __init__(self) -> None:
        """The layers put faster readers of cuDNN's switches in the place of these."""
        # Reading the older flag raises once the newer settings tell convolutions and RNNs apart.
        self.precision: Callable[[], Any] = partial(getattr, cudnn.conv, "fp32_precision")  # type: ignore[attr-defined]
        self.deterministic: Callable[[], bool] = partial(getattr, cudnn, "deterministic")
        self.benchmark: Callable[[], bool] = partial(getattr, cudnn, "benchmark")
        self.enabled: Callable[[], bool] = partial(getattr, cudnn, "enabled")

    def allows_tf32(self) -> bool:
        return bool(self.precision() == "tf32")

    def accepts(self, array_type: Any) -> bool:
        return array_type.__torch_dispatch__ is Tensor.__torch_dispatch__

    def readable(self, array: Tensor) -> Tensor:
        return array.detach().resolve_neg() if array.is_neg() else array

    def writable(self, out: Tensor) -> Tensor:
        if out.is_neg():
            raise ValueError("out is a negated view, but should be a plain tensor")
        if out.is_inference() and not torch.is_inference_mode_enabled():
            raise ValueError("out is an inference tensor, which is read-only outside torch.inference_mode()")
        return out

    def written(self, out: Tensor) -> None:
        if not out.is_inference():
            torch.autograd.graph.increment_version(out)

    def capsule(self, array: Tensor) -> object:
        return dlpack.to_dlpack(array.detach())  # type: ignore[attr-defined]

    def on_host(self, array: Tensor) -> bool:
        return array.is_cpu

    def stream(self, like: Tensor) -> int:
        return int(torch.cuda.current_stream(like.device).cuda_stream)

    def defaults(self, like: Tensor) -> tuple[bool, bool, bool, bool, int]:
        deterministic = torch.are_deterministic_algorithms_enabled()
        if like.is_cpu:  # as in PyTorch, the cuDNN flags leave the CPU alone
            return False, deterministic, False, False, torch.get_num_threads()
        return (
            self.allows_tf32(),
            deterministic or self.deterministic(),
            self.benchmark(),
            not self.enabled(),
            0,
        )

    def dtype_name(self, dtype: Any) -> str:
        if not isinstance(dtype, torch.dtype | str):
            raise TypeError("dtype should be a torch.dtype, such as torch.float32, for PyTorch tensors")
        return str(dtype).removeprefix("torch.")

    def empty(self, like: Tensor, shape: tuple[int, ...], strides: tuple[int, ...], dtype: str) -> Tensor:
        return like.new_empty_strided(shape, strides, dtype=getattr(torch, dtype))

    def vector(self, like: Tensor, values: list[int], dtype: str) -> Tensor:
        host = torch.tensor(values, dtype=getattr(torch, dtype), device="cpu")
        if like.is_cpu:
            return host
        if not torch.cuda.is_current_stream_capturing():
            return host.pin_memory().to(like.device, non_blocking=True)
        # A captured copy would read host memory that is gone at replay. A fill carries its value along.
        vector = torch.zeros_like(host, device=like.device)
        for position, value in enumerate(values):
            if value:
                vector[position].fill_(value)
        return vector

    def positions(self, mask: Tensor) -> Tensor:
        return mask.nonzero().flatten()


LIBRARY = PyTorch()
