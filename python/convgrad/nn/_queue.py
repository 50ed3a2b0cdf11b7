"""Weight gradients that are put off until the caller asks for them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from convgrad._torch import edits
from convgrad._torch.conv import WEIGHT, layer_gradients
from convgrad._torch.geometry import Geometry
from convgrad._torch.outline import outline_of
from convgrad._torch.private import version_of
from convgrad._torch.rules import GradOutput

SHARDED = (
    "queue is given, but FSDP shards the weight: it reduces the gradients in the backward pass, and would "
    "never see those that are put off"
)


class Job:
    """One layer's share of its weight's gradient, from one backward pass.

    It goes to `leaves`, the weight or what that was computed from. With `whole` there are no others. Its
    operands may be copies of `originals`, which must not be written to either.
    """

    def __init__(
        self,
        weight: Tensor,
        leaves: Sequence[Tensor],
        whole: bool,
        geometry: Geometry,
        input: Tensor,
        grad_output: GradOutput,
        originals: Sequence[Tensor],
    ) -> None:
        self.weight, self.leaves, self.whole = weight, leaves, whole
        self.geometry, self.input, self.grad_output = geometry, input, grad_output
        edited = grad_output.shared.get(WEIGHT, grad_output.given[WEIGHT])
        self._reads = [input, *edits.tensors_of(edited)]
        self._watched = [*self._reads, *originals]
        self._versions = self._current_versions()
        self._ready = torch.cuda.current_stream(input.device).record_event() if input.is_cuda else None

    def _current_versions(self) -> list[int]:
        return [version_of(each) for each in self._watched if not each.is_inference()]

    def check(self) -> None:
        if (
            type(self.weight) in (Tensor, torch.nn.Parameter)
            and self.weight.numel()
            and not self.weight.untyped_storage().size()
        ):
            raise ValueError(SHARDED)
        if self._versions != self._current_versions():
            raise RuntimeError(
                "the input or grad_output of a queued weight gradient has been modified in place since the "
                f"backward pass; the weight has shape {tuple(self.weight.shape)}"
            )

    def gradient(self) -> Tensor:
        if self._ready is not None:  # the current stream need not be the backward pass's
            stream = torch.cuda.current_stream(self.input.device)
            stream.wait_event(self._ready)
            for tensor in self._reads:
                if tensor.is_cuda:
                    tensor.record_stream(stream)
        wanted = (None, outline_of(self.weight), None, None)
        with torch.no_grad():
            return layer_gradients(self.geometry, self.input, None, self.grad_output, wanted)[WEIGHT]  # type: ignore[return-value]


@contextmanager
def _unfrozen(jobs: Sequence[Job]) -> Iterator[None]:
    """A weight that was frozen after the backward pass would already have had its gradient."""
    frozen = [leaf for job in jobs for leaf in job.leaves if not leaf.requires_grad]
    for leaf in frozen:
        leaf.requires_grad = True
    try:
        yield
    finally:
        for leaf in frozen:
            leaf.requires_grad = False


class WeightGradientQueue:
    """Given to a convolution as `queue=`, it takes the weight gradient out of the backward pass.

    The queue holds each layer's input and grad_output until `run`. A copy or a pickle of it is empty, and
    since nobody may know of that one, it puts nothing off until one of its methods has been called.
    """

    def __init__(self) -> None:
        self._jobs: list[Job] = []
        self._attended = True
        self._includes_weights = False

    def __len__(self) -> int:
        return len(self._jobs)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (), {"_attended": False}

    @contextmanager
    def including_weights(self) -> Iterator[None]:
        """Within it, a backward pass also queues the shares of the weights that it does not ask for.

        It is for a pipeline stage that calls `torch.autograd.grad(loss, input)`.
        """
        before, self._includes_weights, self._attended = self._includes_weights, True, True
        try:
            yield
        finally:
            self._includes_weights = before

    def take(self) -> "WeightGradientQueue":
        """Moves all that is waiting to a new queue, such as one for each microbatch."""
        taken = WeightGradientQueue()
        taken._jobs, self._jobs, self._attended = self._jobs, [], True
        return taken

    def run(self) -> None:
        """Computes the waiting gradients on the current stream, and has autograd add them to `.grad`.

        If one raises, as its rule may, those before it are added, and it stays in the queue with the rest.
        """
        for job in self._jobs:
            job.check()
        self._attended = True
        # Weight gradients that go to the same leaves are added up first, so that each hook runs once.
        passes: dict[tuple[int, ...], tuple[Any, list[Tensor], list[Tensor]]] = {}
        with _unfrozen(self._jobs):
            try:
                while self._jobs:
                    gradient, job = self._jobs[0].gradient(), self._jobs.pop(0)
                    leaves = None if job.whole else job.leaves
                    _, weights, gradients = passes.setdefault(tuple(map(id, leaves or ())), (leaves, [], []))
                    weights.append(job.weight)
                    gradients.append(gradient)
            finally:
                for leaves, weights, gradients in passes.values():
                    # A parametrization's graph may serve another backward pass's job. It goes with the last
                    # one.
                    torch.autograd.backward(weights, gradients, retain_graph=True, inputs=leaves)


def check_queue(queue: object) -> None:
    if queue is not None and not isinstance(queue, WeightGradientQueue):
        raise TypeError(f"queue has type {type(queue).__name__}, but should be a WeightGradientQueue")
