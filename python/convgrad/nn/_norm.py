"""What all norm modules share, and the group and instance norms: PyTorch's own, with another forward pass."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from convgrad._torch import activations, known_statistics, private
from convgrad._torch.activations import Activation
from convgrad._torch.checks import check_tensor
from convgrad._torch.norm_calls import unfused
from convgrad._torch.packing import BITS
from convgrad._torch.patches import Unpatched
from convgrad.nn._layer import Converted
from convgrad.nn._normalization import group_norm, in_pytorchs_layout, instance_norm
from convgrad.nn._route import run_patched
from convgrad.nn._scan import has_attribute_in_code
from convgrad.nn._settings import STEERING, set_save

ACTIVATED: "weakref.WeakSet[Norm]" = weakref.WeakSet()  # the norms that have been given an activation


def check_unsteered_norm(name: str, value: Any) -> None:
    if name in STEERING and value is not None:
        raise AttributeError(f"{name} is set on a norm, but only a convolution takes it")


class Norm(Converted):
    """A subclass may have an `activation` of its own, so the one that is applied has another name too."""

    _unpatched: Unpatched
    _fused: Activation = None
    _has_taken_residual = False
    _keeps_layout = True

    def __init__(
        self, *arguments: Any, activation: Activation = None, save: str | None = None, **keywords: Any
    ) -> None:
        super().__init__(*arguments, **keywords)
        set_save(self, save)
        if activation is not None:
            self._fuse(activation)

    def _fuse(self, activation: Activation) -> None:
        activations.parse(activation)
        vars(self).update(activation=activation, _fused=activation)
        if activation:
            ACTIVATED.add(self)

    def __setstate__(self, state: Any) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if self._fused:
            ACTIVATED.add(self)

    def _means_fused(self, activation: Any) -> bool:
        """Whether it is for the norm's kernels, and not for a subclass's own code."""
        if type(self).forward.__module__.startswith("convgrad."):
            return True
        return isinstance(activation, str | tuple) and not has_attribute_in_code(type(self), "activation")

    def _run_patched(self, input: Tensor, residual: Tensor | None) -> Tensor:
        if residual is not None and self._unpatched.takes_more():
            raise TypeError(
                f"the second argument of {self} would be its residual, but PyTorch's class has been "
                "patched to take one too; convgrad.nn.revert the layer"
            )
        output = run_patched(self, super().forward, input)
        return unfused(output, self._fused, residual, BITS[self._convgrad_save])

    def __setattr__(self, name: str, value: Any) -> None:
        check_unsteered_norm(name, value)
        if name == "activation" and (self._fused or self._means_fused(value)):
            self._fuse(value)
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        if name == "activation":
            self._fused = None

    def extra_repr(self) -> str:
        return super().extra_repr() + (f", activation={self._fused!r}" if self._fused else "")

    def _note(self, residual: Tensor | None) -> None:
        """For Opacus, whose hooks miss one that is passed by keyword, and whose functorch mode any."""
        if residual is None or torch.compiler.is_compiling():
            return
        if self._fused and "ft_compute_sample_grad" in vars(self):
            raise ValueError(
                f"Opacus's functorch mode does not see the residual of {self}; use its hooks mode"
            )
        if not self._has_taken_residual:
            self._has_taken_residual = True


def _keep_statistics_for_opacus(norm: Norm, input: Tensor) -> None:
    """Its sampler takes the statistics of a norm that it has hooked."""
    if torch.compiler.is_compiling() or not (hooks := vars(norm)[private.FORWARD_HOOKS]):
        return
    if any(getattr(each, "__name__", "") == "capture_activations_hook" for each in hooks.values()):
        known_statistics.want(input)


class GroupNorm(Norm, nn.GroupNorm):
    """`torch.nn.GroupNorm`, with the keywords activation and save. Its forward also takes a residual."""

    _unpatched = Unpatched(nn.GroupNorm, "group_norm")

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        self._note(residual)
        _keep_statistics_for_opacus(self, input)
        if self._unpatched.is_stale():
            return self._run_patched(input, residual)
        return group_norm(
            input if self._keeps_layout else in_pytorchs_layout(input, True),
            self.num_groups,
            self.weight,
            self.bias,
            self.eps,
            self._fused,
            residual,
            BITS[self._convgrad_save],
        )


class InstanceNorm(Norm, private.InstanceNormBase):
    _spatial: int

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        check_tensor("input", input)
        private.check_rank(self, input)
        self._note(residual)
        _keep_statistics_for_opacus(self, input)
        if self._unpatched.is_stale() or self._unpatched.has_stale_instance_forward():
            return self._run_patched(input, residual)
        if not self._keeps_layout:
            input = in_pytorchs_layout(input, False)
        batched = input.ndim == self._spatial + 2
        if not batched:
            input, residual = input.unsqueeze(0), None if residual is None else residual.unsqueeze(0)
        own = self.training or not self.track_running_stats
        vectors = (self.running_mean, self.running_var, self.weight, self.bias)
        output = instance_norm(
            (input, *vectors, own, self.momentum or 0.0, self.eps),
            self._fused,
            residual,
            BITS[self._convgrad_save],
        )
        return output if batched else output.squeeze(0)


class InstanceNorm1d(InstanceNorm, nn.InstanceNorm1d):
    """`torch.nn.InstanceNorm1d`, with the keywords activation and save. Its forward also takes a residual."""

    _spatial = 1
    _unpatched = Unpatched(nn.InstanceNorm1d, "instance_norm")


class InstanceNorm2d(InstanceNorm, nn.InstanceNorm2d):
    """`torch.nn.InstanceNorm2d`, with the keywords activation and save. Its forward also takes a residual."""

    _spatial = 2
    _unpatched = Unpatched(nn.InstanceNorm2d, "instance_norm")


class InstanceNorm3d(InstanceNorm, nn.InstanceNorm3d):
    """`torch.nn.InstanceNorm3d`, with the keywords activation and save. Its forward also takes a residual."""

    _spatial = 3
    _unpatched = Unpatched(nn.InstanceNorm3d, "instance_norm")


GROUP_NORMS: dict[type, type[nn.Module]] = {
    nn.GroupNorm: GroupNorm,
    nn.InstanceNorm1d: InstanceNorm1d,
    nn.InstanceNorm2d: InstanceNorm2d,
    nn.InstanceNorm3d: InstanceNorm3d,
}
