"""A convolution whose backward pass leaves the weight's gradient to a queue, where it can wait.

The node has an edge to each leaf that the weight's gradient would reach. So autograd runs it whenever one of
them is wanted, and tells which. The edges pass over a parametrization's own nodes, whose saved tensors a
backward pass would free before the queue could use them.
"""

import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from convgrad._torch import conv_calls
from convgrad._torch.checks import check_tensor
from convgrad._torch.conv import BIAS, INPUT, WEIGHT, layer_gradients
from convgrad._torch.geometry import Geometry
from convgrad._torch.graph import Use, asked_for, history_of, use_of
from convgrad._torch.modes import (
    autocast_dtype,
    in_transform,
    need_graph,
    records_forward_alone,
    rounded,
    rounding,
)
from convgrad._torch.outline import outline_of
from convgrad._torch.private import has_no_history, is_given_gradient, wants_every_gradient
from convgrad._torch.rules import LAYER, GradOutput, Rules
from convgrad.nn import _ddp, _hooks
from convgrad.nn._queue import Job, WeightGradientQueue


class _Site(NamedTuple):
    """One forward call of a layer."""

    queue: WeightGradientQueue
    geometry: Geometry
    rules: Rules | None
    weight: Tensor
    targets: Sequence[Tensor]  # where its gradient goes: the weight itself, or a parametrization's originals
    between: Sequence[Node]  # that parametrization's nodes
    may_wait: bool
    borrows_input: bool  # the caller's own, such as a pipeline's buffer for receiving
    hidden: bool  # from DistributedDataParallel: the node has no edges to the targets


def _wanted(site: _Site, nodes: Sequence[Node]) -> tuple[list[int], bool]:
    """The positions of the targets whose gradient this backward pass wants, and whether those can wait."""
    uses = [use_of(node) for node in nodes]
    needed_now = Use.RETURNED in uses or torch.is_grad_enabled() or any(map(_hooks.is_awaited, site.targets))
    if site.hidden and wants_every_gradient():
        needed_now = needed_now or Use.PASSED_ON in uses  # something else in the graph leads to them
        uses = [Use.PASSED_ON] * len(uses)
    # A parametrization that this pass runs for another reason, such as a gradient penalty, is freed by it.
    needed_now = needed_now or any(use_of(node) is not Use.DROPPED for node in site.between)
    wanted = [i for i, use in enumerate(uses) if use is not Use.DROPPED and site.targets[i].requires_grad]
    if wanted and needed_now and site.hidden:
        raise RuntimeError(
            f"the gradient of a weight of shape {tuple(site.weight.shape)} cannot be put off under "
            "DistributedDataParallel, as the backward pass needs it at once or also reaches the weight by "
            "another way; set queue=None on that layer"
        )
    return wanted, site.may_wait and not needed_now


def _spread(site: _Site, wanted: Sequence[int], gradient: Tensor) -> list[Tensor | None]:
    """From the weight's gradient to one for each target."""
    if not site.between:
        return [gradient]
    leaves = [site.targets[i] for i in wanted]
    with _hooks.suspended(leaves):
        shares = torch.autograd.grad(
            site.weight, leaves, gradient, True, torch.is_grad_enabled(), allow_unused=True
        )
    by_position = dict(zip(wanted, shares, strict=True))
    return [by_position.get(i) for i in range(len(site.targets))]


def _with_share(site: _Site, waiting: weakref.ref[Job], gradient: Tensor) -> Tensor:
    """The backward pass has also reached the weight by another way, and its hooks must see the whole."""
    job = waiting()
    if job is None or job not in site.queue._jobs:
        return gradient
    if site.between:
        raise RuntimeError(
            f"the gradient of a parametrized weight of shape {tuple(site.weight.shape)} cannot be put "
            "off, as the backward pass also reaches one of its parameters that has hooks; set queue=None on "
            "that layer"
        )
    site.queue._jobs.remove(job)
    return gradient + job.gradient()


