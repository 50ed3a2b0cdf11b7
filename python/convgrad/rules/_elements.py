"""Rules that round each element of grad_output, from one statistic of it."""

import math
from collections.abc import Iterable
from statistics import NormalDist
from typing import Any

from torch import Tensor

from convgrad._arrays.lazy import grid_name, lazy
from convgrad._arrays.magnitudes import SCOPES, number_of
from convgrad._torch import private
from convgrad._torch.edits import Operand
from convgrad._torch.magnitudes import Magnitudes
from convgrad._torch.rounding import FORMATS
from convgrad._torch.rules import Layer
from convgrad.rules._rule import ALL, Rule, Schedule, ScheduledRule

_MOST_SPARSITY = 1 - 2**-20


def _threshold_for(sparsity: Any, stochastic: bool) -> Any:
    """In deviations: the one that leaves this share of zeros in normal data.

    A stochastic threshold t leaves erf(t / sqrt 2) - sqrt(2 / pi) (1 - exp(-t^2 / 2)) / t. The fraction below
    inverts that to within 0.01 of the share.
    """
    if not (stochastic or isinstance(sparsity, Tensor)):
        return _quantile(sparsity)
    sparsity = sparsity * _MOST_SPARSITY
    if stochastic:
        return sparsity * (2.507 + sparsity * (0.73 * sparsity - 2.439)) / (1 - sparsity)
    return sparsity.erfinv() * math.sqrt(2)


@private.constant
def _quantile(share: float) -> float:
    return NormalDist().inv_cdf((1 + share * _MOST_SPARSITY) / 2)


class Prune(ScheduledRule):
    """Makes about the share `sparsity` of the elements zero. A magnitude below a threshold becomes the
    threshold or zero at random, so that its mean stays; or always zero, if not `unbiased`.

    Ye et al. (2020), "Accelerating CNN Training by Pruning Activation Gradients". As there, the elements are
    taken to be normal, with a deviation of sqrt(pi / 2) times their mean magnitude.
    """

    sparsity = property(ScheduledRule._get_share, ScheduledRule._set_share)

    def __init__(
        self,
        sparsity: Schedule,
        gradients: str | Iterable[str] = ALL,
        *,
        unbiased: bool = True,
        seed: int | None = None,
    ) -> None:
        super().__init__("sparsity", 1, sparsity, gradients)
        self.unbiased = unbiased
        self._add_seed(seed)

    def edit(self, grad_output: Tensor, layer: Layer) -> Operand:
        total = Magnitudes("sum", "tensor")(grad_output).reshape(())
        deviations = _threshold_for(self._next_share(grad_output.device), self.unbiased)
        threshold = total * (deviations * math.sqrt(math.pi / 2) / grad_output.numel())
        threshold = threshold.nan_to_num(
            posinf=0
        )  # an overflow must reach the weights, for a loss scaler to see
        return lazy(grad_output, threshold=threshold, seed=self._next_seed() if self.unbiased else None)


class Quantize(Rule):
    """Rounds to a grid whose largest value is the largest magnitude: of the whole tensor, or `per` "sample"
    or "channel". It rounds at random, or to the nearest value if not `unbiased`.

    Zhu et al. (2020), "Towards Unified INT8 Training for Convolutional Neural Network", without their
    clipping; for "log4", Chmiel et al. (2023), "Accurate Neural Training with 4-bit Matrix Multiplications at
    Standard Formats".
    """

    def __init__(
        self,
        grid: str,
        gradients: str | Iterable[str] = ALL,
        *,
        per: str = "tensor",
        unbiased: bool = True,
        seed: int | None = None,
    ) -> None:
        super().__init__(gradients)
        number_of("per", per, SCOPES)
        self.grid, self.per, self.unbiased = grid_name(grid), per, unbiased
        self._add_seed(seed)

    def edit(self, grad_output: Tensor, layer: Layer) -> Operand:
        shape = [-1 if axis == SCOPES[self.per] - 1 else 1 for axis in range(grad_output.ndim)]
        largest = Magnitudes("max", self.per)(grad_output).reshape(shape)
        seed = self._next_seed() if self.unbiased else None
        return lazy(grad_output, grid=self.grid, step=largest / FORMATS[self.grid][2], seed=seed)

    def extra_repr(self) -> str:
        return f"{self.grid!r}, per={self.per!r}"
