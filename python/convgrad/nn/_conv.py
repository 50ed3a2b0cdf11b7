"""The convolution modules: PyTorch's own, with another forward pass."""

from typing import Any, Unpack

from torch import Tensor, is_grad_enabled, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.utils import parametrize

from convgrad import _core
from convgrad._torch import private
from convgrad._torch.eager_conv import ROUTINES, ConvRoutine, routine_of
from convgrad._torch.geometry import Axes, geometry_of
from convgrad._torch.modes import need_graph
from convgrad._torch.patches import Unpatched
from convgrad._torch.private import (
    CONV_FORWARD,
    PARAMETERS,
    ConvBase,
    ConvTransposeBase,
    in_function_mode,
    is_profiling,
)
from convgrad._torch.rules import LayerRule, Rule
from convgrad.nn import _settings
from convgrad.nn._bypass import check_convolved
from convgrad.nn._convolution import convolution
from convgrad.nn._layer import Converted
from convgrad.nn._queue import SHARDED, WeightGradientQueue
from convgrad.nn._route import run_patched
from convgrad.nn._settings import STEERING, bound_rule, checked_backward, has_rules
from convgrad.nn._unrouted import watch
from convgrad.nn.functional import Backward

_METHODS = ("forward", CONV_FORWARD)


def padded(module: ConvBase, input: Tensor) -> tuple[Tensor, Any]:
    """The input after the module's padding mode, and the padding with zeros that is left to do."""
    if module.padding_mode == "zeros":
        return input, module.padding
    return nn.functional.pad(input, private.padding_of_mode(module), mode=module.padding_mode), 0


def _routine_of(
    spelt: tuple[Any, ...], rules: None, input: Tensor, weight: Tensor | None, bias: Tensor | None
) -> ConvRoutine | None:
    """Lets a module's attributes stand for its geometry, which then need not be read on each call."""
    spatial, *settings = spelt
    if weight is None or weight.ndim != spatial + 2:
        return None
    return routine_of(geometry_of(weight.shape, *settings), rules, input, weight, bias)


class Convolution(Converted, ConvBase):
    """What the six share."""

    _spatial: int
    _unpatched: Unpatched
    rule: LayerRule | None
    input_rule: Rule | None
    weight_rule: Rule | None
    bias_rule: Rule | None
    queue: WeightGradientQueue | None
    _is_watched = _has_convolved = False

    def __setattr__(self, name: str, value: Any) -> None:
        if name in STEERING:
            checked_backward(**{name: value})
            _settings.update(self, True, {name: value})  # type: ignore[misc]
        else:
            super().__setattr__(name, value)
        if name in STEERING or name in _METHODS:
            note_settings(self)

    def __setstate__(self, state: Any) -> None:
        super().__setstate__({"rule": None} | state)  # type: ignore[no-untyped-call]
        note_settings(self)

    def _run_patched(self, method: Any, *arguments: Any) -> Tensor:
        if self._is_watched:
            self.__dict__["_has_convolved"] = True
        return run_patched(self, method, *arguments)

    def _convolve(
        self, input: Tensor, weight: Tensor, bias: Tensor | None, padding: Any, output_padding: Axes
    ) -> Tensor:
        private_weight, queue = False, self.queue
        if queue is not None and private.has_node_hooks(self):
            queue = None
        if queue is not None:
            if private.is_sharded(self) and need_graph(weight):
                raise ValueError(SHARDED)
            private_weight = (
                parametrize.is_parametrized(self, "weight") and not private.caches_parametrizations()
            )
        if self._is_watched:
            self.__dict__["_has_convolved"] = True
        settings = (self.stride, padding, self.dilation, self.groups, self.transposed, output_padding)
        steering = (
            self.input_rule,
            self.weight_rule,
            self.bias_rule,
            queue,
            bound_rule(self),
            self._convgrad_save,
        )
        return convolution(self._spatial, input, weight, bias, settings, private_weight, *steering)


def _check_wrapper(module: Convolution, *_: Any) -> None:
    convolved, module.__dict__["_has_convolved"] = module._has_convolved, False
    if not convolved and is_grad_enabled() and has_rules(module):
        raise RuntimeError(
            f"{module} has a rule, but its forward was replaced by a function that does not lead to "
            "convgrad's; convert the model and give it its rules before wrapping forward"
        )


def note_settings(module: Convolution) -> None:
    watch(module)
    # A wrapper that was put on the instance may still call PyTorch's method, which knows of no rule.
    if not module._is_watched and has_rules(module) and not vars(module).keys().isdisjoint(_METHODS):
        module._is_watched = True
        module.register_forward_hook(_check_wrapper)


def forget_backward(module: nn.Module) -> None:
    """Removes all that a convolution has beyond PyTorch's."""
    _settings.forget(module, True)
    for name in ("_is_watched", "_has_convolved"):
        vars(module).pop(name, None)
    hooks = vars(module)[private.FORWARD_HOOKS]
    for key in [key for key, hook in hooks.items() if hook is _check_wrapper]:
        del hooks[key]


