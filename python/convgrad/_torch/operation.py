"""The description of an operation, from which its eager, compiled and transformed paths follow."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.utils import flop_counter

from convgrad._torch import precompile, private, shortcut
from convgrad._torch.checks import REVERT_FIRST
from convgrad._torch.graph import asked_for
from convgrad._torch.modes import are_plain, have_tangents, in_transform, need_graph
from convgrad._torch.outline import Outlines, outline_of

Tensors = Sequence[Any]  # an operation's, of which some may be None
Axes = Sequence[int | None]  # where each has vmap's axis

_LIBRARY = torch.library.Library("convgrad", "DEF")  # type: ignore[no-untyped-call]
_KINDS: dict[str, type["Operation"]] = {}
_UNDECLARED: list[Any] = []  # the operators that Inductor has not been told of


class Operation:
    """An instance holds all of a call but its tensors. A subclass with a `name` becomes an operator.

    Its result is a tensor or a tuple. The last `statistics` entries of a tuple have no derivative, and are
    saved.
    """

    name: ClassVar[str]
    schema: ClassVar[str]
    positions: ClassVar[Sequence[int | None]]  # of each tensor among the operator's arguments
    statistics: ClassVar[int] = 0
    returns_list: ClassVar[bool] = False  # the operator gives only the results that are not None
    operator: ClassVar[Any]

    is_operator_call = True  # false if the derivative depends on more than the operator's arguments

    # ---- What a subclass gives ----

    @classmethod
    def parse(cls, *arguments: Any) -> Self:
        """From the operator's arguments."""
        return cls()

    def arguments(self, *tensors: Any) -> Sequence[Any]:
        """The reverse."""
        return tensors

    def outlines(self, *tensors: Any) -> Outlines:
        """One for each result."""
        raise NotImplementedError

    def run(self, *tensors: Any) -> Any:
        """Calls C. A subclass gives this or `prepared`."""
        return self.prepared(*tensors)(*tensors)

    def prepared(self, *tensors: Any) -> Callable[..., Any]:
        """`run` for all tensors of these types, shapes and strides. It must not hold on to them."""
        return self.run

    def saves(self, needs: Sequence[bool]) -> Sequence[bool]:
        """Which tensors the gradients use, given which of them need one."""
        return [False] * len(needs)

    def shrink(self, given: Tensors, saved: Tensors, results: Any) -> tuple[Tensors, Any]:
        """What is kept in place of those tensors, and a note for `restore`, which is None if they stay."""
        return saved, None

    def restore(self, kept: Tensors, note: Any, grad: Tensor) -> Tensors:
        """The reverse, as far as `gradients` needs it."""
        raise NotImplementedError

    def gradients(self, saved: Tensors, wanted: Outlines, *grads: Any) -> Tensors:
        """One for each tensor; None where no outline is given. `saved` ends with the statistics."""
        raise RuntimeError(f"convgrad::{self.name} has no derivative")

    def tangent(self, tensors: Tensors, tangents: Tensors) -> Any:
        """Made of operations alone. PyTorch's own would lose the tangents of an outer forward mode here."""
        raise RuntimeError(f"convgrad::{self.name} has no derivative")

    def batched(self, count: int, axes: Axes, *tensors: Any) -> tuple[Any, Any]:
        """Under vmap: the results of `count` calls, and where they have the axis."""
        raise RuntimeError(f"convgrad::{self.name} cannot be mapped with vmap")

    def flops(self, *tensors: Any) -> int:
        """As PyTorch's FlopCounterMode counts them."""
        return 0

    def transformed(self, *tensors: Any) -> Any:
        """Under torch.func and forward mode. In place of `tangent` and `batched`, an operation may give its
        definition in PyTorch's own operations here."""
        if torch.compiler.is_dynamo_compiling() and self.is_operator_call:
            arguments = ["" if each is None else each for each in self.arguments(*tensors)]
            return private.run_untraced(_transformed, self.name, *arguments)
        return _transform(self, tensors)

    # ---- What follows ----

    def __call__(self, *tensors: Any) -> Any:
        """Computes it differentiably."""
        if in_transform():
            return self.transformed(*tensors)
        if not need_graph(*tensors):
            return self.compute(*tensors)
        if self.is_operator_call and not are_plain(*tensors):
            return self.dispatch(*tensors)
        return _Differentiable.apply(self, *tensors)

    def compute(self, *tensors: Any) -> Any:
        """Where no graph is being recorded."""
        return self.run(*tensors) if are_plain(*tensors) else self.dispatch(*tensors)

    def dispatch(self, *tensors: Any) -> Any:
        return self.operator(*self.arguments(*tensors))

    @classmethod
    def tensors_among(cls, arguments: Sequence[Any]) -> list[Any]:
        """The dispatcher leaves out trailing arguments that have their defaults."""
        return [None if each is None or each >= len(arguments) else arguments[each] for each in cls.positions]

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            return
        _KINDS[cls.name] = cls
        _LIBRARY.define(cls.name + cls.schema, tags=(torch.Tag.pt2_compliant_tag,))  # type: ignore[no-untyped-call]
        cls.operator = getattr(torch.ops.convgrad, cls.name).default
        shortcut.add(cls.operator)
        _UNDECLARED.append(cls.operator)
        _LIBRARY.impl(cls.name, partial(_kernel, cls), "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
        _LIBRARY.impl(cls.name, partial(_autograd_kernel, cls), "Autograd")  # type: ignore[no-untyped-call]
        torch.library.register_fake(cls.operator, partial(_fake_kernel, cls), lib=_LIBRARY)
        torch.library.register_vmap(cls.operator, partial(_vmap_kernel, cls), lib=_LIBRARY)
        if cls.flops is not Operation.flops:
            flop_counter.register_flop_formula(cls.operator.overloadpacket, get_raw=True)(
                partial(_flops, cls)
            )


def _returned(kind: type[Operation], results: Any) -> Any:
    return [each for each in results if each is not None] if kind.returns_list else results


def _kernel(kind: type[Operation], *arguments: Any) -> Any:
    precompile.finish_calls()
    run = kind.parse(*arguments).prepared(*kind.tensors_among(arguments))

    def routine(*arguments: Any) -> Any:
        return _returned(kind, run(*kind.tensors_among(arguments)))

    results = routine(*arguments)
    shortcut.leave(routine)
    return results


def _autograd_kernel(kind: type[Operation], *arguments: Any) -> Any:
    operation, tensors = kind.parse(*arguments), kind.tensors_among(arguments)
    if need_graph(*tensors):
        results = (
            operation.transformed(*tensors) if in_transform() else _Differentiable.apply(operation, *tensors)
        )
    elif are_plain(*tensors):
        return _kernel(kind, *arguments)
    elif have_tangents(*tensors):
        results = operation.transformed(*tensors)
    else:
        with private.below_autograd():
            return kind.operator(*arguments)
    return _returned(kind, results)


def _fake_kernel(kind: type[Operation], *arguments: Any) -> Any:
    private.declare_to_inductor(_UNDECLARED)
    private.finish_earlier_reads(kind.operator)
    tensors = kind.tensors_among(arguments)
    like = next(each for each in tensors if each is not None)
    results = [each and each.empty(like) for each in kind.parse(*arguments).outlines(*tensors)]
    return results[0] if len(results) == 1 else _returned(kind, tuple(results))


def _vmap_kernel(kind: type[Operation], info: Any, axes: Sequence[Any], *arguments: Any) -> Any:
    return kind.parse(*arguments).batched(
        info.batch_size, kind.tensors_among(axes), *kind.tensors_among(arguments)
    )


def _flops(kind: type[Operation], *arguments: Any, out_val: Any) -> int:
    return kind.parse(*arguments).flops(*kind.tensors_among(arguments))


def _statistics(ctx: Any, results: Any) -> Sequence[Tensor]:
    if not ctx.operation.statistics:
        return ()
    statistics: Sequence[Tensor] = results[-ctx.operation.statistics :]
    ctx.mark_non_differentiable(*statistics)
    return statistics


def _backward(ctx: Any, wanted: Outlines, grads: Sequence[Tensor | None]) -> tuple[Any, ...]:
    grads = grads[: len(grads) - ctx.operation.statistics]
    if all(each is None for each in grads):
        return None, *[None for _ in wanted]
    saved = ctx.saved_tensors
    saved = saved if ctx.note is None else ctx.operation.restore(saved, ctx.note, grads[0])
    return None, *ctx.operation.gradients(saved, wanted, *grads)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operation: Operation, *tensors: Any) -> Any:
        results = operation.compute(*tensors)
        needs = [each is not None and each.requires_grad for each in tensors]
        ctx.operation = operation
        ctx.given = [index for index, each in enumerate(tensors) if each is not None]
        ctx.outlines = [outline_of(each) if needs[index] else None for index, each in enumerate(tensors)]
        saved = [tensors[index] if each else None for index, each in enumerate(operation.saves(needs))]
        kept, ctx.note = operation.shrink(tensors, saved, results)
        ctx.save_for_backward(*kept, *_statistics(ctx, results))
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        return _backward(ctx, asked_for(ctx, ctx.given, ctx.outlines), grads)


