"""The derivatives of the passes, to any order, as further passes."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from convgrad import _core, _torch
from convgrad._lazy import Lazy
from convgrad._ops import ahead, batching, edits, passes
from convgrad._ops.layer import Layer
from convgrad._ops.passes import BIAS, INPUT, OUTPUT, WEIGHT, Operands
from convgrad._ops.rules import Rules, edited
from convgrad._ops.tensors import LIBRARY, Outline, are_plain, in_transform, need_graph, outline_of

_SLOTS = 4


class Call:
    """A pass, less its tensors. It is no tuple, so that torch.func does not look inside."""

    def __init__(self, slot: int, layer: Layer, result: Outline, rules: Rules | None = None) -> None:
        self.slot, self.layer, self.result, self.rules = slot, layer, result, rules

    def compute(self, operands: Operands) -> Tensor:
        function = passes.run if are_plain(*operands) else passes.dispatch
        return function(self.slot, operands, self.layer, self.result)

    def record(self, operands: Operands, sources: Operands = ()) -> Tensor:
        """Computes it differentiably.

        `sources` are the tensors that autocast rounded the operands from. Where it can, the backward pass
        writes their gradients directly, in their own types.
        """
        if in_transform():
            if torch.compiler.is_dynamo_compiling() and self.rules is None:
                return _transformed_while_compiling(self, operands)
            return _Transformable.apply(self, *operands)  # type: ignore[no-any-return]
        if not need_graph(*operands):
            return self.compute(operands)
        if are_plain(*operands):
            return _Pass.apply(self, *operands, *sources)  # type: ignore[no-any-return]
        if self.rules is None:
            return passes.dispatch(self.slot, operands, self.layer, self.result)
        return _Pass.apply(self, *operands)  # type: ignore[no-any-return]


def _third(one: int, another: int) -> int:
    return INPUT + WEIGHT + OUTPUT - one - another


def _remember(ctx: Any, call: Call, operands: Operands, sources: Operands, needs: Sequence[bool]) -> None:
    """An operand is saved only if the other one's gradient is needed."""
    ctx.call = call
    ctx.outlines = [outline_of(each) if needs[slot] else None for slot, each in enumerate(sources)]
    saved = [None] * _SLOTS
    for slot in (INPUT, WEIGHT, OUTPUT):
        if slot != call.slot and needs[_third(call.slot, slot)]:
            saved[slot] = operands[slot]
    ctx.save_for_backward(*saved)


def bias_gradient(grad_output: Tensor | Lazy[Tensor], dtype: torch.dtype) -> Tensor:
    tensor = grad_output._tensor if isinstance(grad_output, Lazy) else grad_output
    if are_plain(tensor) and not need_graph(tensor) and not in_transform():
        return _core.conv_bias(grad_output, batched=True, dtype=dtype)
    tensor = edits.build(grad_output) if isinstance(grad_output, Lazy) else grad_output
    return tensor.sum([0, *range(2, tensor.ndim)], dtype=dtype)


def _gradients(ctx: Any, grad: Tensor, outlines: Sequence[Outline | None]) -> list[Tensor | None]:
    call, saved = ctx.call, ctx.saved_tensors
    differentiable = torch.is_grad_enabled() or in_transform()
    plain = are_plain(grad, *saved)
    gradients: list[Tensor | None] = [None] * _SLOTS
    for slot, outline in enumerate(outlines):
        if outline is None:
            continue
        cotangent = edited(call.rules, slot, grad)
        if differentiable and isinstance(cotangent, Lazy):
            cotangent = edits.build(cotangent)
        if slot == BIAS:
            gradients[slot] = bias_gradient(cotangent, outline.dtype)
            continue
        operands = list(saved)
        operands[call.slot], operands[slot] = cotangent, None
        if differentiable:
            narrow = Outline(outline.size, grad.dtype, outline.channels_last)
            gradients[slot] = Call(slot, call.layer, narrow).record(operands).to(outline.dtype)
        else:
            gradients[slot] = (passes.run if plain else passes.dispatch)(slot, operands, call.layer, outline)
    return gradients


def _plan_backward(
    call: Call, operands: Operands, gradients: Sequence[Outline | None], gpu: int
) -> list[Any]:
    """Guesses that the result's gradient will have the result's layout. What a rule does is unknown."""
    planned, tf32 = [], _torch.allows_tf32()
    for slot in (INPUT, WEIGHT, OUTPUT):
        if gradients[slot] is not None and (call.rules is None or call.rules[slot] is None):
            outlines: list[Outline | None] = [None] * _SLOTS
            other = _third(call.slot, slot)
            outlines[call.slot], outlines[slot] = call.result, gradients[slot]
            outlines[other] = outline_of(operands[other])
            planned.append(ahead.plan(slot, tuple(outlines), call.layer, gpu, tf32))
    return planned


