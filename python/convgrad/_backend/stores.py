"""Joins each convolution with the norm that reads its result, so that its store can take the norm's sums.

In the backward pass those two belong to different layers. So this works on the graphs that Inductor gets for
each direction, which are functional, and which it sorts afterwards.
"""

from typing import Any, cast

import torch
from torch.fx import Graph, Node

from convgrad._backend.graph import LOG, label
from convgrad._backend.joins import (
    add_call,
    are_alike,
    arguments_by_name,
    can_join,
    is_call,
    is_wrapped,
    own_notes,
    replace_by_result,
    results_of,
    source_of,
)
from convgrad._torch import conv, conv_norm, norm, packing, private
from convgrad._torch.graph import behind
from convgrad._torch.outline import is_channels_last

_aten = torch.ops.aten
_ALIASES = (_aten.detach.default, _aten.alias.default)


# ---- Forward ----


def _encoding(value: Node | None, operator: Any, number: Any) -> Node | None:
    """The call that packs it, or keeps its mask, in its own layout."""
    if value is None:
        return None
    aliases = behind([value], lambda node: [each for each in node.users if is_call(each, *_ALIASES)])
    wanted = (is_channels_last(value.meta["val"]), number)
    readers = (each for alias in aliases for each in alias.users)
    return next((each for each in readers if is_call(each, operator) and each.args[1:] == wanted), None)


def _encodings(image: Node, node: Node, given: dict[str, Any]) -> list[Node | None]:
    """Those of a norm's input, output and mask. Without the first there are none."""
    output, bits = dict(results_of(node)).get(0), given.get("bits")
    found = [_encoding(each, packing.Pack.operator, bits) for each in (image, output)]
    return [*found, _encoding(output, packing.SaveMask.operator, given.get("activation"))] if found[0] else []


def _can_skip_map(node: Node) -> bool:
    """Whether only the norm's statistics are read."""
    return 0 not in dict(results_of(node)) and arguments_by_name(node)["residual"] is None


def _join_forward(node: Node, may_save: bool) -> None:
    given = arguments_by_name(node)
    image = given.pop("input")
    if not is_call(image, conv.Forward.operator) or not can_join([image, node]):
        return
    if any(each is image for each in private.flatten(given)):
        return
    own = list(private.arguments_of(image).values())[:-1]  # without the bits in which it saved
    by_group = node.target is norm.Grouped.operator
    encodings = _encodings(image, node, given) if may_save and not by_group else []
    codes = [each.meta["val"] if each else encodings[0].meta["val"].new_empty(0) for each in encodings]  # type: ignore[union-attr]
    given["maps"] = bool(encodings) or not _can_skip_map(node)
    output = node.meta["val"][0] if given["maps"] else image.meta["val"].new_empty(0)
    results = (output, node.meta["val"][1], image.meta["val"], *codes, *node.meta["val"][2:])
    joined = (
        conv_norm.Grouped if by_group else conv_norm.Saving if encodings else conv_norm.Forward
    ).operator
    if encodings:
        given["saved"] = [each is not None for each in encodings]
    if is_wrapped(node):
        keywords = dict(zip(private.parameter_names(joined), own, strict=False)) | given
        call = add_call(node, node.target, [joined], keywords, results)
    else:
        call = add_call(node, joined, [*own, *given.values()], {}, results)
    LOG.info("%s: convolution + the norm's statistics%s", label(image), " + packing" if encodings else "")
    for index, encoding in enumerate(encodings, 3):
        if encoding:
            replace_by_result(encoding, call, index)
    for index, each in results_of(node):
        replace_by_result(each, call, index if index < 2 else index + 1 + len(encodings))
    node.graph.erase_node(node)
    replace_by_result(image, call, 2)


def _skip_unread_map(node: Node) -> None:
    """Fixed statistics are the same for an empty batch."""
    if not _can_skip_map(node):
        return
    input, (output, statistics) = node.all_input_nodes[0], node.meta["val"]
    node.meta = own_notes(node) | {"val": (output.narrow(0, 0, 0).clone(), statistics)}
    node.update_arg(
        0, add_call(node, _aten.slice.Tensor, (input, 0, 0, 0), {}, input.meta["val"].narrow(0, 0, 0))
    )


# ---- Backward ----


def _is_zero(value: Any) -> bool:
    if is_call(value, _aten.scalar_tensor.default, _aten.full.default):
        value = value.args[value.target is _aten.full.default]
    return isinstance(value, int | float) and value == 0


def _before_relu(value: Node) -> tuple[Node, Node] | None:
    """The gradient that has been taken through a ReLU, and the ReLU's output."""
    gradient: Any
    output: Any
    if is_call(value, packing.ApplyMask.operator):
        gradient, mask, _, slope = cast("tuple[Any, ...]", value.args)
        rebuilt = [each for each in mask.users if is_call(each, packing.UnpackRelu.operator) and not slope]
        output = min(rebuilt, default=None)
    elif is_call(value, _aten.where.self):
        test, zero, gradient = cast("tuple[Any, ...]", value.args)
        is_relu = is_call(test, _aten.eq.Scalar) and _is_zero(test.args[1]) and _is_zero(zero)
        output = test.args[0] if is_relu else None
    else:
        return None
    return (gradient, output) if are_alike(gradient, value) and are_alike(output, value) else None


def _is_input_gradient(value: Any) -> bool:
    return source_of(value, conv.Backward.operator) is not None and value.args[1] == 0


