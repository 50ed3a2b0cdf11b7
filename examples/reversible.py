"""Reversible 3D blocks that store no activations, and their peak memory beside autograd's.

A block maps (a, b) to (b, a + conv(relu(b))). The backward pass undoes the blocks one by one, in place, so
its memory does not grow with their number.
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import convgrad as cg
from convgrad.bench.cpu import CpuTimer
from convgrad.bench.gpu import GpuTimer


class Reversible(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor) -> Tensor:
        y = x.clone()
        a, b = y.chunk(2, 1)
        for weight in weights:
            cg.conv(cg.lazy(b, activation="relu"), weight, padding=1, out=a, accumulate=True)
            a, b = b, a
        ctx.save_for_backward(y, weights)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor]:
        y, weights = ctx.saved_tensors
        dx, dweights = dy.clone(), torch.empty_like(weights)
        halves, gradients = y.clone().chunk(2, 1), dx.chunk(2, 1)
        for index in reversed(range(len(weights))):
            weight, changed, kept = weights[index], index % 2, 1 - index % 2
            b, da = halves[kept], gradients[changed]
            relu = cg.lazy(b, activation="relu")
            cg.conv(relu, -weight, padding=1, out=halves[changed], accumulate=True)  # undoes the block
            cg.conv_weight(relu, weight.shape, da, padding=1, out=dweights[index])
            gradients[kept].add_(cg.conv_input(b.shape, weight, da, padding=1, relu_output=b))
        return dx, dweights


def with_autograd(x: Tensor, weights: Tensor) -> Tensor:
    a, b = x.chunk(2, 1)
    for weight in weights:
        a, b = b, a + torch.nn.functional.conv3d(b.relu(), weight, padding=1)
    return torch.cat([b, a] if len(weights) % 2 else [a, b], 1)


def gradients(blocks: Callable[..., Tensor], x: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
    return torch.autograd.grad(blocks(x, weights).square().sum(), (x, weights))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--blocks", type=int, nargs="+", default=[8, 32])
    parser.add_argument("--size", type=int, default=32, help="of the volume")
    args = parser.parse_args()

    machine = CpuTimer() if args.device == "cpu" else GpuTimer()
    torch.manual_seed(0)
    x = torch.randn(1, 32, *[args.size] * 3, device=args.device, requires_grad=True)
    for count in args.blocks:
        weights = (0.01 * torch.randn(count, 16, 16, 3, 3, 3, device=args.device)).requires_grad_()
        steps = [partial(gradients, blocks, x, weights) for blocks in (Reversible.apply, with_autograd)]
        error = max(
            float((one - other).norm() / other.norm())
            for one, other in zip(steps[0](), steps[1](), strict=True)
        )
        ours, autograd = (machine.scratch(step) / 2**20 for step in steps)
        print(
            f"{count:3} blocks: peak {ours:.1f} MiB, with autograd {autograd:.1f} MiB; "
            f"gradients differ by {error:.1e}"
        )


if __name__ == "__main__":
    main()
