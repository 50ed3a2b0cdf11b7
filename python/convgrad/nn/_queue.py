"""Weight gradients that are put off until the caller asks for them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from convgrad._ops import conv, passes
from convgrad._ops.autograd import Call, gradients_of, wants_every_gradient
from convgrad._ops.layer import Layer
from convgrad._ops.passes import INPUT, OUTPUT, WEIGHT
from convgrad._ops.rules import Rules, edited
from convgrad._ops.tensors import (
    are_plain,
    autocast_dtype,
    check_tensor,
    in_transform,
    need_graph,
    outline_of,
    rounded,
)

SHARDED = (
    "queue is given, but FSDP shards the weight: it reduces the gradients in the backward pass, and would "
    "never see those that are put off"
)


class _Job(NamedTuple):
    weight: Tensor
    layer: Layer
    rules: Rules | None
    input: Tensor
    grad_output: Tensor
    versions: tuple[int, int]
    certain: bool  # whether its backward pass wanted every gradient

    def check(self) -> None:
        if are_plain(self.weight) and self.weight.numel() and not self.weight.untyped_storage().size():
            raise ValueError(SHARDED)
        if self.versions != (self.input._version, self.grad_output._version):
            raise RuntimeError(
                "the input or grad_output of a queued weight gradient has been modified in place since the "
                f"backward pass; the weight has shape {tuple(self.weight.shape)}"
            )

    def gradient(self) -> Tensor:
        operands = (self.input, None, edited(self.rules, WEIGHT, self.grad_output), None)
        function = passes.run if are_plain(self.input, self.grad_output) else passes.dispatch
        return function(WEIGHT, operands, self.layer, outline_of(self.weight))


def _leaves(weight: Tensor) -> set[int]:
    """Identifies the parameters behind it, as a parametrized weight is a new tensor in each forward pass."""
    if weight.grad_fn is None:
        return {id(weight)}
    seen: set[Any] = set()
    nodes = {weight.grad_fn}
    while nodes:
        seen |= nodes
        nodes = {each for node in nodes for each, _ in node.next_functions if each is not None} - seen
    return {id(node.variable) for node in seen if hasattr(node, "variable")}


def _due(jobs: list[_Job]) -> list[_Job]:
    """A pass for chosen tensors cannot tell whether it is meant for the weights too: a pipeline stage's is,
    an adversarial example's is not. It counts for the weights that no plain backward pass has reached."""
    if len({job.certain for job in jobs}) < 2:
        return jobs
    reached = set().union(*(_leaves(job.weight) for job in jobs if job.certain))
    return [job for job in jobs if job.certain or reached.isdisjoint(_leaves(job.weight))]


def _link_to_weight(input: Tensor, weight: Tensor, grad: Tensor, layer: Layer, rules: Rules | None) -> Any:
    """Zeros to add to the input's gradient, which give it the derivative that a detached weight has lost."""
    zeros = (weight - weight.detach()).to(grad.dtype)
    call = Call(OUTPUT, layer, outline_of(grad), rules)
    return gradients_of(call, (None, zeros, None, None), grad, [outline_of(input)])[INPUT]


class _Enqueue(torch.autograd.Function):
    """Hands on a convolution's output, and queues a job when its gradient comes back.

    The weight is no input of this node, so its hooks stay silent until the job runs. `anchor` makes the
    output require a gradient in its stead.
    """

    @staticmethod
    def forward(ctx: Any, output: Tensor, input: Tensor, anchor: Tensor, job: tuple[Any, ...]) -> Tensor:
        ctx.mark_dirty(output)  # otherwise it would count as a view, which an in-place ReLU may not write
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(input)
        ctx.job = job
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None, None
        queue, weight, layer, rules = ctx.job
        (input,) = ctx.saved_tensors
        certain, create_graph = wants_every_gradient(), torch.is_grad_enabled()
        if certain or not create_graph:  # what is left is the first step to a higher derivative
            versions = input._version, grad._version
            queue._jobs.append(_Job(weight, layer, rules, input.detach(), grad.detach(), versions, certain))
        linked = create_graph and ctx.needs_input_grad[1]
        return grad, _link_to_weight(input, weight, grad, layer, rules) if linked else None, None, None


class WeightGradientQueue:
    """Given to a convolution as `queue=`, it takes the weight gradient out of the backward pass.

    The queue holds each layer's input and grad_output until `run`. A copy or a pickle of it is empty.
    """

    def __init__(self) -> None:
        self._jobs: list[_Job] = []

    def __len__(self) -> int:
        return len(_due(self._jobs))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def take(self) -> "WeightGradientQueue":
        """Moves all that is waiting to a new queue, such as one for each microbatch."""
        taken = WeightGradientQueue()
        taken._jobs, self._jobs = self._jobs, []
        return taken

    def run(self) -> None:
        """Computes the waiting gradients and hands them to autograd, which adds them to `.grad`."""
        jobs = _due(self._jobs)
        for job in jobs:
            job.check()
        with torch.no_grad():
            gradients = [job.gradient() for job in jobs]
        weights = [job.weight for job in jobs]
        del jobs
        self._jobs = []
        if weights:
            torch.autograd.backward(weights, gradients)

    def _conv(
        self, input: Tensor, weight: Tensor, bias: Tensor | None, layer: Layer, rules: Rules | None
    ) -> Tensor:
        if not need_graph(weight):
            return conv.conv(input, weight, bias, layer, rules)
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._conv)(input, weight, bias, layer, rules)  # type: ignore[no-any-return,no-untyped-call]
        if in_transform():
            raise ValueError("queue is given, but torch.func and forward-mode gradients cannot be put off")
        check_tensor("input", input)
        if not conv.has_batch("input", input.shape, layer):
            return self._conv(input.unsqueeze(0), weight, bias, layer, rules).squeeze(0)
        input = rounded(input, autocast_dtype(input))
        output = conv.conv(input, weight.detach(), bias, layer, rules)
        anchor = output.new_empty(0).requires_grad_()
        return _Enqueue.apply(output, input, anchor, (self, weight, layer, rules))  # type: ignore[no-any-return]


def check_queue(queue: object) -> None:
    if queue is not None and not isinstance(queue, WeightGradientQueue):
        raise TypeError(f"queue has type {type(queue).__name__}, but should be a WeightGradientQueue")
