"""What a user of plain PyTorch would write in place of convgrad's rules and of `save`."""

from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from convgrad.rules import Quantize, TopChannels

KEEP = 0.25
RULES: dict[str, Callable[[], nn.Module]] = {
    "int8": partial(Quantize, "int8"),
    "top": partial(TopChannels, KEEP),
}
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)

Gradients = Callable[[Tensor, Tensor], list[Tensor | None]]  # from grad_output and the weight


def _int8(gradients: Gradients, grad: Tensor, weight: Tensor, slices: bool) -> Any:
    """It stays in the gradient's type. In 16 bits that is a little biased, but moves the fewest bytes."""
    step = torch.linalg.vector_norm(grad, torch.inf).div(127).clamp(min=torch.finfo(grad.dtype).tiny)
    return gradients(torch.rand_like(grad).addcdiv_(grad, step).floor_().mul_(step), weight)


def _top(gradients: Gradients, grad: Tensor, weight: Tensor, slices: bool) -> Any:
    sizes = torch.linalg.vector_norm(grad, 1, [0, *range(2, grad.ndim)], dtype=torch.float32)
    kept = sizes.topk(max(round(KEEP * len(sizes)), 1), sorted=False).indices
    if not slices:
        mask = grad.new_zeros(len(sizes)).index_fill_(0, kept, 1)
        return gradients(grad * mask.view(-1, *[1] * (grad.ndim - 2)), weight)
    dx, *rows = gradients(grad[:, kept], weight[kept])
    return dx, *[
        None if each is None else each.new_zeros(len(sizes), *each.shape[1:]).index_copy_(0, kept, each)
        for each in rows
    ]


class _Edited(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Any, settings: Any, rule: str) -> Tensor:
        ctx.settings, ctx.rule = settings, rule
        ctx.save_for_backward(input, weight)
        return torch.convolution(input, weight, bias, *settings)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (input, whole), (*_, transposed, _, groups) = ctx.saved_tensors, ctx.settings

        def gradients(grad: Tensor, weight: Tensor) -> Any:
            mask = list(ctx.needs_input_grad[:3])
            return torch.ops.aten.convolution_backward(
                grad, input, weight, grad.shape[1:2], *ctx.settings, mask
            )

        edit = _int8 if ctx.rule == "int8" else _top
        return *edit(gradients, grad, whole, groups == 1 and not transposed), None, None


def _edited_forward(layer: Any, input: Tensor) -> Any:
    device = input.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else input.dtype
    operands = [None if each is None else each.to(dtype) for each in (input, layer.weight, layer.bias)]
    settings = (
        layer.stride,
        layer.padding,
        layer.dilation,
        layer.transposed,
        layer.output_padding,
        layer.groups,
    )
    return _Edited.apply(*operands, settings, layer.hand_written_rule)


def write_rule_by_hand(model: nn.Module, rule: str) -> None:
    for name, layer in model.named_modules():
        if isinstance(layer, _CONVOLUTIONS):
            if (
                type(layer) not in _CONVOLUTIONS
                or isinstance(layer.padding, str)
                or layer.padding_mode != "zeros"
            ):
                raise ValueError(
                    f"the hand-written rules serve only PyTorch's plain convolutions, and not {name}"
                )
            vars(layer).update(hand_written_rule=rule, forward=MethodType(_edited_forward, layer))


def _is_block(module: nn.Module) -> bool:
    return sum(isinstance(each, _CONVOLUTIONS) for each in module.modules()) > 1


def _checkpointed_forward(block: nn.Module, *arguments: Any, **keywords: Any) -> Any:
    return checkpoint(partial(type(block).forward, block), *arguments, use_reentrant=False, **keywords)


def checkpoint_blocks(model: nn.Module) -> None:
    """Each of the smallest modules that have several convolutions, and that can be called."""

    def blocks(module: nn.Module) -> list[nn.Module]:
        inner = [block for child in module.children() if _is_block(child) for block in blocks(child)]
        return inner or ([] if isinstance(module, nn.ModuleList | nn.ModuleDict) else [module])

    for block in blocks(model):
        vars(block)["forward"] = MethodType(_checkpointed_forward, block)
