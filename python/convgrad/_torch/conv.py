"""The operations of a convolution.

It ties three tensors together: input, weight and output. Each pass takes two and gives the third, so a pass
is named by the slot that it fills, and each of its derivatives is another pass.
"""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.utils import flop_counter

from convgrad import _core
from convgrad._torch import edits, packing, private, relu_outputs
from convgrad._torch.geometry import SCHEMA, Geometry, Size
from convgrad._torch.modes import are_plain, in_transform, is_batched, need_graph
from convgrad._torch.operation import Axes, Operation, Tensors, mapped_first, merge
from convgrad._torch.outline import Outline, Outlines, is_channels_last, outline_of, recipe_of
from convgrad._torch.rules import LAYER, GradOutput, Rules

INPUT, WEIGHT, OUTPUT, BIAS = range(4)


def wants_channels_last(first: Tensor, second: Tensor) -> bool:
    """PyTorch's layout for a result: channels-last if either operand is, but never in 1D."""
    return first.ndim > 3 and (is_channels_last(first) or is_channels_last(second))


def _backward_flops(geometry: Geometry, input: Size, weight: Size, output: Size, mask: Sequence[bool]) -> int:
    formula = flop_counter.flop_registry[torch.ops.aten.convolution_backward]
    settings = (None, None, None, None, geometry.transposed, None, None)
    return formula(output, input, weight, *settings, mask, out_val=(input, weight))  # type: ignore[no-any-return]


class _Sum(Operation):
    """Of a bias and tensors of this size. Any may be None."""

    is_operator_call = False

    def __init__(self, size: Size) -> None:
        self.size = size

    def compute(self, *tensors: Any) -> Any:
        bias, *terms = tensors
        terms.append(None if bias is None else bias.reshape(-1, *[1] * (len(self.size) - 2)))
        return sum(each for each in terms if each is not None).expand(self.size).contiguous()  # type: ignore[union-attr]

    def gradients(self, saved: Tensors, wanted: Outlines, *grads: Any) -> Tensors:
        bias = wanted[0] and grads[0].sum([0, *range(2, len(self.size))])
        return bias, *[each and grads[0] for each in wanted[1:]]

    def tangent(self, tensors: Tensors, tangents: Tensors) -> Any:
        return self(*tangents)


