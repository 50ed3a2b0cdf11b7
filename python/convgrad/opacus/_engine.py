"""Opacus's engine and criterion for grad_sample_mode="one_pass"."""

import copy
import operator
from collections.abc import Sequence
from typing import Any

import opacus
from torch import Tensor, nn

from convgrad.opacus._module import OnePassModule
from convgrad.opacus._optimizers import FASTER, DistributedOnePassOptimizer, OnePassOptimizer

ONE_PASS = "one_pass"


class Criterion(nn.Module):
    """PyTorch's mean over classes with weights, or over targets that are not ignored, would let one sample
    change the size of all others' gradients. So each sample gets a mean of its own."""

    def __init__(self, criterion: Any, loss_reduction: str, copies: int) -> None:
        super().__init__()
        reduction = getattr(criterion, "reduction", None)
        if reduction in ("mean", "sum") and reduction != loss_reduction:
            raise ValueError(
                f"the criterion's reduction is {reduction!r}, but loss_reduction is {loss_reduction!r}"
            )
        if isinstance(criterion, nn.CrossEntropyLoss | nn.NLLLoss):
            criterion = copy.deepcopy(criterion)
            criterion.reduction = "none"
        self.criterion, self.reduction, self.copies = criterion, loss_reduction, copies

    def forward(
        self, input: Any, *arguments: Any, shape: Sequence[int] | None = None, **keywords: Any
    ) -> Tensor:
        """`shape` is that of the logits before their samples and positions were joined, as in Opacus."""
        targets = [*([keywords.pop("target")] if "target" in keywords else []), *arguments]
        if self.copies > 1 and targets and len(targets[0]) * self.copies == len(input):
            targets[0] = targets[0].repeat_interleave(self.copies, 0)
        losses: Tensor = self.criterion(input, *targets, **keywords)
        if self.reduction == "sum" or losses.numel() == 0:
            return losses.sum()
        ignored = getattr(self.criterion, "ignore_index", None)
        if ignored is not None and losses.ndim and not targets[0].is_floating_point():
            rows = shape[0] if shape else len(losses)
            counts = (targets[0] != ignored).reshape(rows, -1).sum(1)
            losses = losses.reshape(rows, -1).sum(1) / counts.clamp(min=1)
        return losses.mean()


def _check_untied(model: nn.Module) -> None:
    """Opacus's own samplers would let the bias's gradient overwrite the weight's."""
    for name, each in model.named_modules():
        bias, sampler = getattr(each, "bias", None), opacus.GradSampleModule.GRAD_SAMPLERS.get(type(each))
        is_tied = isinstance(bias, Tensor) and bias.requires_grad and bias is getattr(each, "weight", None)
        if is_tied and getattr(sampler, "__module__", "").startswith("opacus."):
            raise ValueError(
                f"the bias of {name or 'model'} is its weight, which Opacus's sampler would get wrong; use "
                "grad_sample_mode='one_pass'"
            )


class PrivacyEngine(opacus.PrivacyEngine):  # type: ignore[misc]
    """Opacus's, with one more `grad_sample_mode`."""

    _wrapper: OnePassModule | None = None  # while make_private runs

    def _prepare_model(self, module: nn.Module, **options: Any) -> Any:
        if options.get("grad_sample_mode") != ONE_PASS:
            if options.get("grad_sample_mode", "hooks") in ("hooks", "ghost"):
                _check_untied(module)
            return super()._prepare_model(module, **options)
        self.validate(module=module, optimizer=None, data_loader=None)
        self._wrapper = OnePassModule(module, options["loss_reduction"])
        return self._wrapper

    def _prepare_optimizer(self, **options: Any) -> Any:
        if options.get("grad_sample_mode") != ONE_PASS:
            optimizer = super()._prepare_optimizer(**options)
            optimizer.__class__ = FASTER.get(type(optimizer), type(optimizer))
            return optimizer
        optimizer = super()._prepare_optimizer(**options | {"grad_sample_mode": "hooks"})
        optimizer.__class__ = DistributedOnePassOptimizer if options["distributed"] else OnePassOptimizer
        return optimizer

    def make_private(self, *, copies: int = 1, **options: Any) -> Any:
        """With `grad_sample_mode="one_pass"` it returns a criterion too, as the mode "ghost" does.

        `copies` is for that mode alone. In training, the model then takes `[samples, copies, ...]`, and clips
        a sample's copies as one.
        """
        if operator.index(copies) < 1 or (copies > 1 and options.get("grad_sample_mode") != ONE_PASS):
            raise ValueError(f"copies is {copies}, but should be 1, or more with grad_sample_mode='one_pass'")
        if options.get("grad_sample_mode") != ONE_PASS:
            return super().make_private(**options)
        for name, only in {"clipping": "flat", "batch_first": True}.items():
            if options.get(name, only) != only:
                raise ValueError(
                    f"{name} is {options[name]!r}, but grad_sample_mode='one_pass' needs {only!r}"
                )
        reduction = options.get("loss_reduction", "mean")
        criterion = Criterion(
            options.get("criterion", nn.CrossEntropyLoss(reduction=reduction)), reduction, copies
        )
        try:
            module, optimizer, loader = super().make_private(**options)
        except Exception:
            if self._wrapper is not None:  # so that the call can be made again
                self._wrapper.to_standard_module()
            raise
        finally:
            self._wrapper = None
        module.entrance.copies = copies
        optimizer.recorder, module.recorder.optimizer = module.recorder, optimizer
        return module, optimizer, criterion, loader
