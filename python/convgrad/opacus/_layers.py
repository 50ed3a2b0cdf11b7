"""The forward passes that take the place of the modules' own while a model is private."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from opacus.grad_sample import GradSampleModule
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode

from convgrad._torch import private
from convgrad._torch.geometry import geometry_of
from convgrad._torch.modes import need_graph
from convgrad.nn import Conv1d, Conv2d, Conv3d, GroupNorm
from convgrad.nn._conv import padded
from convgrad.opacus import _functions
from convgrad.opacus._recorder import Call, Recorder
from convgrad.opacus._shares import Share, Stored

_KNOWN = (private.ConvBase, nn.Linear, nn.GroupNorm, private.InstanceNormBase)


class Layer:
    """It is set as an instance's `forward`."""

    def __init__(self, recorder: Recorder, name: str, module: nn.Module) -> None:
        self.recorder, self.name, self.module = recorder, f"layer {name}" if name else "the model", module
        self.replaced = vars(module).get("forward")
        vars(module)["forward"] = self

    def remove(self) -> None:
        del vars(self.module)["forward"]
        if self.replaced:
            vars(self.module)["forward"] = self.replaced

    def original(self, *arguments: Any, **keywords: Any) -> Any:
        forward = self.replaced or partial(type(self.module).forward, self.module)
        return forward(*arguments, **keywords)

    def recorded(self, *arguments: Any, **keywords: Any) -> Any:
        raise NotImplementedError

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        records = torch.is_grad_enabled() and not self.recorder.is_paused
        return (self.recorded if records else self.original)(*arguments, **keywords)


class Exact(Layer):
    """A class whose forward pass is one known call."""

    def recorded(self, input: Tensor, *arguments: Any, **keywords: Any) -> Any:
        module: Any = self.module
        weight, bias = module.weight, module.bias
        if not need_graph(weight, bias):
            return self.original(input, *arguments, **keywords)
        call = Call(self.recorder, self.name, (weight, bias))
        if isinstance(module, nn.Linear):
            return _functions.linear(call, input, weight, bias)
        if isinstance(module, GroupNorm):
            settings = (module.num_groups, weight, bias, module.eps, module._fused)
            return _functions.group_norm(call, input, *settings, *arguments, **keywords)
        input, padding = padded(module, input)
        geometry = geometry_of(weight.shape, module.stride, padding, module.dilation, module.groups)
        return _functions.conv(call, input, weight, bias, geometry)


_ORDINARY = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1}
_TRANSPOSED = {"stride": 1, "padding": 0, "output_padding": 0, "groups": 1, "dilation": 1}
_OPERANDS = dict.fromkeys(("input", "weight", "bias"))
_VECTORS = dict.fromkeys(("input", "running_mean", "running_var", "weight", "bias"))

# Their parameters, with the defaults.
_SIGNATURES: dict[Any, dict[str, Any]] = {
    **dict.fromkeys((torch.conv1d, torch.conv2d, torch.conv3d), _OPERANDS | _ORDINARY),
    **dict.fromkeys(
        (torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d), _OPERANDS | _TRANSPOSED
    ),
    functional.linear: _OPERANDS,
    functional.group_norm: {"input": None, "num_groups": None, "weight": None, "bias": None, "eps": 1e-5},
    functional.instance_norm: _VECTORS | {"use_input_stats": True, "momentum": 0.1, "eps": 1e-5},
}


class _Intercept(TorchFunctionMode):
    def __init__(self, layer: Layer) -> None:
        super().__init__()
        self.layer = layer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, signature = kwargs or {}, _SIGNATURES.get(func, {})
        given = signature | dict(zip(signature, args, strict=False)) | kwargs
        if (
            not signature
            or not need_graph(given["weight"], given["bias"])
            or not given.get("use_input_stats", True)
        ):
            return func(*args, **kwargs)
        input, weight, bias = (given[name] for name in _OPERANDS)
        call = Call(self.layer.recorder, self.layer.name, (weight, bias))
        if func is functional.linear:
            return _functions.linear(call, input, weight, bias)
        if "eps" in signature:
            groups, widens = given.get("num_groups", input.shape[1]), func is functional.group_norm
            return _functions.group_norm(call, input, groups, weight, bias, given["eps"], widens=widens)
        settings = [given[name] for name in _ORDINARY]
        geometry = geometry_of(
            weight.shape, *settings, "output_padding" in signature, given.get("output_padding", 0)
        )
        return _functions.conv(call, input, weight, bias, geometry)


class Calling(Layer):
    """One that keeps running its own code, such as a convolution that standardises its weight."""

    def recorded(self, *arguments: Any, **keywords: Any) -> Any:
        with _Intercept(self):
            return self.original(*arguments, **keywords)


class _Unhooked(nn.Module):
    """Lets torch.func run a module's original forward pass."""

    def __init__(self, layer: Layer) -> None:
        super().__init__()
        self.module, self.run = layer.module, layer.original

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        return self.run(*arguments, **keywords)


def own_parameters(module: nn.Module) -> dict[str, Tensor]:
    """Without those that are other names for a child's."""
    children = [child for name, child in module.named_children() if name != "parametrizations"]
    theirs = {each for child in children for each in child.parameters()}
    return {
        name: each for name, each in module.named_parameters(remove_duplicate=False) if each not in theirs
    }