def _terms(value: Node) -> tuple[Node, Node] | None:
    """Of a sum: a convolution's gradient that nothing else reads, and the other. Few stores of a strided one
    can add."""
    if not is_call(value, _aten.add.Tensor) or value.kwargs or len(value.all_input_nodes) != 2:
        return None
    terms = value.all_input_nodes
    gradients = [each for each in terms if _is_input_gradient(each) and len(each.users) == 1]
    if not gradients or not all(are_alike(each, value) for each in terms):
        return None
    own = max(
        gradients, key=lambda each: (-max(private.arguments_of(each.all_input_nodes[0])["stride"]), each)
    )
    return own, terms[terms[0] is own]


def _join_late_steps(source: Node, chain: list[Node], skip: Node | None, relu_output: Node | None) -> None:
    """`chain` leads from the last step back to the convolution's gradient."""
    arguments = [*private.arguments_of(source).values(), skip, relu_output]
    call = add_call(chain[0], conv_norm.Late.operator, arguments, {}, source.meta["val"])
    replace_by_result(chain[0], call, 0)
    for each in chain[1:]:
        source.graph.erase_node(each)
    for index, each in results_of(source):
        replace_by_result(each, call, index)
    source.graph.erase_node(source)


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
    if not can_join([source, *chain, node]):
        return
    gradients = source.meta["val"]
    if not private.are_same_sizes(gradients[0].stride(), image.meta["val"].stride()):
        return
    steps = [name for name, each in (("skip", skip), ("relu", relu_output)) if each is not None]
    if given["bits"]:
        if between:
            LOG.info("%s: %s", label(source), " + ".join(["input's gradient", *steps]))
            _join_late_steps(source, chain, skip, relu_output)
        return
    keeps = len(image.users) > 1
    own = [index for index, each in enumerate(gradients) if each is not None and (index > 0 or keeps)]
    arguments = [*private.arguments_of(source).values(), skip, relu_output, keeps, *given.values()]
    results = [*[gradients[index] for index in own], *node.meta["val"]]
    call = add_call(node, conv_norm.Backward.operator, arguments, {}, results)
    LOG.info("%s: %s", label(source), " + ".join(["input's gradient", *steps, "the norm's sums"]))
    for index, each in results_of(node):
        replace_by_result(each, call, len(own) + index)
    node.graph.erase_node(node)
    if keeps:
        replace_by_result(chain.pop(0), call, 0)
    for each in chain:
        node.graph.erase_node(each)
    for index, each in results_of(source):
        replace_by_result(each, call, own.index(index))
    node.graph.erase_node(source)


def _deliver_wide(node: Node) -> None:
    """Has the parameters' gradients stored in float32, if they are only cast to that."""
    results = [(index, each) for index, each in results_of(node) if index > 0]
    casts = [user for _, each in results for user in each.users]
    if not casts or not all(is_call(each, *private.CASTS) and _is_wide_twin(each) for each in casts):
        return
    node.args, node.kwargs = (
        tuple((private.arguments_of(node) | {"parameter_dtype": torch.float32}).values()),
        {},
    )
    input, *parameters = node.meta["val"]
    node.meta = own_notes(node)
    node.meta["val"] = (input, *[each if each is None else each.float() for each in parameters])
    for index, each in results:
        for user in list(each.users):
            replace_by_result(user, node, index)
        node.graph.erase_node(each)


def _is_wide_twin(node: Node) -> bool:
    value, source = node.meta["val"], node.all_input_nodes[0].meta["val"]
    same_place = value.device == source.device and private.are_same_sizes(value.stride(), source.stride())
    return bool(same_place and value.dtype == torch.float32 and source.dtype.itemsize == 2)


def _keep_expanded(node: Node) -> None:
    """The gradient of a global average pool is one value for each plane, and a norm reads any strides."""
    quotient = node.all_input_nodes[0]
    if not is_call(quotient, _aten.div.Scalar) or len(quotient.users) > 1:
        return
    expanded, count = cast("tuple[Any, ...]", quotient.args)
    if not is_call(expanded, _aten.expand.default) or not are_alike(expanded, quotient):
        return
    means, size = expanded.args
    small = add_call(quotient, _aten.div.Scalar, (means, count), {}, means.meta["val"] / 1)
    wide = add_call(
        quotient, _aten.expand.default, (small, size), {}, small.meta["val"].expand_as(quotient.meta["val"])
    )
    node.replace_input_with(quotient, wide)
    node.meta = own_notes(node)
    node.graph.erase_node(quotient)
    if not expanded.users:
        node.graph.erase_node(expanded)


def _unpack_once(graph: Graph) -> None:
    """Readers of one ReLU's output share the first unpacking."""
    first: dict[Any, Node] = {}
    for node in graph.find_nodes(op="call_function", target=packing.UnpackRelu.operator):
        earlier = first.setdefault((node.args[0], *node.args[6:]), node)
        if earlier is not node:
            node.replace_all_uses_with(earlier)
            graph.erase_node(node)


def join(graph: Graph, allowed: set[str]) -> None:
    _unpack_once(graph)
    if "rounding" in allowed:
        for node in graph.find_nodes(op="call_function", target=conv.Backward.operator):
            _deliver_wide(node)
    if "pool" in allowed:
        for node in graph.find_nodes(op="call_function", target=norm.Backward.operator):
            _keep_expanded(node)
    for node in graph.find_nodes(op="call_function", target=norm.Frozen.operator):
        _skip_unread_map(node)
    for node in list(graph.nodes):
        if "statistics" in allowed and private.operator_of(node) in (
            norm.Training.operator,
            norm.Grouped.operator,
        ):
            _join_forward(node, "packing" in allowed)
        elif "gradient_sums" in allowed and is_call(node, norm.Backward.operator):
            _join_backward(node, "skip" in allowed)
