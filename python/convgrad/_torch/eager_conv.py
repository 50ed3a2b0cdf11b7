"""A convolution layer in eager mode."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from convgrad import _core
from convgrad._torch import precompile, private
from convgrad._torch.conv import BIAS, INPUT, OUTPUT, WEIGHT, Forward, layer_gradients, wants_channels_last
from convgrad._torch.eager import NO_GRADIENTS, Recorded, profiled, wanted_of
from convgrad._torch.geometry import Geometry
from convgrad._torch.graph import asked_for
from convgrad._torch.modes import autocast_dtype, rounding
from convgrad._torch.outline import Outlines, Recipe, outline_of, recipe_of
from convgrad._torch.rules import LAYER, GradOutput, Rules


class ConvRoutine(NamedTuple):
    """C reads the fields up to output. None stands for a step that is left out."""

    apply: Callable[..., Tensor] | None
    saves: tuple[bool, ...]
    geometry: Geometry
    input_dtype: torch.dtype | None  # this and the next two are autocast's roundings
    weight: Recipe | None
    bias: Recipe | None
    output: Recipe | None

    operands: Outlines  # by slot, as rounded, with the output
    wanted: Outlines  # by slot, in the types of the tensors that autocast rounded
    gradients: tuple[Recipe | None, ...]  # those three as recipes
    given: Sequence[int]  # the slots with a tensor
    planned: list[Any]  # compiles that the first backward pass waits for


ROUTINES: dict[object, ConvRoutine | None] = {}
SHOWING_ROUTINES: dict[object, ConvRoutine | None] = {}  # these save the operands for a layer's rule
profiled_conv = profiled("convgrad::conv", _core.eager_conv)


def plan_backward(routine: ConvRoutine, rules: Rules | None, gpu: int) -> list[Any]:
    """Guesses that the output's gradient will have the output's layout. What a rule does is unknown."""
    free = tuple(
        each if rules is None or rules[slot] is rules[LAYER] is None else None
        for slot, each in enumerate(routine.wanted)
    )
    return [precompile.start(routine.geometry, routine.operands, free, gpu)] if any(free) else []


def _is_worth_transposing(geometry: Geometry, input: Tensor, weight: Tensor) -> bool:
    """A GPU's kernels for few pixels read the weight channels-last, and rounding it so saves them a copy."""
    has_taps = weight.shape[2:].numel() > 1
    return input.is_cuda and has_taps and geometry.groups == 1 and weight.numel() > input.numel()


def routine_of(
    geometry: Geometry, rules: Rules | None, input: Tensor, weight: Tensor, bias: Tensor | None
) -> ConvRoutine | None:
    """None for an input without a batch, and for some wrong calls."""
    tensors = (input, weight, None, bias)
    sources = {slot: each for slot, each in enumerate(tensors) if each is not None}
    if input.ndim != weight.ndim or any(each.device != input.device for each in sources.values()):
        return None
    forward, wanted = Forward(geometry, wants_channels_last(input, weight), (), rules), wanted_of(tensors)
    operands: list[Any] = [None] * len(tensors)
    rounded, dtype = list(operands), autocast_dtype(input)
    for slot, source in sources.items():
        operands[slot] = outline_of(source)
        if (narrow := rounding(source, dtype)) is not None:
            rounded[slot] = operands[slot] = operands[slot]._replace(dtype=narrow)
    is_shown = rules is not None and rules[LAYER] is not None
    if rounded[WEIGHT] and not is_shown and _is_worth_transposing(geometry, input, weight):
        rounded[WEIGHT] = operands[WEIGHT] = operands[WEIGHT]._replace(channels_last=True)
    (operands[OUTPUT],) = forward.outlines(*tensors)
    operands[OUTPUT] = operands[OUTPUT]._replace(dtype=operands[INPUT].dtype)
    routine = ConvRoutine(
        _apply if any(wanted) else None,
        tuple(forward.saves(list(map(bool, wanted)))),
        geometry,
        rounding(input, dtype),
        recipe_of(rounded[WEIGHT]),
        recipe_of(rounded[BIAS]),
        recipe_of(operands[OUTPUT]),
        tuple(operands),
        wanted,
        tuple(recipe_of(wanted[slot]) for slot in (INPUT, WEIGHT, BIAS)),
        list(sources),
        [],
    )
    if input.is_cuda:
        routine.planned.extend(plan_backward(routine, rules, input.get_device()))
    return routine


def _general_backward(
    ctx: Any, grad: Tensor | None, saved: Sequence[Any], wanted: Outlines
) -> tuple[Any, ...]:
    if grad is None:
        return NO_GRADIENTS
    rules, source = ctx.state  # the weight before it was rounded
    input, weight = saved[:2]
    if source is not None and weight is not None and torch.is_grad_enabled():
        values, weight = weight, source.to(weight.dtype)  # C rounded it, with no graph
        weight.detach().copy_(values)  # the source may have changed since
    return None, *layer_gradients(
        ctx.routine.geometry, input, weight, GradOutput(grad, rules, input, weight), wanted
    )


def _backward(ctx: Any, grad: Tensor | None) -> tuple[Any, ...]:
    routine = ctx.routine
    input, weight, _, _, _ = saved = ctx.saved_tensors
    if routine.planned:
        for planned in routine.planned:
            precompile.wait(planned)
        routine.planned.clear()
    if not private.wants_every_gradient():
        return _general_backward(ctx, grad, saved, asked_for(ctx, routine.given, routine.wanted))
    if grad is None or ctx.state[0] or torch.is_grad_enabled() or not _core.are_plain(grad, input, weight):
        return _general_backward(ctx, grad, saved, routine.wanted)
    dx, dw, db = _core.run_conv_backward(routine.geometry, routine.gradients, grad, input, weight)
    return None, dx, dw, None, db


class _Convolution(Recorded):
    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _general_backward(ctx, grad, ctx.saved_tensors, ctx.routine.wanted)


_apply = private.shortened(_Convolution, _backward)