def _differ(found: Tensor, expected: Tensor) -> bool:
    """By more than rounding explains."""
    tolerance = 0.05 if expected.is_cuda or expected.dtype.itemsize == 2 else 1e-3
    return found.shape != expected.shape or bool(
        found.dist(expected) > tolerance * torch.linalg.vector_norm(expected)
    )


class Other(Layer):
    """Opacus's sampler for its class, or else torch.func, gives the gradients of its own parameters."""

    def __init__(self, recorder: Recorder, name: str, module: nn.Module) -> None:
        super().__init__(recorder, name, module)
        self.names, self.unhooked = [f"module.{each}" for each in own_parameters(module)], _Unhooked(self)
        self.shared: set[int] = set()  # the arguments that have shown that they do not go by samples

    def _run(self, parameters: dict[str, Tensor], given: Any) -> Any:
        return torch.func.functional_call(self.unhooked, parameters, *given, tie_weights=False)

    def _sampler(self) -> Any:
        """Opacus's give an embedding's padding a gradient, and expect a layer norm to have a bias that is not
        its weight."""
        module = self.module
        bias = getattr(module, "bias", 0)
        suits = (
            not isinstance(module, nn.Embedding | nn.EmbeddingBag)
            and bias is not None
            and bias is not getattr(module, "weight", None)
        )
        return GradSampleModule.GRAD_SAMPLERS.get(type(module)) if suits and not self.replaced else None

    def recorded(self, *arguments: Any, **keywords: Any) -> Any:
        own = {name: self.unhooked.get_parameter(name) for name in self.names}
        if not need_graph(*own.values()):
            return self.original(*arguments, **keywords)
        call = Call(self.recorder, self.name, list(own.values()))
        detached = {name: each.detach() for name, each in own.items()}
        output = self._run(detached, (arguments, keywords))
        if not isinstance(output, Tensor):
            raise TypeError(
                f"{self.name} has parameters of its own, so clipping needs it to return one tensor"
            )
        leaves, structure = private.flatten_with_structure((arguments, keywords))
        self.shared |= {
            at for at, each in enumerate(leaves) if isinstance(each, Tensor) and not call.batch.leads(each)
        }
        places = [at for at, each in enumerate(leaves) if call.batch.leads(each) and at not in self.shared]
        inputs = [leaves[at] for at in places]
        if self._sampler():
            return _functions.observed(call, output, partial(self._by_sampler, call), *inputs)
        device = output.device.type
        autocast = torch.autocast(device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))

        def run_one(parameters: Any, rows: Sequence[Tensor]) -> Any:
            own = dict(enumerate(leaves)) | {
                at: row.unsqueeze(0) for at, row in zip(places, rows, strict=True)
            }
            with autocast:
                return self._run(parameters, structure.unflatten(own.values()))

        sampler = partial(self._by_transform, call, detached, run_one)
        return _functions.observed(call, output, sampler, output.detach().clone(), *inputs)

    def _by_sampler(self, call: Call, grad: Tensor, *inputs: Tensor) -> list[Share]:
        found = self._sampler()(self.module, list(inputs), grad)
        return [Stored(each, found[each.tensor], call.batch.copies) for each in call.targets if each]

    def _by_transform(
        self, call: Call, parameters: Any, run_one: Any, grad: Tensor, output: Tensor, *inputs: Tensor
    ) -> list[Share]:
        def product(parameters: Any, grad: Tensor, *rows: Tensor) -> tuple[Tensor, Tensor]:
            result = run_one(parameters, rows)
            return (result * grad).sum(), result

        self.recorder.is_paused = True
        try:
            mapped = torch.vmap(torch.func.grad(product, has_aux=True), (None, 0, *[0] * len(inputs)))
            gradients, results = mapped(parameters, grad, *inputs)
        except RuntimeError as error:
            raise self._unrepeatable(str(error)) from error
        finally:
            self.recorder.is_paused = False
        if _differ(results.squeeze(1), output):
            raise self._unrepeatable("its output is then another")
        pairs = zip(call.targets, gradients.values(), strict=True)
        return [Stored(target, rows, call.batch.copies) for target, rows in pairs if target]

    def _unrepeatable(self, reason: str) -> ValueError:
        names = ", ".join(each.removeprefix("module.") for each in self.names)
        return ValueError(
            f"{self.name} has parameters of its own ({names}), so it is run again on each sample alone, but "
            f"that fails: {reason}. Freeze them, or move their use into a small module without dropout"
        )


def replace_forwards(recorder: Recorder, model: nn.Module) -> list[Layer]:
    layers: list[Layer] = []
    for name, module in model.named_modules():
        if "parametrizations" in name.split("."):
            continue
        kind = parametrize.type_before_parametrizations(module)
        if kind in (Conv1d, Conv2d, Conv3d, GroupNorm, nn.Linear) and "forward" not in vars(module):
            layers.append(Exact(recorder, name, module))
        elif isinstance(module, _KNOWN):
            layers.append(Calling(recorder, name, module))
        elif own_parameters(module):
            layers.append(Other(recorder, name, module))
    return layers
