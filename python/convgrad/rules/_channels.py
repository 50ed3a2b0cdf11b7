"""Rules that keep some channels of grad_output, whose work alone is then done."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from convgrad._arrays.lazy import lazy
from convgrad._torch.edits import Operand
from convgrad._torch.magnitudes import Magnitudes
from convgrad._torch.norm_formulas import sum_dtype
from convgrad._torch.rounding import few_draws
from convgrad._torch.rules import Layer
from convgrad.rules._rule import ALL, Schedule, ScheduledRule


class _Channels(ScheduledRule):
    keep = property(ScheduledRule._get_share, ScheduledRule._set_share)

    def __init__(self, keep: Schedule, gradients: str | Iterable[str] = ALL) -> None:
        super().__init__("keep", 0, keep, gradients)

    def _best(self, scores: Tensor) -> tuple[Tensor, Any]:
        """The choice and its size. A schedule gets a mask, whose shape does not change with it."""
        channels, share = len(scores), self._next_share(scores.device)
        if not (isinstance(share, Tensor) or callable(self.keep)):
            count = max(round(share * channels), 1)
            return scores.topk(count, sorted=False).indices, count
        count = (
            (share * channels).round().clamp(min=1)
            if isinstance(share, Tensor)
            else max(round(share * channels), 1)
        )
        return scores.argsort(descending=True).argsort() < count, count


class TopChannels(_Channels):
    """Keeps the share `keep` of the channels, those with the largest mean magnitude.

    Zhong et al. (2024), "ssProp: Energy-Efficient Training for Convolutional Neural Networks with Scheduled
    Sparse Back Propagation".
    """

    def edit(self, grad_output: Tensor, layer: Layer) -> Operand:
        sizes = Magnitudes("sum", "channel")(grad_output)
        return lazy(grad_output, channels=self._best(sizes)[0])


class RandomChannels(_Channels):
    """Keeps a random share `keep` of the channels. If `unbiased`, it scales them up to stand for all.

    Oktay et al. (2021), "Randomized Automatic Differentiation", on sampling paths without replacement.
    """

    def __init__(
        self,
        keep: Schedule,
        gradients: str | Iterable[str] = ALL,
        *,
        unbiased: bool = True,
        seed: int | None = None,
    ) -> None:
        super().__init__(keep, gradients)
        self.unbiased = unbiased
        self._add_seed(seed)

    def edit(self, grad_output: Tensor, layer: Layer) -> Operand:
        channels = grad_output.shape[1]
        chosen, count = self._best(few_draws(self._next_seed().to(grad_output.device), channels))
        count = count.to(sum_dtype(grad_output)) if isinstance(count, Tensor) else count
        return lazy(grad_output, channels=chosen, scale=channels / count if self.unbiased else None)
