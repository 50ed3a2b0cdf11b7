"""Gives a graph's norms to convgrad, each with as much of the chain around it as its kernels can take."""

import torch
from torch.fx import Graph, Node

from convgrad._backend import inlining, spellings, steps
from convgrad._backend.graph import (
    LOG,
    Writes,
    can_move,
    example,
    first_argument,
    is_fresh,
    is_served,
    is_visible_outside,
    label,
    make_ready,
    name_of,
    readers,
    substitute,
)
from convgrad._backend.spellings import Norm
from convgrad._torch import private


def _keeps(reader: Node, value: Node) -> bool:
    """Whether the reader saves this very tensor in PyTorch too, so that nobody may change it."""
    return _is_input_of_convolution(value, reader) and reader.kwargs["dtype"] == example(value).dtype


class _Chain:
    """A norm, and the nodes after it that it has taken in. Each but the last has no other reader."""

    def __init__(self, nodes: list[Node], norm: Norm) -> None:
        self.nodes, self.norm = nodes, norm
        self.place = nodes[0]  # where the step goes: after all that it reads
        self.fused: list[str] = []
        self.remarks: list[str] = []

    def _following(self) -> list[Node]:
        following = readers(self.nodes[-1])
        if len(following) == 1 and spellings.is_identity(following[0]):
            self.nodes.append(following[0])
            return self._following()
        return following

    def _obstacle(self, total: Node, residual: object) -> str | None:
        norm, own, other = self.norm, example(self.nodes[-1]), example(residual)
        if not (isinstance(residual, Node) and is_served(residual) and is_served(total)):
            return "it is no tensor of floats"
        if residual is self.nodes[-1] or not private.are_same_sizes(own.shape, other.shape):
            return "it is broadcast, or the norm's own output"
        if other.device != own.device or example(total).dtype not in (own.dtype, torch.float32):
            return "its type or device differs"
        if torch.promote_types(own.dtype, other.dtype) != example(total).dtype:
            return "it is wider than the sum"
        if example(total) is other and not (is_fresh(residual) and readers(residual) == [total]):
            return "it is changed in place, and has another reader"
        if is_visible_outside(residual) and not any(_keeps(each, residual) for each in residual.users):
            return "the norm would save it, and code outside the graph may change it"
        read = (norm.input, norm.weight, norm.bias)
        if not can_move(self.nodes[0], total, read, (norm.running_mean, norm.running_var, norm.batches)):
            return "the norm's operands or the mode change before it is ready"
        return None

    def take_residual(self, may_inline: bool) -> None:
        if self.norm.residual or self.norm.activation:
            return
        total, *others = self._following() or [self.nodes[0]]
        terms = spellings.terms_of(total)
        if not terms:
            return
        residual = terms[terms[0] is self.nodes[-1]]
        obstacle = "the output has another reader" if others else self._obstacle(total, residual)
        if not obstacle and may_inline and not self.norm.bits and inlining.suits_sum(total, residual):
            obstacle = "Inductor's kernel can take the sum"
        if obstacle:
            self.remarks.append(f"no residual, as {obstacle}")
            return
        self.norm.residual, self.place = residual, total
        self.nodes.append(total)
        self.fused.append("residual")

    def take_activation(self, writes: Writes) -> None:
        if self.norm.activation:
            return
        following, value = self._following(), self.nodes[-1]
        activation = spellings.activation_of(value, following)
        if activation is None:
            if len(following) > 1 and any(spellings.activation_of(value, [each]) for each in following):
                self.remarks.append("no activation, as the output has another reader")
        elif not is_served(following[-1]) or not can_move(self.nodes[0], following[-1]):
            self.remarks.append("no activation, as the mode changes before it")
        elif self.norm.bias in writes and writes.last(self.norm.bias) > self.nodes[0]:  # type: ignore[operator]
            self.remarks.append("no activation, as its derivative would need the bias, which changes later")
        elif isinstance(activation, tuple) and not make_ready(activation[1], self.place):
            self.remarks.append("no activation, as its slope is computed later")
        else:
            self.norm.activation = activation
            self.nodes += following
            self.fused.append(activation if isinstance(activation, str) else activation[0])

    def take_idle_dropouts(self) -> None:
        """They would hide who reads the result."""
        self._following()

    def take_counter(self) -> None:
        """A module adds 1 to its count of batches just before, which would take a launch of its own."""
        norm, increment = self.norm, self.nodes[0].prev
        while name_of(increment) == "item":  # a float that the compiler has made an input
            increment = increment.prev
        if norm.kind != "batch" or norm.training is not True or norm.batches or increment.users:
            return
        if name_of(increment) != "add_" or increment.args[1:] != (1,) or increment.kwargs:
            return
        counter = increment.all_input_nodes[0]
        tensor = example(counter)
        is_counter = (tensor.dtype, tensor.ndim, tensor.device) == (
            torch.int64,
            0,
            example(norm.input).device,
        )
        if is_counter and counter.op == "placeholder" and len(counter.users) == 1:
            norm.batches = counter
            increment.graph.erase_node(increment)


