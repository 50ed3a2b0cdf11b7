"""Collects the layers' shares during the backward pass, and has them clipped a batch at a time."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from convgrad._torch import private
from convgrad._torch.graph import Use, use_of
from convgrad.opacus._clipping import clipped_sums
from convgrad.opacus._shares import Share, Target


@dataclass(eq=False)
class Batch:
    """What one forward pass is given."""

    samples: int
    copies: int
    is_clipped: bool = False

    def leads(self, value: object) -> bool:
        """Whether it is a tensor with a row for each copy of each sample."""
        return isinstance(value, Tensor) and value.ndim > 0 and value.size(0) == self.samples * self.copies


class Recorder:
    """The layers run on detached parameters, so `anchor` is what gives their outputs a graph.

    `batch` is the latest forward pass's. A backward pass makes its own the `recorded` one, and adds `shares`.
    The next forward pass or step clips those into `sums`.
    """

    def __init__(self, by_mean: bool) -> None:
        self.by_mean = by_mean
        self.anchor = torch.zeros((), requires_grad=True)
        self.trainable: dict[Tensor, Target] = {}
        self.optimizer: Any = None
        self.accumulates = True
        self.is_paused = False
        self.probe: Callable[[str, Tensor], None] | None = None  # is shown the gradients in its place
        self.batch: Batch | None = None
        self.clear()

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the model, such as one for an average of its weights, is not trained."""
        return vars(self) | {"optimizer": None, "recorded": None, "shares": [], "sums": {}, "batches": 0}

    def clear(self) -> None:
        self.recorded: Batch | None = None
        self.shares: list[Share] = []
        self.sums: dict[Tensor, Tensor] = {}
        self.batches = 0  # in those sums

    def begin(self, batch: Batch) -> None:
        self.clip()
        self.batch = batch

    def clip(self) -> None:
        batch, shares = self.recorded, self.shares
        if batch is None:
            return
        self.recorded, self.shares = None, []
        batch.is_clipped = True
        scale, wanted = batch.samples if self.by_mean else 1, set(self.optimizer.params)
        with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            bound = self.optimizer.max_grad_norm
            for parameter, part in clipped_sums(shares, wanted, batch.samples, scale, bound):
                self.sums[parameter] = self.sums[parameter] + part if parameter in self.sums else part
        self.batches += 1
        self.batch = None


class Call:
    """One call of a layer. `tensors` are its weights and biases."""

    def __init__(self, recorder: Recorder, name: str, tensors: Sequence[Tensor | None]) -> None:
        if recorder.batch is None:
            raise RuntimeError(f"{name} was called by itself; call the model, so that its samples are known")
        self.recorder, self.name, self.batch = recorder, name, recorder.batch
        self.targets = [
            None
            if each is None or not each.requires_grad
            else recorder.trainable.get(each) or self._computed(each)
            for each in tensors
        ]

    def _computed(self, tensor: Tensor) -> Target:
        target = Target(tensor)
        if not all(each in self.recorder.trainable for each in target.parameters):
            raise ValueError(f"a weight of {self.name} is computed from more than the model's parameters")
        return target

    def check_rows(self, tensor: Tensor) -> None:
        if not self.batch.leads(tensor):
            raise ValueError(
                f"{self.name} works on a tensor of shape {tuple(tensor.shape)}, but clipping needs the "
                f"{self.batch.samples} samples of the model's input along its first axis"
            )

    def is_recorded(self, ctx: Any, grad: Tensor) -> bool:
        """In the backward pass of an autograd function whose first tensor is the anchor: whether to `add`."""
        recorder = self.recorder
        if torch.is_grad_enabled():
            raise RuntimeError(
                "grad_sample_mode='one_pass' cannot clip the terms that create_graph=True leads to"
            )
        if not private.wants_every_gradient() and use_of(ctx.next_functions[0][0]) is Use.DROPPED:
            return False
        if recorder.probe:
            recorder.probe(self.name, grad)
            return False
        if recorder.optimizer is None:
            raise RuntimeError(
                "a copy of a private model has no optimizer; to train it, call to_standard_module()"
            )
        if self.batch.is_clipped:
            raise RuntimeError("this batch has been clipped already, so it cannot have another backward pass")
        if recorder.recorded not in (None, self.batch):
            raise ValueError(
                "two forward passes lead to this gradient, and clipping cannot tell whether they hold the "
                "same samples; join them into one batch, or for copies of each sample, use copies="
            )
        if recorder.batches and not recorder.accumulates:
            raise ValueError(
                "Poisson sampling allows one batch for each optimizer.step(); split a large one with "
                "Opacus's BatchMemoryManager"
            )
        recorder.recorded = self.batch
        return self.batch.samples > 0

    def add(self, shares: Iterable[Share]) -> None:
        self.recorder.shares.extend(shares)
