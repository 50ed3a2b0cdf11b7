"""The batch-norm modules: PyTorch's own, with another forward pass."""

# ruff: noqa: SIM401 (a default would be looked up even where it is not needed)

import functools
import warnings
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed, nn
from torch.compiler import is_dynamo_compiling

from convgrad._torch import private
from convgrad._torch.checks import check_tensor
from convgrad._torch.norm_calls import unfused
from convgrad._torch.norm_formulas import Vector
from convgrad._torch.packing import BITS
from convgrad._torch.patches import Unpatched
from convgrad._torch.private import BUFFERS, PARAMETERS, BatchNormBase
from convgrad.nn._classes import original_class, switch_class
from convgrad.nn._norm import Norm
from convgrad.nn._normalization import batch_norm, sync_batch_norm

ModuleT = TypeVar("ModuleT", bound=nn.Module)

_TENSORS = ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")


class BatchNorm(Norm, BatchNormBase):
    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        if self._unpatched.is_stale():
            return self._run_patched(input, residual)
        if not isinstance(input, Tensor):
            check_tensor("input", input)
        private.check_rank(self, input)
        # Module.__getattr__ is slow, and needed only where something may have taken over from a tensor.
        parameters: Any = ()
        buffers: Any = ()
        if not is_dynamo_compiling() and type(self) in _EXACT:
            own = self.__dict__
            if own.keys().isdisjoint(_TENSORS):
                parameters, buffers = own[PARAMETERS], own[BUFFERS]
        weight = parameters["weight"] if "weight" in parameters else self.weight
        bias = parameters["bias"] if "bias" in parameters else self.bias
        mean = buffers["running_mean"] if "running_mean" in buffers else self.running_mean
        var = buffers["running_var"] if "running_var" in buffers else self.running_var
        if not self.training:
            training = mean is None and var is None
            return batch_norm(
                input,
                mean,
                var,
                weight,
                bias,
                training,
                0.0,
                self.eps,
                None,
                self._fused,
                residual,
                BITS[self._convgrad_save],
            )
        if not self.track_running_stats:
            return self._train(input, None, None, weight, bias, 0.0, None, residual)
        batches = (
            buffers["num_batches_tracked"] if "num_batches_tracked" in buffers else self.num_batches_tracked
        )
        momentum: Any = self.momentum
        if momentum is None:  # the plain average of all batches
            count: Any = batches if torch.compiler.is_compiling() or batches is None else float(batches)
            momentum = 0.0 if count is None else 1 / (count + 1)
        return self._train(input, mean, var, weight, bias, momentum, batches, residual)

    def _train(
        self,
        input: Tensor,
        mean: Vector,
        var: Vector,
        weight: Vector,
        bias: Vector,
        momentum: Any,
        batches: Vector,
        residual: Tensor | None,
    ) -> Tensor:
        return batch_norm(
            input,
            mean,
            var,
            weight,
            bias,
            True,
            momentum,
            self.eps,
            batches,
            self._fused,
            residual,
            BITS[self._convgrad_save],
        )


class BatchNorm1d(BatchNorm, nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d`, with the keywords activation and save. Its forward also takes a residual."""

    _unpatched = Unpatched(nn.BatchNorm1d, "batch_norm")


class BatchNorm2d(BatchNorm, nn.BatchNorm2d):
    """`torch.nn.BatchNorm2d`, with the keywords activation and save. Its forward also takes a residual."""

    _unpatched = Unpatched(nn.BatchNorm2d, "batch_norm")


class BatchNorm3d(BatchNorm, nn.BatchNorm3d):
    """`torch.nn.BatchNorm3d`, with the keywords activation and save. Its forward also takes a residual."""

    _unpatched = Unpatched(nn.BatchNorm3d, "batch_norm")


class SyncBatchNorm(BatchNorm, nn.SyncBatchNorm):
    """`torch.nn.SyncBatchNorm`, on CPUs too."""

    _unpatched = Unpatched(nn.SyncBatchNorm, "batch_norm")

    def _train(
        self,
        input: Tensor,
        mean: Vector,
        var: Vector,
        weight: Vector,
        bias: Vector,
        momentum: Any,
        batches: Vector,
        residual: Tensor | None,
    ) -> Tensor:
        group = self.process_group
        if not (
            distributed.is_available()
            and distributed.is_initialized()
            and distributed.get_world_size(group) > 1
        ):
            return super()._train(input, mean, var, weight, bias, momentum, batches, residual)
        bits = BITS[self._convgrad_save]
        output = sync_batch_norm(input, mean, var, weight, bias, momentum, self.eps, group, bits)
        if batches is not None:
            batches.add_(1)
        return unfused(output, self._fused, residual, bits)

    @classmethod
    def convert_sync_batchnorm(cls, module: ModuleT, process_group: Any = None) -> ModuleT:
        """Makes the batch norms synchronised ones, in place, and warns of those that it cannot."""
        missed = []
        for name, each in module.named_modules():
            if not isinstance(each, BatchNormBase):
                continue
            if _adds_nothing(original_class(each)):
                switch_class(each, cls)
            if isinstance(each, nn.SyncBatchNorm):
                each.process_group = process_group
            else:
                missed.append(f"{name or 'module'} ({type(each).__name__})")
        if missed:
            warnings.warn(
                f"not synchronised, as their classes have code of their own: {', '.join(missed)}",
                stacklevel=2,
            )
        return module


private.accept_on_cpu(SyncBatchNorm)
_convert_sync = vars(nn.SyncBatchNorm)["convert_sync_batchnorm"].__func__


@functools.wraps(_convert_sync)
def _convert_sync_keeping_activation(cls: type, module: nn.Module, process_group: Any = None) -> Any:
    """PyTorch's makes a new module, which would have no activation, and keep its whole input."""
    if isinstance(module, BatchNorm) and (module._fused or module._convgrad_save):
        return SyncBatchNorm.convert_sync_batchnorm(module, process_group)
    return _convert_sync(cls, module, process_group)


nn.SyncBatchNorm.convert_sync_batchnorm = classmethod(_convert_sync_keeping_activation)  # type: ignore[method-assign,assignment]


def _adds_nothing(kind: type) -> bool:
    """Whether a batch norm that has been made would lose nothing with its class."""
    known = {base for each in (*BATCH_NORMS, *_EXACT) for base in each.__mro__}
    return all(
        name in ("__init__", private.CHECK_RANK) or (name.startswith("__") and not callable(value))
        for base in set(kind.__mro__) - known
        for name, value in vars(base).items()
    )


BATCH_NORMS: dict[type, type[nn.Module]] = {
    nn.BatchNorm1d: BatchNorm1d,
    nn.BatchNorm2d: BatchNorm2d,
    nn.BatchNorm3d: BatchNorm3d,
    nn.SyncBatchNorm: SyncBatchNorm,
}
_EXACT = frozenset(BATCH_NORMS.values())