def _skip_copy(node: Node, norm: Norm) -> None:
    """A norm reads any layout in place, and `layouts` restores the traced one for readers that need it."""
    copy = norm.input
    if isinstance(copy, Node) and name_of(copy) == "contiguous" and list(copy.users) == [node]:
        source = first_argument(copy)
        if not is_visible_outside(source) and can_move(copy, node, (source,)):
            node.replace_input_with(copy, source)
            node.graph.erase_node(copy)
            norm.input = source


def _chain_from(node: Node) -> _Chain | None:
    norm = spellings.norm_of(node)
    if norm is None:
        return None
    nodes = [node]
    if name_of(node).startswith("convgrad."):  # which also give their statistics
        for unread in [each for each in node.users if not each.users]:
            node.graph.erase_node(unread)
        nodes += node.users
        if len(nodes) != 2 or nodes[1].args[1:] != (0,):
            return None
    tensors = (nodes[-1], norm.input, norm.weight, norm.bias, norm.running_mean, norm.running_var)
    eps = private.traced_value(example(norm.eps))
    if not all(is_served(each) for each in tensors if each is not None) or eps is None or not eps > 0:
        LOG.info("%s: left as it is, for its arguments' types or its eps", label(node))
        return None
    _skip_copy(node, norm)
    return _Chain(nodes, norm)


def _is_input_of_convolution(value: Node, reader: Node) -> bool:
    arguments = reader.kwargs
    return reader.target is steps.convolution and value not in (arguments["weight"], arguments["bias"])


def _result_dtype(chain: _Chain) -> torch.dtype:
    """Under autocast a group norm gives float32, which convolutions would round again at once."""
    value, narrow = chain.nodes[-1], example(chain.norm.input).dtype
    rounded = all(
        _is_input_of_convolution(value, each) and each.kwargs["dtype"] == narrow for each in value.users
    )
    return narrow if rounded else example(value).dtype  # type: ignore[no-any-return]


def replace(graph: Graph, allowed: set[str]) -> None:
    writes = Writes(graph)
    for node in list(graph.nodes):
        chain = _chain_from(node)
        if chain is None:
            continue
        if "residual" in allowed:
            chain.take_residual("inlining" in allowed)
        if "activation" in allowed:
            chain.take_activation(writes)
        chain.take_idle_dropouts()
        if "counter" in allowed:
            chain.take_counter()
        made = " + ".join([f"{chain.norm.kind} norm", *chain.fused])
        LOG.info("%s: %s", label(node), "; ".join([made, *chain.remarks]))
        substitute(chain.nodes, chain.place, steps.norm, vars(chain.norm) | {"dtype": _result_dtype(chain)})