def _will_be_used(node: Any) -> bool:
    try:
        return bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:  # its answer for a leaf whose gradient torch.autograd.grad asks for
        return True


def _asked_for(ctx: Any) -> list[Outline | None]:
    """Leaves out the gradients that this backward pass would drop, such as the weight's in
    `torch.autograd.grad(loss, input)`. The sources are the node's last inputs."""
    outlines = list(ctx.outlines)
    edges = ctx.next_functions[-len(ctx.given) :]
    for slot, (node, _) in zip(ctx.given, edges, strict=True):
        if outlines[slot] is not None and not _will_be_used(node):
            outlines[slot] = None
    return outlines


class _Pass(torch.autograd.Function):
    """Takes the call, the operands and, optionally, their sources."""

    @staticmethod
    def forward(ctx: Any, call: Call, *tensors: Tensor | None) -> Tensor:
        operands, sources = tensors[:_SLOTS], tensors[-_SLOTS:]
        _remember(ctx, call, operands, sources, [each is not None and each.requires_grad for each in sources])
        ctx.given = [slot for slot, each in enumerate(sources) if each is not None]
        ctx.skipped = len(tensors) - _SLOTS + 1
        if not are_plain(*operands):
            return passes.dispatch(call.slot, operands, call.layer, call.result)
        result = passes.run(call.slot, operands, call.layer, call.result)
        if result.is_cuda:
            ctx.planned = _plan_backward(call, operands, ctx.outlines, result.get_device())
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        outlines = ctx.outlines
        if are_plain(grad):
            outlines = _asked_for(ctx)
            for planned in getattr(ctx, "planned", ()):
                ahead.wait(planned)
        return *[None] * ctx.skipped, *_gradients(ctx, grad, outlines)


class _Transformable(torch.autograd.Function):
    """The form that torch.func needs. It is slower to call, and torch.compile cannot trace its `jvp`."""

    generate_vmap_rule = True

    @staticmethod
    def forward(call: Call, *operands: Tensor | None) -> Tensor:
        return call.compute(operands)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
        call, *operands = inputs
        ctx.call = call
        ctx.outlines = [None if each is None else outline_of(each) for each in operands]
        ctx.save_for_backward(*operands[:BIAS], None)
        ctx.save_for_forward(*operands[:BIAS], None)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        needs = ctx.needs_input_grad[1:]
        outlines = [outline if need else None for outline, need in zip(ctx.outlines, needs, strict=True)]
        return None, *_gradients(ctx, grad, outlines)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Tensor:
        """A pass is linear in each of its two operands. PyTorch gives zeros for a missing tangent."""
        call = Call(ctx.call.slot, ctx.call.layer, ctx.call.result)
        first, second = (slot for slot in (INPUT, WEIGHT, OUTPUT) if slot != call.slot)
        one, other = list(ctx.saved_tensors), list(ctx.saved_tensors)
        one[first], one[BIAS], other[second] = tangents[first], tangents[BIAS], tangents[second]
        return call.record(one) + call.record(other)


def _transformed(slot: int, size: Any, dtype: torch.dtype, channels_last: bool, *rest: Any) -> Any:
    values: list[Any] = [None if isinstance(each, str) else each for each in rest]
    call = Call(slot, Layer(*values[_SLOTS:]), Outline(size, dtype, channels_last))
    return _Transformable.apply(call, *values[:_SLOTS])


def _transformed_while_compiling(call: Call, operands: Operands) -> Tensor:
    """torch.compile can follow `_Transformable` only by running it, on plain arguments. Older releases do
    not count None as one."""
    rest = ["" if each is None else each for each in (*operands, *call.layer)]
    return torch._dynamo.nonstrict_trace(_transformed)(call.slot, *call.result, *rest)  # type: ignore[no-any-return]


def _operator_context(slot: int, ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    operands, layer, result = passes.parse(slot, inputs)
    needs = [each is not None and each.requires_grad for each in operands]
    _remember(ctx, Call(slot, layer, result), operands, operands, needs)
    ctx.no_gradients = [None] * (len(inputs) - 3)


def _operator_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    gradients = _gradients(ctx, grad, ctx.outlines)
    del gradients[OUTPUT if ctx.call.slot == OUTPUT else BIAS]
    return *gradients, *ctx.no_gradients


for _slot, _operator in enumerate(passes.OPERATORS):
    torch.library.register_autograd(
        _operator, _operator_backward, setup_context=partial(_operator_context, _slot), lib=LIBRARY
    )
batching.register()
