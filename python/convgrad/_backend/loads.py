"""Moves a batch norm's map to the call of the convolution that reads its result, whose load can apply it.

This follows `stores`, whose calls it rewrites in place. The planner decides whether a kernel does it.
"""

import math
import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from convgrad._backend.graph import LOG, label, traced_elements
from convgrad._backend.joins import (
    add_call,
    are_alike,
    arguments_by_name,
    can_join,
    is_wrapped,
    own_notes,
    results_of,
    source_of,
)
from convgrad._torch import conv, conv_norm, edits, norm, norm_conv, private
from convgrad._torch.graph import behind
from convgrad._torch.outline import is_channels_last

# A smaller image waits in a GPU's cache, and a layer with more weights is not bound by memory.
_LEAST_BYTES = 16 << 20
_MOST_WEIGHTS = 1 << 17

_FORWARD = (conv_norm.Forward.operator, norm_conv.Forward.operator)
_AFTER_MAP = {
    conv.Backward.operator: norm_conv.Backward.operator,
    conv_norm.Backward.operator: norm_conv.BackwardBetween.operator,
}


def _bytes(value: Any) -> int:
    return traced_elements(value) * value.element_size() if torch.is_tensor(value) else 0


def may_pay(image: torch.Tensor, weight: torch.Tensor, given: dict[str, Any]) -> bool:
    """Where it cannot, a map that stays with its sums saves a launch."""
    weights = private.traced_value(weight.numel())
    is_pointwise = (
        private.traced_value(math.prod([*weight.shape[2:], *given["stride"], given["groups"]])) == 1
    )
    is_large = _bytes(image) >= _LEAST_BYTES
    return (
        image.is_cuda and is_channels_last(image) and is_pointwise and is_large and weights <= _MOST_WEIGHTS
    )


def _is_twin(one: Any, other: Node) -> bool:
    return are_alike(one, other) and private.are_same_sizes(
        one.meta["val"].stride(), other.meta["val"].stride()
    )


def _rewrite(node: Node, target: Any, changes: dict[str, Any]) -> None:
    given = arguments_by_name(node) | changes
    if is_wrapped(node):
        node.args, node.kwargs = (target,), given
    else:
        node.target, node.args, node.kwargs = target, (), given
        node.args, node.kwargs = tuple(private.arguments_of(node).values()), {}
    node.meta = own_notes(node)


def _result(call: Node, index: int) -> Node:
    return dict(results_of(call)).get(index) or add_call(
        call, operator.getitem, (call, index), {}, call.meta["val"][index]
    )


# ---- Forward ----


def _widen(node: Node, changes: dict[str, Any]) -> None:
    """Makes it a `norm_conv.Forward`, whose fourth result comes before those that a wrapper adds."""
    if private.operator_of(node) is conv_norm.Forward.operator:
        results = node.meta["val"]
        node.meta["val"] = (*results[:3], results[0].new_empty(0), *results[3:])
        for index, each in results_of(node):
            each.update_arg(1, index + (index >= 3))
    _rewrite(node, norm_conv.Forward.operator, changes)


def _set_result(node: Node, index: int, value: torch.Tensor) -> None:
    node.meta["val"] = (*node.meta["val"][:index], value, *node.meta["val"][index + 1 :])


def _move_forward(node: Node) -> None:
    given = arguments_by_name(node)
    output = given.pop("conv_input")
    source = source_of(output, *_FORWARD)
    if (
        not source
        or output.args[1] != 0
        or not may_pay(output.meta["val"], given["conv_weight"].meta["val"], given)
    ):
        return
    earlier, image = arguments_by_name(source), _result(source, 2)
    residual = earlier["residual"]
    are_twins = _is_twin(image, output) and (residual is None or _is_twin(residual, output))
    if (
        not are_twins
        or any(each is output for each in private.flatten(given))
        or not can_join([output, node])
    ):
        return
    LOG.info("%s: the norm's map + convolution", label(source))
    both = _result(source, 1)
    statistics = [
        add_call(node, torch.ops.aten.select.int, (both, 0, part), {}, both.meta["val"][part])
        for part in (0, 1)
    ]
    tensors = zip(
        norm_conv.FORWARD_TENSORS, [*statistics, earlier["weight"], earlier["bias"], residual], strict=True
    )
    settings = {"map_activation": earlier.get("activation"), "map_slope": earlier.get("slope", 0.0)}
    _widen(node, {"conv_input": image, **{f"map_{name}": each for name, each in tensors}, **settings})
    _rewrite(source, private.operator_of(source), {"residual": None, "activation": None, "maps": False})
    _set_result(node, 3, output.meta["val"])
    _set_result(source, 0, output.meta["val"].new_empty(0))
    output.args = (node, 3)


