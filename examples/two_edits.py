"""Different edits for grad_input and grad_weight: two rules, beside the autograd.Function they replace."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional, grad

import convgrad as cg
import convgrad.nn


def mean(dy: Tensor) -> Tensor:
    return dy.mean((0, 2, 3), keepdim=True)


def norm(dy: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(dy, dim=(0, 2, 3), keepdim=True)
    return norms + 1e-12


class ByHand(torch.autograd.Function):
    """It builds both edited copies of grad_output."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return functional.conv2d(x, weight, padding=1)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        dx = grad.conv2d_input(x.shape, weight, dy - mean(dy), padding=1)  # type: ignore[no-untyped-call]
        return dx, grad.conv2d_weight(x, weight.shape, dy / norm(dy), padding=1)  # type: ignore[no-untyped-call]


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    layer = convgrad.nn.Conv2d(32, 32, 3, padding=1, bias=False, device=device)
    layer.input_rule = lambda dy: cg.lazy(dy, shift=-mean(dy))  # earlier layers get a centred gradient
    layer.weight_rule = lambda dy: cg.lazy(dy, scale=1 / norm(dy))  # every filter learns equally fast

    x = torch.randn(4, 32, 16, 16, device=device, requires_grad=True)
    dy = torch.rand_like(x)
    ours = torch.autograd.grad(layer(x), (x, layer.weight), dy)
    by_hand = torch.autograd.grad(ByHand.apply(x, layer.weight), (x, layer.weight), dy)
    for name, one, other in zip(("grad_input", "grad_weight"), ours, by_hand, strict=True):
        print(f"{name} differs from the hand-written one by {(one - other).norm() / other.norm():.1e}")


if __name__ == "__main__":
    main()