class _QueuedConvolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden_from_autograd: tuple[_Site, Tensor], *tensors: Any) -> Tensor:
        """`tensors` are the ends of the weight's edges, then the input and the bias."""
        site, weight = hidden_from_autograd
        input, bias = tensors[-2:]
        ctx.site, ctx.given, ctx.edges = site, [INPUT] if bias is None else [INPUT, BIAS], len(tensors) - 2
        ctx.outlines = [
            outline_of(each) if each is not None and each.requires_grad else None
            for each in (input, None, None, bias)
        ]
        ctx.set_materialize_grads(False)
        is_shown = site.rules is not None and site.rules[LAYER] is not None
        ctx.save_for_backward(input, weight if input.requires_grad or is_shown else None)
        return conv_calls.conv(input, weight, bias, site.geometry)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        site: _Site = ctx.site
        shares: list[Tensor | None] = [None] * ctx.edges
        if grad is None:
            return None, *shares, None, None
        if site.hidden:
            nodes = [get_gradient_edge(each).node for each in site.targets]
        else:
            nodes = [node for node, _ in ctx.next_functions[: ctx.edges]]
        wanted, waits = _wanted(site, nodes)
        outlines = asked_for(ctx, ctx.given, ctx.outlines)
        outlines[WEIGHT] = outline_of(site.weight) if wanted and not waits else None
        input, weight = ctx.saved_tensors
        # A buffer may be filled again in a way that its version does not count, as by torch.distributed.
        borrowed = [grad] if outlines[WEIGHT] is None and is_given_gradient(grad) else []
        grad_output = GradOutput(grad.clone() if borrowed else grad, site.rules, input, weight)
        dx, dw, _, db = layer_gradients(site.geometry, input, weight, grad_output, outlines)
        if dw is not None:
            return None, *_spread(site, wanted, dw), dx, db

        leaves = [site.targets[i] for i in wanted]
        if not site.hidden:
            for i in wanted:
                _hooks.ignore_none(site.targets[i], nodes[i])
        if site.queue._includes_weights:
            leaves = [each for each in site.targets if each.requires_grad]
        if leaves:
            whole = len(leaves) == len(site.targets)
            kept = input.detach().clone() if site.borrows_input else input.detach()
            job = Job(
                site.weight, leaves, whole, site.geometry, kept, grad_output, [input.detach(), *borrowed]
            )
            site.queue._jobs.append(job)
            for i in () if site.hidden else wanted:
                _hooks.before_hooks(site.targets[i], partial(_with_share, site, weakref.ref(job)))
        return None, *shares, dx, db


def queued_conv(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    geometry: Geometry,
    rules: Rules | None,
    queue: WeightGradientQueue,
    private: bool,
) -> Tensor:
    """`private` tells that a computed weight was made for this call, so that no backward pass can name it.

    Any other computed weight keeps its own edge, and gets its gradient in the backward pass.
    """
    if records_forward_alone():
        return conv_calls.conv(input, weight, bias, geometry, rules)  # such a program has no queue
    if not torch.compiler.is_compiling():
        _ddp.note_wrapper()
    elif need_graph(weight):
        eager = torch.compiler.disable(_record)  # type: ignore[no-untyped-call]
        return eager(input, weight, bias, geometry, rules, queue, private)  # type: ignore[no-any-return]
    if not need_graph(weight):
        return conv_calls.conv(input, weight, bias, geometry, rules)
    return _record(input, weight, bias, geometry, rules, queue, private)


def _record(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    geometry: Geometry,
    rules: Rules | None,
    queue: WeightGradientQueue,
    private: bool,
) -> Tensor:
    if in_transform():
        raise ValueError("queue is given, but torch.func and forward-mode gradients cannot be put off")
    check_tensor("input", input)
    check_tensor("bias", bias, optional=True)
    if not conv_calls.has_batch("input", input.shape, geometry):
        return _record(input.unsqueeze(0), weight, bias, geometry, rules, queue, private).squeeze(0)
    _ddp.note_wrapper()
    targets, between = history_of(weight) if private else ([weight], [])
    may_wait = queue._attended and (private or weight.is_leaf)
    if input.grad_fn is None and not need_graph(bias):
        _ddp.never_wait_for(targets)  # without edges, no backward(inputs=parameters) would come this far
    ddp_waits = _ddp.waits_for(targets)
    hidden = may_wait and ddp_waits is True
    dtype = autocast_dtype(input)
    borrows = rounding(input, dtype) is None and has_no_history(input)
    may_wait = may_wait and ddp_waits is not False
    site = _Site(queue, geometry, rules, weight, targets, between, may_wait, borrows, hidden)
    ends = [] if hidden else targets
    return _QueuedConvolution.apply((site, rounded(weight, dtype)), *ends, rounded(input, dtype), bias)  # type: ignore[no-any-return]
