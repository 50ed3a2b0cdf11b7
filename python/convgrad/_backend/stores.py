"""Joins each convolution with the norm that reads its result, so that its store can take the norm's sums.

In the backward pass those two belong to different layers. So this works on the graphs that Inductor gets for
each direction, which are functional, and which it sorts afterwards.
"""

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Graph, Node

from convgrad._backend.graph import LOG, label
from convgrad._torch import conv, conv_norm, norm, private
from convgrad._torch.graph import behind

_aten = torch.ops.aten


def _is_call(value: Any, *targets: Any) -> bool:
    return isinstance(value, Node) and value.op == "call_function" and value.target in targets


def _are_alike(one: Any, other: Node) -> bool:
    tensor, model = one.meta.get("val") if isinstance(one, Node) else None, other.meta["val"]
    return (
        isinstance(tensor, torch.Tensor)
        and (tensor.dtype, tensor.device) == (model.dtype, model.device)
        and private.are_same_sizes(tensor.shape, model.shape)
    )


def _can_join(chain: list[Node]) -> bool:
    """Whether they run on one stream, and none reads what comes of the first by a way outside the chain.

    Earlier joins have put the nodes out of order, so the search cannot stop at the first one's place.
    """
    outside = [each for node in chain[1:] for each in node.all_input_nodes if each not in chain]
    if not set(chain).isdisjoint(behind(outside, lambda node: node.all_input_nodes)):
        return False
    return len({node.meta.get("custom", {}).get("stream") for node in chain}) == 1


def _add_call(place: Node, target: Any, arguments: Iterable[Any], keywords: Any, results: Any) -> Node:
    with place.graph.inserting_before(place):
        node = place.graph.call_function(target, tuple(arguments), keywords)
    node.meta = {name: each for name, each in place.meta.items() if name not in private.OPERAND_NOTES}
    node.meta["val"] = results
    return node


def _replace_by_result(value: Node, call: Node, index: int) -> None:
    with call.graph.inserting_after(call):
        result = call.graph.call_function(operator.getitem, (call, index))
    result.meta = {name: each for name, each in value.meta.items() if name not in private.OPERAND_NOTES}
    result.meta["val"] = call.meta["val"][index]
    value.replace_all_uses_with(result)
    value.graph.erase_node(value)


def _results(node: Node) -> list[tuple[Any, Node]]:
    return [(each.args[1], each) for each in node.users]


# ---- Forward ----


def _join_forward(node: Node) -> None:
    is_wrapped = node.target is not norm.Training.operator
    given: dict[str, Any] = dict(node.kwargs) if is_wrapped else private.arguments_of(node)
    image = given.pop("input")
    if not _is_call(image, conv.Forward.operator) or not _can_join([image, node]):
        return
    if any(each is image for each in private.flatten(given)):
        return
    own = list(private.arguments_of(image).values())[:-1]  # without the bits in which it saved
    results = (*node.meta["val"][:2], image.meta["val"], *node.meta["val"][2:])
    joined = conv_norm.Forward.operator
    if is_wrapped:
        keywords = dict(zip(private.parameter_names(joined), own, strict=False)) | given
        call = _add_call(node, node.target, [joined], keywords, results)
    else:
        call = _add_call(node, joined, [*own, *given.values()], {}, results)
    LOG.info("%s: convolution + the norm's statistics", label(image))
    for index, each in _results(node):
        _replace_by_result(each, call, index + (index >= 2))
    node.graph.erase_node(node)
    _replace_by_result(image, call, 2)


# ---- Backward ----


def _is_zero(value: Any) -> bool:
    if _is_call(value, _aten.scalar_tensor.default, _aten.full.default):
        value = value.args[value.target is _aten.full.default]
    return isinstance(value, int | float) and value == 0


def _before_relu(value: Node) -> tuple[Node, Node] | None:
    """The gradient that has been taken through a ReLU, and the ReLU's output."""
    if not _is_call(value, _aten.where.self):
        return None
    test, zero, gradient = value.args
    source: Any = test
    if not (_is_call(test, _aten.le.Scalar) and _is_zero(source.args[1]) and _is_zero(zero)):
        return None
    output = source.args[0]
    return (gradient, output) if _are_alike(gradient, value) and _are_alike(output, value) else None  # type: ignore[return-value]


def _is_input_gradient(value: Any) -> bool:
    if not (_is_call(value, operator.getitem) and _is_call(value.args[0], conv.Backward.operator)):
        return False
    return [index for index, _ in _results(value.args[0])].count(0) == 1 and value.args[1] == 0


def _terms(value: Node) -> tuple[Node, Node] | None:
    """Of a sum: a convolution's gradient that nothing else reads, and the other. Few stores of a strided one
    can add."""
    if not _is_call(value, _aten.add.Tensor) or value.kwargs or len(value.all_input_nodes) != 2:
        return None
    terms = value.all_input_nodes
    gradients = [each for each in terms if _is_input_gradient(each) and len(each.users) == 1]
    if not gradients or not all(_are_alike(each, value) for each in terms):
        return None
    own = max(
        gradients, key=lambda each: (-max(private.arguments_of(each.all_input_nodes[0])["stride"]), each)
    )
    return own, terms[terms[0] is own]


def _join_backward(node: Node, takes_skip: bool) -> None:
    given = private.arguments_of(node)
    image = value = given.pop("grad_output")
    between: list[Node] = []  # from the norm back to the convolution
    skip = relu_output = None
    if takes_skip and (found := _before_relu(value)) and len(found[0].users) == 1:
        between.append(value)
        value, relu_output = found
    if takes_skip and (found := _terms(value)):
        between.append(value)
        value, skip = found
    if not _is_input_gradient(value) or any(each is image for each in given.values()):
        return
    source, chain = value.args[0], [*between, value]
    if not _can_join([source, *chain, node]):
        return
    gradients = source.meta["val"]
    if not private.are_same_sizes(gradients[0].stride(), image.meta["val"].stride()):
        return
    keeps = len(image.users) > 1
    own = [index for index, each in enumerate(gradients) if each is not None and (index > 0 or keeps)]
    arguments = [*private.arguments_of(source).values(), skip, relu_output, keeps, *given.values()]
    results = [*[gradients[index] for index in own], *node.meta["val"]]
    call = _add_call(node, conv_norm.Backward.operator, arguments, {}, results)
    steps = [name for name, each in (("skip", skip), ("relu", relu_output)) if each is not None]
    LOG.info("%s: %s", label(source), " + ".join(["input's gradient", *steps, "the norm's sums"]))
    for index, each in _results(node):
        _replace_by_result(each, call, len(own) + index)
    node.graph.erase_node(node)
    if keeps:
        _replace_by_result(chain.pop(0), call, 0)
    for each in chain:
        node.graph.erase_node(each)
    for index, each in _results(source):
        _replace_by_result(each, call, own.index(index))
    node.graph.erase_node(source)


def join(graph: Graph, allowed: set[str]) -> None:
    for node in list(graph.nodes):
        if "statistics" in allowed and private.operator_of(node) is norm.Training.operator:
            _join_forward(node)
        elif "gradient_sums" in allowed and _is_call(node, norm.Backward.operator):
            _join_backward(node, "skip" in allowed)