class Conv(Convolution):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Axes,
        stride: Axes = 1,
        padding: Axes | str = 0,
        dilation: Axes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
        **backward: Unpack[Backward],
    ) -> None:
        sizes: Any = (in_channels, out_channels, kernel_size, stride, padding, dilation, groups)
        super().__init__(*sizes, bias, padding_mode, device, dtype)  # type: ignore[call-arg]
        _settings.update(self, True, checked_backward(**backward))
        note_settings(self)

    def forward(self, input: Tensor) -> Tensor:
        if self._unpatched.kind.forward is not self._unpatched.forward:
            return self._run_patched(super().forward, input)
        # Module.__getattr__ is slow, and needed only where something may have taken over from a parameter.
        if not is_dynamo_compiling() and type(self) in _EXACT:
            own = self.__dict__
            parameters = own[PARAMETERS]
            if "weight" in parameters and "bias" in parameters and not ("weight" in own or "bias" in own):
                return self._conv_forward(input, parameters["weight"], parameters["bias"])
        output = self._conv_forward(input, self.weight, self.bias)
        if type(self)._conv_forward is not Conv._conv_forward:
            check_convolved(self, input, output)
        return output

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self._unpatched.has_stale_conv_forward():
            return self._run_patched(super()._conv_forward, input, weight, bias)
        if (
            not (is_dynamo_compiling() or is_profiling() or in_function_mode() or self._convgrad_save)
            and self.input_rule is self.weight_rule is self.bias_rule is None
            and self.__dict__["rule"] is self.queue is None
            and self.padding_mode == "zeros"
        ):
            settings = (self._spatial, self.stride, self.padding, self.dilation, self.groups)
            output: Tensor | None = _core.eager_conv(
                ROUTINES, _routine_of, settings, None, input, weight, bias
            )
            if output is not None:
                return output
        input, padding = padded(self, input)
        return self._convolve(input, weight, bias, padding, 0)


class ConvTranspose(Convolution, ConvTransposeBase):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Axes,
        stride: Axes = 1,
        padding: Axes = 0,
        output_padding: Axes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Axes = 1,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
        **backward: Unpack[Backward],
    ) -> None:
        sizes: Any = (in_channels, out_channels, kernel_size, stride, padding, output_padding, groups)
        super().__init__(*sizes, bias, dilation, padding_mode, device, dtype)  # type: ignore[call-arg]
        _settings.update(self, True, checked_backward(**backward))
        note_settings(self)

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        if self._unpatched.is_stale():
            return self._run_patched(super().forward, input, *([] if output_size is None else [output_size]))
        if self.padding_mode != "zeros":
            raise ValueError(f"padding_mode is {self.padding_mode!r}, but should be 'zeros' when transposed")
        geometry: Any = (self.stride, self.padding, self.kernel_size, self._spatial, self.dilation)
        output_padding = tuple(private.output_padding(self, input, output_size, *geometry))
        return self._convolve(input, self.weight, self.bias, self.padding, output_padding)


class Conv1d(Conv, nn.Conv1d):
    """`torch.nn.Conv1d`, with the keywords rule, input_rule, weight_rule, bias_rule, queue and save."""

    _spatial = 1
    _unpatched = Unpatched(nn.Conv1d, "conv1d")


class Conv2d(Conv, nn.Conv2d):
    """`torch.nn.Conv2d`, with the keywords rule, input_rule, weight_rule, bias_rule, queue and save."""

    _spatial = 2
    _unpatched = Unpatched(nn.Conv2d, "conv2d")


class Conv3d(Conv, nn.Conv3d):
    """`torch.nn.Conv3d`, with the keywords rule, input_rule, weight_rule, bias_rule, queue and save."""

    _spatial = 3
    _unpatched = Unpatched(nn.Conv3d, "conv3d")


class ConvTranspose1d(ConvTranspose, nn.ConvTranspose1d):
    """`torch.nn.ConvTranspose1d`, with the keywords rule, input_rule, weight_rule, bias_rule, queue and
    save."""

    _spatial = 1
    _unpatched = Unpatched(nn.ConvTranspose1d, "conv_transpose1d")


class ConvTranspose2d(ConvTranspose, nn.ConvTranspose2d):
    """`torch.nn.ConvTranspose2d`, with the keywords rule, input_rule, weight_rule, bias_rule, queue and
    save."""

    _spatial = 2
    _unpatched = Unpatched(nn.ConvTranspose2d, "conv_transpose2d")


class ConvTranspose3d(ConvTranspose, nn.ConvTranspose3d):
    """`torch.nn.ConvTranspose3d`, with the keywords rule, input_rule, weight_rule, bias_rule, queue and
    save."""

    _spatial = 3
    _unpatched = Unpatched(nn.ConvTranspose3d, "conv_transpose3d")


CONVOLUTIONS: dict[type, type[nn.Module]] = {
    nn.Conv1d: Conv1d,
    nn.Conv2d: Conv2d,
    nn.Conv3d: Conv3d,
    nn.ConvTranspose1d: ConvTranspose1d,
    nn.ConvTranspose2d: ConvTranspose2d,
    nn.ConvTranspose3d: ConvTranspose3d,
}
_EXACT = frozenset(CONVOLUTIONS.values())