# ---- Backward ----


def _leave_map_out(source: Node, prefix: str, given: dict[str, Any]) -> tuple[Node, Node, Node]:
    """Has the call give the norm's grad_output and both its sums, and not its unread grad_input."""
    mask, values = given[f"{prefix}mask"], source.meta["val"]
    image, mean = values[-sum(mask)], given[f"{prefix}mean"].meta["val"]
    own = values[: -sum(mask)]
    added = int(bool(prefix) and not given["keeps"])
    first = len(own) + added
    sums = [first + part for part in (0, 1) if mask[1 + part]]
    for index, each in results_of(source):
        each.update_arg(1, index + added if index < len(own) else sums[index - len(own) - 1])
    source.meta["val"] = [*[image] * added, *own, mean.new_empty(mean.shape), mean.new_empty(mean.shape)]
    _rewrite(
        source,
        source.target,
        {f"{prefix}mask": [False, True, True, False]} | ({"keeps": True} if prefix else {}),
    )
    return (
        _result(source, 0) if prefix else given["grad_output"],
        _result(source, first),
        _result(source, first + 1),
    )


def _raises_peak(source: Node, norm_input: Node, node: Node) -> bool:
    """The norm's input would live beside the convolution's gradient. The backward pass starts at the step's
    peak of memory, so it must first have used up as much of what was saved."""
    earlier = behind([source], lambda each: each.all_input_nodes)
    saved = [each for each in earlier if each.op == "placeholder" and each is not norm_input]
    return sum(_bytes(each.meta.get("val")) for each in saved) < max(map(_bytes, node.meta["val"]))


def _move_backward(node: Node) -> None:
    own = arguments_by_name(node)
    gradient, weight = own.pop("grad_output"), own["weight"]
    source = source_of(
        gradient, norm.Backward.operator, conv_norm.Backward.operator, norm_conv.BackwardBetween.operator
    )
    if not source or len(gradient.users) > 1 or any(each is gradient for each in own.values()):
        return
    given, prefix = arguments_by_name(source), "" if source.target is norm.Backward.operator else "norm_"
    of_norm = {name.removeprefix(prefix): each for name, each in given.items() if name.startswith(prefix)}
    mask, gain = [*of_norm["mask"], False], of_norm["weight"]
    is_edited = (
        any(own[name] is not None for name in private.parameter_names(node.target)[3 : 3 + edits.COUNT])
        or own["activation"]
        or own["grid"]
    )
    if (
        not (mask[0] and gradient.args[1] == len(source.meta["val"]) - sum(mask) and of_norm["training"])
        or any([mask[3], of_norm["residual"], of_norm["groups"], of_norm["bits"], is_edited])
        or (gain and gain.meta["val"].dtype != of_norm["mean"].meta["val"].dtype)  # the sums would be rounded
        or not (prefix or _is_twin(given["grad_output"], gradient))
        or not (own["input_size"] and may_pay(gradient.meta["val"], weight.meta["val"], own))
        or not can_join([gradient, node])
    ):
        return
    if _raises_peak(source, of_norm["input"], node):
        LOG.info("%s: the norm's map stays apart, as it would raise the peak of memory", label(source))
        return
    LOG.info("%s: the norm's map + input's gradient", label(source))
    node.update_arg(0, None)
    node.graph.erase_node(gradient)
    grad_output, of_norm["grad_weight"], of_norm["grad_bias"] = _leave_map_out(source, prefix, given)
    changes = {f"map_{name}": of_norm[name] for name in (*norm_conv.BACKWARD_TENSORS, "activation", "slope")}
    overwrites = bool(prefix) and not given["keeps"]
    _rewrite(node, _AFTER_MAP[node.target], {"grad_output": grad_output, "overwrites": overwrites, **changes})


def move_maps(graph: Graph, allowed: set[str]) -> None:
    for node in [each for each in graph.nodes if each.op == "call_function"]:
        if "map" in allowed and private.operator_of(node) in _FORWARD:
            _move_forward(node)
        elif "gradient_map" in allowed and node.target in _AFTER_MAP:
            _move_backward(node)
