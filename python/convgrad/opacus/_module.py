"""The private model of grad_sample_mode="one_pass"."""

import math
import operator
from typing import Any

import torch
from opacus.distributed import DifferentiallyPrivateDistributedDataParallel
from opacus.grad_sample import AbstractGradSampleModule, GradSampleModule
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from convgrad._torch import private
from convgrad.nn import convert
from convgrad.nn._layer import Converted
from convgrad.opacus import _checks
from convgrad.opacus._layers import Layer, replace_forwards
from convgrad.opacus._mixing import Trial
from convgrad.opacus._recorder import Batch, Recorder
from convgrad.opacus._shares import Target

_WRAPPERS = (DistributedDataParallel, DifferentiallyPrivateDistributedDataParallel)


class _Entrance:
    """The hook that starts each of the model's forward passes."""

    def __init__(self, recorder: Recorder, model: nn.Module) -> None:
        self.recorder, self.copies = recorder, 1
        self.parameters, self.modules = list(model.named_parameters()), list(model.modules())
        self.members = _checks.members_of(self.modules)
        watched = (Converted, *private.NORM_BASES)
        self.watched = [(name, each) for name, each in model.named_modules() if isinstance(each, watched)]
        self.guards: dict[Tensor, Any] = {}
        self.passes = [0, 0]  # in eval mode and in training
        for name, parameter in self.parameters:
            _checks.check_parameter(name, parameter)
        self.layers = replace_forwards(recorder, model)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"guards": {}}  # a parameter's copy has no hooks

    def _check(self) -> None:
        """The model may have changed since the last step."""
        members = _checks.members_of(self.modules)
        if len(members) != len(self.members) or not all(map(operator.is_, members, self.members)):
            raise ValueError(
                "a module or parameter was added or replaced after make_private; call to_standard_module(), "
                "and make the model private again"
            )
        _checks.check_modules(self.watched)
        for name, parameter in self.parameters:
            _checks.check_parameter(name, parameter)
            if parameter.requires_grad and parameter not in self.guards:
                self.guards[parameter] = _checks.guard(self.recorder, name, parameter)
                self.recorder.trainable[parameter] = Target(parameter)

    def _begin(self, model: nn.Module, batch: Batch, given: Any) -> None:
        """Mixing may be random, or hide behind weights that start at zero. So passes 1, 10, 100, ... try."""
        self._check()
        self.recorder.begin(batch)
        if batch.samples > 1:
            if math.log10(self.passes[model.training] + 1).is_integer():
                Trial(self.recorder, batch, model, self.layers, given).check()
            self.passes[model.training] += 1

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, model: nn.Module, *given: Any) -> Any:
        copies = self.copies if model.training else 1
        first = next(
            (each for each in private.flatten(given) if isinstance(each, Tensor) and each.ndim), None
        )
        if first is None:
            raise TypeError("the model is given no tensor, so its samples cannot be counted")
        if copies > 1:
            leading = (len(first), copies)
            if first.shape[:2] != leading:
                raise ValueError(
                    f"the input has shape {tuple(first.shape)}, but should start with [samples, {copies}], "
                    f"as copies is {copies}"
                )
            given = private.map_leaves(
                lambda each: (
                    each.flatten(0, 1) if isinstance(each, Tensor) and each.shape[:2] == leading else each
                ),
                given,
            )
        if torch.is_grad_enabled() and not self.recorder.is_paused:
            self._begin(model, Batch(len(first), copies), given)
        elif model.training:
            _checks.check_modules(self.watched)
        return given


class OnePassModule(AbstractGradSampleModule):  # type: ignore[misc]
    """It converts the module, and changes it until `to_standard_module`."""

    def __init__(self, module: nn.Module, loss_reduction: str) -> None:
        model: Any = module.module if isinstance(module, _WRAPPERS) else module
        if any(isinstance(vars(each).get("forward"), Layer) for each in model.modules()):
            raise ValueError("the module is private already; call to_standard_module() on its wrapper first")
        GradSampleModule.validate(model, strict=True)
        _checks.check_modules(list(model.named_modules()))
        recorder = Recorder(loss_reduction == "mean")
        entrance = _Entrance(recorder, convert(model))
        super().__init__(module, loss_reduction=loss_reduction)
        self.recorder, self.entrance = recorder, entrance
        self.handle = model.register_forward_pre_hook(entrance, with_kwargs=True)
        self._let_ddp_reduce(False)

    def _let_ddp_reduce(self, reduces: bool) -> None:
        """It would wait for gradients that never come. Opacus's optimizer reduces the clipped ones."""
        (module,) = self.children()
        if isinstance(module, DistributedDataParallel):
            module.require_backward_grad_sync = reduces

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        return next(self.children())(*arguments, **keywords)

    def forbid_grad_accumulation(self) -> None:
        self.recorder.accumulates = False

    def allow_grad_accumulation(self) -> None:
        self.recorder.accumulates = True

    def disable_hooks(self) -> None:
        self.recorder.is_paused = True

    def enable_hooks(self) -> None:
        self.recorder.is_paused = False

    def set_grad_sample_to_none(self) -> None:
        self.recorder.clear()

    def remove_hooks(self) -> None:
        for each in (self.handle, *self.entrance.layers, *self.entrance.guards.values()):
            each.remove()
        self.entrance.layers.clear()
        self._let_ddp_reduce(True)
