"""Opacus's optimizers with less work for the host, and those of grad_sample_mode="one_pass"."""

from typing import Any

import torch
from opacus.optimizers import (
    DistributedDPOptimizer,
    DistributedDPOptimizerFastGradientClipping,
    DPOptimizer,
    DPOptimizerFastGradientClipping,
)

from convgrad._torch import private
from convgrad.opacus._recorder import Recorder


class HooksOptimizer(DPOptimizer):  # type: ignore[misc]
    def scale_grad(self) -> None:
        """For each parameter, Opacus's would count the iterations of all parameters."""
        if self.loss_reduction == "mean":
            count = self.expected_batch_size * self.accumulated_iterations
            private.divide_all([each.grad for each in self.params], count)


class DistributedHooksOptimizer(HooksOptimizer, DistributedDPOptimizer):  # type: ignore[misc]
    pass


class GhostOptimizer(HooksOptimizer, DPOptimizerFastGradientClipping):  # type: ignore[misc]
    def accumulate(self) -> None:
        """Opacus's takes a deep copy, which is several times as slow."""
        for each in self.params:
            gradient = each.grad.detach()
            each.summed_grad = (
                gradient.clone() if each.summed_grad is None else each.summed_grad.add_(gradient)
            )


class DistributedGhostOptimizer(GhostOptimizer, DistributedDPOptimizerFastGradientClipping):  # type: ignore[misc]
    pass


FASTER = {
    DPOptimizer: HooksOptimizer,
    DistributedDPOptimizer: DistributedHooksOptimizer,
    DPOptimizerFastGradientClipping: GhostOptimizer,
    DistributedDPOptimizerFastGradientClipping: DistributedGhostOptimizer,
}


class OnePassOptimizer(HooksOptimizer):
    """It takes the clipped sums from the recorder. The noise and the rest of a step are as Opacus's."""

    recorder: Recorder
    accumulated_iterations = 1

    @property
    def grad_samples(self) -> Any:
        """None are kept. A step only asks whether there would be any."""
        return self.params

    def clip_and_accumulate(self) -> None:
        self.recorder.clip()
        if not self.recorder.batches:
            raise ValueError("there has been no backward pass since the last step or zero_grad()")
        parameters = self.params
        if not all(each in self.recorder.trainable for each in parameters):
            raise ValueError("the optimizer has a parameter that is not the model's, so it cannot be clipped")
        for parameter in parameters:
            total = self.recorder.sums.get(parameter)
            if total is None:
                total = torch.zeros_like(parameter)
            elif (total.stride(), total.dtype) != (parameter.stride(), parameter.dtype):
                total = torch.empty_like(parameter).copy_(total)  # as fused optimizers need it
            earlier = getattr(parameter, "summed_grad", None)
            parameter.summed_grad = total if earlier is None else earlier.add_(total)
        self.accumulated_iterations = self.recorder.batches
        self.recorder.clear()

    def add_noise(self) -> None:
        """It draws what Opacus would, in fewer launches."""
        parameters, spread = self.params, self.noise_multiplier * self.max_grad_norm
        sums = [each.summed_grad for each in parameters]
        if any(hasattr(each, "has_had_step") for each in sums):
            raise ValueError("these gradients have had their step; call optimizer.zero_grad() after each")
        if self.secure_mode or spread == 0 or getattr(self, "rank", 0) > 0:
            super().add_noise()
        else:
            noises = [
                torch.empty_like(each, memory_format=torch.contiguous_format).normal_(
                    0, spread, generator=self.generator
                )
                for each in sums
            ]
            for parameter, gradient in zip(parameters, private.add_all(sums, noises), strict=True):
                parameter.grad = gradient
        for each in sums:
            each.has_had_step = True

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.recorder.clear()
        super().zero_grad(set_to_none)


class DistributedOnePassOptimizer(OnePassOptimizer, DistributedDPOptimizer):  # type: ignore[misc]
    pass
