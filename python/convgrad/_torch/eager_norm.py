"""A norm layer in eager mode."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from convgrad import _core
from convgrad._torch import norm, private
from convgrad._torch.eager import NO_GRADIENTS, Recorded, profiled, wanted_of
from convgrad._torch.modes import need_graph
from convgrad._torch.norm_formulas import Kind
from convgrad._torch.outline import Outlines, Recipe, recipe_of


class NormRoutine(NamedTuple):
    """As a convolution's. C reads the fields up to results."""

    apply: Callable[..., Tensor] | None
    saves: tuple[bool, ...]
    results: tuple[Recipe | None, ...]

    forward: norm.Forward
    wanted: Outlines
    gradients: tuple[Recipe | None, ...]  # those that take a kernel, as recipes
    passes_on: bool  # whether the residual's gradient is grad_output itself


ROUTINES: dict[object, NormRoutine | None] = {}
profiled_batch_norm = profiled("convgrad::batch_norm", _core.eager_norm)
profiled_group_norm = profiled("convgrad::group_norm", _core.eager_norm)


def routine_of(kind: Kind, *arguments: Any) -> NormRoutine | None:
    input, sources = arguments[0], arguments[:4]
    if not 2 <= input.ndim <= norm.MOST_AXES or need_graph(*arguments[4:6]):
        return None
    forward, wanted = norm.forward_of(kind, *arguments[-2:]), wanted_of(sources)
    return NormRoutine(
        _apply if any(wanted) else None,
        tuple(forward.saves(list(map(bool, wanted)))),
        tuple(map(recipe_of, forward.outlines(input))),
        forward,
        wanted,
        tuple(map(recipe_of, forward.computed(wanted))),
        forward.computed(wanted) != wanted,
    )


def _general_backward(routine: NormRoutine, grad: Tensor | None, saved: Any) -> tuple[Any, ...]:
    return (
        NO_GRADIENTS if grad is None else (None, *routine.forward.gradients(saved, routine.wanted, grad)[:4])
    )


def _backward(ctx: Any, grad: Tensor | None) -> tuple[Any, ...]:
    routine, saved = ctx.routine, ctx.saved_tensors
    if grad is None or torch.is_grad_enabled() or not _core.are_plain(grad, *saved):
        return _general_backward(routine, grad, saved)
    dx, dw, db, dr = _core.run_norm_backward(routine.gradients, routine.forward.kind, grad, *saved)
    return None, dx, dw, db, grad if routine.passes_on else dr


class _Norm(Recorded):
    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _general_backward(ctx.routine, grad, ctx.saved_tensors)


_apply = private.shortened(_Norm, _backward)