class _Transformable(torch.autograd.Function):
    """The form that torch.func needs. It is slower to call, and cannot tell early what needs a gradient."""

    generate_vmap_rule = True

    @staticmethod
    def forward(operation: Operation, *tensors: Any) -> Any:
        return operation.compute(*tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.operation, *tensors = inputs
        ctx.note = None
        ctx.outlines = [None if each is None else outline_of(each) for each in tensors]
        ctx.save_for_backward(*tensors, *_statistics(ctx, output))
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        needs = zip(ctx.outlines, ctx.needs_input_grad[1:], strict=True)
        return _backward(ctx, [outline if need else None for outline, need in needs], grads)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Any:
        return ctx.operation.tangent(ctx.saved_tensors, tangents)


def _transform(operation: Operation, tensors: Tensors) -> Any:
    try:
        return _Transformable.apply(operation, *tensors)
    except RuntimeError as error:
        if "custom_function_call" in str(error):
            what = "torch.func can neither functionalize convgrad's layers nor transform their exported form"
            raise RuntimeError(f"{what}; {REVERT_FIRST}") from error
        raise


def _transformed(name: str, *marked: Any) -> Any:
    """Takes "" for None, which older compilers refuse as an argument."""
    kind, arguments = _KINDS[name], [None if isinstance(each, str) and not each else each for each in marked]
    return _transform(kind.parse(*arguments), kind.tensors_among(arguments))


def mapped_first(tensor: Tensor, axis: int | None, count: int) -> Tensor:
    return tensor.expand(count, *tensor.shape) if axis is None else tensor.movedim(axis, 0)


def merge(tensor: Tensor, axis: int | None, count: int, into: int) -> Tensor:
    """Makes vmap's axis the outer part of another."""
    return mapped_first(tensor, axis, count).movedim(0, into).flatten(into, into + 1)