class Pass(Operation):
    """Its tensors go by slot, with None in its own. `size` is the result's, which the forward pass works
    out."""

    slot: ClassVar[int]

    def __init__(
        self,
        geometry: Geometry,
        channels_last: bool,
        size: Size = (),
        rules: Rules | None = None,
        bits: int = 0,
    ) -> None:
        self.bits = bits  # in which a forward pass keeps its input; 0 keeps it as it is
        self.geometry, self.channels_last, self.size, self.rules = geometry, channels_last, size, rules
        self.is_operator_call = rules is None

    @classmethod
    def parse(cls, *arguments: Any) -> Self:
        size = () if cls.slot == OUTPUT else tuple(arguments[cls.slot])
        return cls(Geometry(*arguments[3:-1]), arguments[-1], size)

    def arguments(self, *tensors: Any) -> Sequence[Any]:
        leading = [self.size if each == self.slot else tensors[each] for each in (INPUT, WEIGHT, OUTPUT)]
        return *leading, *self.geometry, self.channels_last

    def _sizes(self, tensors: Tensors) -> list[Any]:
        return [self.size if each == self.slot else tensors[each].shape for each in (INPUT, WEIGHT, OUTPUT)]

    def outlines(self, *tensors: Any) -> Outlines:
        input, weight, output = self._sizes(tensors)
        self.geometry.output_size(input, weight, None, output)
        return [Outline(self.size, tensors[OUTPUT].dtype, self.channels_last)]

    def prepared(self, *tensors: Any) -> Callable[..., Any]:
        recipe = recipe_of(Outline(self.size, tensors[OUTPUT].dtype, self.channels_last))
        recipes = tuple(recipe if each == self.slot else None for each in range(3))
        return lambda input, weight, grad_output, _: _core.run_conv_backward(
            self.geometry, recipes, grad_output, input, weight
        )[self.slot]

    def saves(self, needs: Sequence[bool]) -> Sequence[bool]:
        """An operand is saved only if the other one's gradient is needed, or a layer's rule is shown it."""
        if self.rules is not None and self.rules[LAYER] is not None:
            return True, True, False, False
        others = INPUT + WEIGHT + OUTPUT - self.slot
        return [slot not in (self.slot, BIAS) and needs[others - slot] for slot in range(BIAS + 1)]

    def gradients(self, saved: Tensors, wanted: Outlines, *grads: Any) -> Tensors:
        gradients = [None] * len(wanted)
        for slot, outline in enumerate(wanted):
            if outline is not None:
                operands = list(saved)
                operands[self.slot], operands[slot] = grads[0], None
                gradients[slot] = PASSES[slot](self.geometry, outline.channels_last, outline.size)(*operands)
        return gradients

    def tangent(self, tensors: Tensors, tangents: Tensors) -> Any:
        """A pass is linear in each of its two operands, and in the bias."""
        plain = type(self)(self.geometry, self.channels_last, self.size)
        terms = [
            plain(*[tangent if each == slot else tensors[each] for each in range(BIAS)], None)
            for slot, tangent in enumerate(tangents[:BIAS])
            if tangent is not None
        ]
        if tangents[BIAS] is None and len(terms) == 1:
            return terms[0]
        size = self.size or self.geometry.output_size(tensors[INPUT].shape, tensors[WEIGHT].shape)
        return _Sum(size)(tangents[BIAS], *terms)

    def batched(self, count: int, axes: Axes, *tensors: Any) -> tuple[Any, Any]:
        """Calls that share their parameters are one with more samples. Others are one with more groups."""
        shared = self.slot != WEIGHT and axes[WEIGHT] is None and axes[BIAS] is None
        into = (0, None, 0, None) if shared else (1, 0, 1, 0)
        merged = [
            tensor if tensor is None or target is None else merge(tensor, axis, count, target)
            for tensor, axis, target in zip(tensors, axes, into, strict=True)
        ]
        axis = into[self.slot] or 0
        size = tuple(each * count if index == axis else each for index, each in enumerate(self.size))
        geometry = self.geometry if shared else self.geometry._replace(groups=self.geometry.groups * count)
        result = type(self)(geometry, self.channels_last, size).dispatch(*merged)
        return result.unflatten(axis, (count, result.shape[axis] // max(count, 1))), axis

    def flops(self, *tensors: Any) -> int:
        input, weight, output = self._sizes(tensors)
        return _backward_flops(
            self.geometry, input, weight, output, (self.slot == INPUT, self.slot == WEIGHT)
        )


class InputGradient(Pass):
    name, slot, positions = "conv_input", INPUT, (None, 1, 2, None)
    schema = (
        f"(SymInt[] input_size, Tensor weight, Tensor grad_output, {SCHEMA}, bool channels_last) -> Tensor"
    )


class WeightGradient(Pass):
    name, slot, positions = "conv_weight", WEIGHT, (0, None, 2, None)
    schema = (
        f"(Tensor input, SymInt[] weight_size, Tensor grad_output, {SCHEMA}, bool channels_last) -> Tensor"
    )

    def batched(self, count: int, axes: Axes, *tensors: Any) -> tuple[Any, Any]:
        input = mapped_first(tensors[INPUT], axes[INPUT], count)
        if input.shape[1] != 1 or torch.is_grad_enabled():
            return super().batched(count, axes, *tensors)
        grad_output = merge(tensors[OUTPUT], axes[OUTPUT], count, 0)
        return SampleGradients(self.geometry, self.size).dispatch(input.flatten(0, 1), grad_output), 0


class WithoutRule(Operation):
    """A copy that marks a layer's output in a traced graph, whose own derivative would know of no rule."""

    name, positions, schema = "without_rule", (0,), "(Tensor output) -> Tensor"

    def outlines(self, *tensors: Any) -> Outlines:
        return [outline_of(tensors[0])]

    def run(self, *tensors: Any) -> Any:
        return outline_of(tensors[0]).empty(tensors[0]).copy_(tensors[0])

    def gradients(self, saved: Tensors, wanted: Outlines, *grads: Any) -> Tensors:
        raise RuntimeError("a convolution lost its rule when it was traced; trace its backward pass with it")


class Forward(Pass):
    name, slot, positions = "conv", OUTPUT, (0, 1, None, 2)
    schema = (
        f"(Tensor input, Tensor weight, Tensor? bias, {SCHEMA}, bool channels_last, int bits=0) -> Tensor"
    )

    @classmethod
    def parse(cls, *arguments: Any) -> Self:
        end = 3 + len(Geometry._fields)
        return cls(Geometry(*arguments[3:end]), arguments[end], (), None, *arguments[end + 1 :])

    def arguments(self, *tensors: Any) -> Sequence[Any]:
        return tensors[INPUT], tensors[WEIGHT], tensors[BIAS], *self.geometry, self.channels_last, self.bits

    def dispatch(self, *tensors: Any) -> Any:
        output = super().dispatch(*tensors)
        is_traced = self.rules is not None and not torch.compiler.is_compiling() and private.in_make_fx()
        return WithoutRule().dispatch(output) if is_traced else output

    def shrink(self, given: Tensors, saved: Tensors, results: Any) -> tuple[Tensors, Any]:
        if not self.bits or saved[INPUT] is None:
            return saved, None
        if shared := relu_outputs.shrink(saved[INPUT], self.bits):
            return (None, *saved[1:], *shared), outline_of(saved[INPUT])
        codes, outline = packing.pack(saved[INPUT], self.bits)
        return (codes, *saved[1:]), outline

    def restore(self, kept: Tensors, note: Any, grad: Tensor) -> Tensors:
        if kept[INPUT] is None:
            end = -len(relu_outputs.Kept._fields)
            return relu_outputs.restore(kept[end:], note, self.bits, grad), *kept[1:end]
        if self.rules is None and not in_transform() and are_plain(grad, *kept):
            return packing.as_operand(kept[INPUT], note, self.bits), *kept[1:]
        return packing.unpack(kept[INPUT], note, self.bits, grad), *kept[1:]

    def outlines(self, *tensors: Any) -> Outlines:
        input, weight, _, bias = tensors
        size = self.geometry.output_size(input.shape, weight.shape, None if bias is None else bias.shape)
        return [Outline(size, input.dtype, self.channels_last)]

    def prepared(self, *tensors: Any) -> Callable[..., Any]:
        input, weight, _, _ = tensors
        size = _core.output_size(self.geometry, input.shape, weight.shape, None, None)
        recipe = recipe_of(Outline(size, input.dtype, self.channels_last))
        return lambda input, weight, _, bias: _core.run_conv(self.geometry, recipe, input, weight, bias)

    def gradients(self, saved: Tensors, wanted: Outlines, *grads: Any) -> Tensors:
        operands = saved[INPUT], saved[WEIGHT]
        return layer_gradients(self.geometry, *operands, GradOutput(grads[0], self.rules, *operands), wanted)

    def flops(self, *tensors: Any) -> int:
        input, weight = tensors[INPUT].shape, tensors[WEIGHT].shape
        output = self.geometry.output_size(input, weight)
        return flop_counter.conv_flop_count(input, weight, list(output), self.geometry.transposed)


PASSES = (InputGradient, WeightGradient, Forward)


class SampleGradients(Operation):
    """The weight's gradient for each sample."""

    name, positions = "per_sample_conv_weight", (0, 2)
    schema = f"(Tensor input, SymInt[] weight_size, Tensor grad_output, {SCHEMA}) -> Tensor"

    def __init__(self, geometry: Geometry, size: Size) -> None:
        self.geometry, self.size = geometry, size

    @classmethod
    def parse(cls, *arguments: Any) -> Self:
        return cls(Geometry(*arguments[3:]), arguments[1])

    def arguments(self, *tensors: Any) -> Sequence[Any]:
        return tensors[0], self.size, tensors[1], *self.geometry

    def outlines(self, *tensors: Any) -> Outlines:
        return [Outline((tensors[0].shape[0], *self.size), tensors[0].dtype)]

    def run(self, *tensors: Any) -> Any:
        input, grad_output = tensors
        out = input.new_empty((len(input), *self.size))
        return _core.conv_weight(
            input, self.size, grad_output, per_sample=True, out=out, **self.geometry.keywords()
        )

    def batched(self, count: int, axes: Axes, *tensors: Any) -> tuple[Any, Any]:
        input = mapped_first(tensors[0], axes[0], count)
        result = self.dispatch(input.flatten(0, 1), merge(tensors[1], axes[1], count, 0))
        return result.unflatten(0, input.shape[:2]), 0

    def flops(self, *tensors: Any) -> int:
        return _backward_flops(self.geometry, tensors[0].shape, self.size, tensors[1].shape, (False, True))


class Backward(Operation):
    """The gradients of input, weight and bias that have an outline, planned together.

    Its tensors are grad_output, input, weight and the edits. A call may also give a lazy grad_output for
    those.
    """

    name, positions = "conv_backward", range(3 + edits.COUNT)
    schema = (
        f"(Tensor grad_output, Tensor? input, Tensor? weight, {edits.SCHEMA}, {edits.STEPS_SCHEMA}, "
        "SymInt[]? input_size, "
        f"SymInt[]? weight_size, bool input_channels_last, bool weight_channels_last, bool bias, "
        f"ScalarType? parameter_dtype, {SCHEMA}) -> (Tensor?, Tensor?, Tensor?)"
    )

    def __init__(self, geometry: Geometry, wanted: Outlines, steps: edits.Steps = edits.NO_STEPS) -> None:
        self.geometry, self.wanted, self.steps = geometry, wanted, steps

    @classmethod
    def parse(cls, *arguments: Any) -> Self:
        activation, slope, grid, *rest = arguments[3 + edits.COUNT :]
        input, weight, input_last, weight_last, bias, parameter_dtype, *settings = rest
        dtype = parameter_dtype or arguments[0].dtype
        wanted = (
            input and Outline(tuple(input), arguments[0].dtype, input_last),
            weight and Outline(tuple(weight), dtype, weight_last),
            Outline(arguments[0].shape[1:2], dtype) if bias else None,
        )
        return cls(Geometry(*settings), wanted, (activation, slope, grid))

    def arguments(self, *tensors: Any) -> Sequence[Any]:
        sizes = [None if each is None else each.size for each in self.wanted[:2]]
        layouts = [each is not None and each.channels_last for each in self.wanted[:2]]
        parameter = self.wanted[1] or self.wanted[2]
        dtype = None if parameter is None else parameter.dtype
        return *tensors, *self.steps, *sizes, *layouts, self.wanted[2] is not None, dtype, *self.geometry

    def _sizes(self, input: Tensor, weight: Tensor) -> list[Any]:
        return [
            each.size if each else tensor.shape
            for each, tensor in zip(self.wanted, (input, weight), strict=False)
        ]

    def outlines(self, *tensors: Any) -> Outlines:
        if any(self.wanted[:2]):
            input, weight = self._sizes(*tensors[1:3])
            self.geometry.output_size(input, weight, None, tensors[0].shape)
        return self.wanted

    def prepared(self, *tensors: Any) -> Callable[..., Any]:
        recipes = tuple(map(recipe_of, self.wanted))
        return lambda grad_output, input, weight, *changes: _core.run_conv_backward(
            self.geometry, recipes, edits.join(grad_output, changes, self.steps), input, weight
        )

    def flops(self, *tensors: Any) -> int:
        mask = [each is not None for each in self.wanted[:2]]
        if not any(mask):
            return 0
        input, weight = self._sizes(*tensors[1:3])
        return _backward_flops(self.geometry, input, weight, tensors[0].shape, mask)

    def __call__(self, *tensors: Any) -> Any:
        grad_output, input, weight = tensors
        read = [*edits.tensors_of(grad_output), *edits.tensors_of(input), weight]
        if in_transform() or need_graph(*read) or is_batched(read[0]):
            return self._separately(edits.build(grad_output), edits.build(input), weight)
        if are_plain(*read):
            return self.run(*tensors)
        grad_output, changes, steps = edits.split(grad_output)
        return Backward(self.geometry, self.wanted, steps).dispatch(grad_output, input, weight, *changes)

    def _separately(self, grad_output: Tensor, input: Tensor, weight: Tensor) -> list[Tensor | None]:
        """As passes, which have derivatives."""
        dx, dw, db = self.wanted
        return [
            dx and InputGradient(self.geometry, dx.channels_last, dx.size)(None, weight, grad_output, None),
            dw and WeightGradient(self.geometry, dw.channels_last, dw.size)(input, None, grad_output, None),
            db and grad_output.sum([0, *range(2, grad_output.ndim)], dtype=db.dtype),
        ]


def layer_gradients(
    geometry: Geometry, input: Tensor | None, weight: Tensor | None, grad_output: GradOutput, wanted: Outlines
) -> list[Tensor | None]:
    """By slot. The gradients that share a rule, or have none, are computed together."""
    gradients: list[Tensor | None] = [None] * (BIAS + 1)
    slots = (INPUT, WEIGHT, BIAS)
    for slot in slots:
        if wanted[slot] is not None and gradients[slot] is None:
            sharers = grad_output.sharers(slot)
            outlines = [wanted[each] if each in sharers else None for each in slots]
            operands = None if outlines[1] is None else input, None if outlines[0] is None else weight
            results = Backward(geometry, outlines)(grad_output.edited(slot), *operands)
            for index, each in enumerate(slots):
                gradients[each] = gradients[each] if outlines[index] is None else results[index]
    return gradients
