"""The mode that PyTorch is in, as far as it decides a call's way."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from convgrad import _core
from convgrad._torch import private


def are_plain(*tensors: Tensor | None) -> bool:
    """Whether C may work on their memory behind the back of PyTorch's dispatcher."""
    return not is_compiling() and _core.are_plain(*tensors)


def in_transform() -> bool:
    """Whether torch.func or forward-mode differentiation is at work."""
    return private.in_functorch() or private.in_forward_mode()


def have_tangents(*tensors: Tensor | None) -> bool:
    return private.in_forward_mode() and any(
        each is not None and forward_ad.unpack_dual(each).tangent is not None  # type: ignore[no-untyped-call]
        for each in tensors
    )


@private.constant  # where PyTorch 2.11's compiler traces the call, the answer is always yes
def is_exporting() -> bool:
    return torch.compiler.is_exporting()


def records_forward_alone() -> bool:
    """Whether torch.export or torch.jit.trace is at work."""
    return is_exporting() or torch.jit.is_tracing()  # type: ignore[attr-defined,no-untyped-call]


def is_batched(tensor: Tensor) -> bool:
    """Whether it stands for many, as with is_grads_batched, which does without torch.func."""
    return not is_compiling() and private.is_legacy_batched(tensor)


def dispatches_itself(*tensors: Tensor | None) -> bool:
    """Whether one is of a subclass such as DTensor, whose `__torch_dispatch__` knows only PyTorch's
    operators. A tracer's fake tensors come with a dispatch mode, and know convgrad's too."""
    if is_compiling():
        return False
    for tensor in tensors:
        if isinstance(tensor, Tensor) and type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            return not private.dispatch_modes()
    return False


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    device = "cuda" if tensor.is_cuda else "cpu"
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def without_cpu_autocast() -> AbstractContextManager[object]:
    """For torch.convolution, which autocast rounds only on a GPU."""
    return torch.autocast("cpu", enabled=False) if torch.is_autocast_enabled("cpu") else nullcontext()


def widens_group_norm(input: Tensor) -> bool:
    """Whether autocast makes its output float32, as it does for PyTorch's."""
    return input.is_cuda and torch.is_autocast_enabled("cuda")


def rounding(tensor: Tensor, dtype: torch.dtype | None) -> torch.dtype | None:
    """The type that autocast changes the tensor's to, if it does."""
    return None if tensor.dtype in (dtype, torch.float64) or not tensor.is_floating_point() else dtype


def rounded(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    return tensor if rounding(tensor, dtype) is None else tensor.to(dtype)


def need_graph(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False
