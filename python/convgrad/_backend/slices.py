"""Has the backward pass read an image from a concatenation that is kept anyway, as a U-Net's skip path is.

This works on the graph of both directions, from which Inductor then picks what is saved.
"""

from itertools import accumulate

import torch
from torch.fx import Graph, Node

from convgrad._backend.graph import LOG, label
from convgrad._backend.joins import add_call, is_call, own_notes
from convgrad._torch import conv, norm, private
from convgrad._torch.outline import is_channels_last

_aten = torch.ops.aten
_PACKET_BYTES = 16  # to which the kernels' fast loads are aligned

# Readers that keep no part alive, as Inductor does not run them again in the backward pass.
_NEVER_REPEATED = (
    _aten.cat.default,
    _aten.sym_size.int,
    *(each.operator for each in (conv.Forward, norm.Training, norm.Frozen, norm.Grouped)),
)


def _is_input(value: Node, reader: Node, *operators: object) -> bool:
    return is_call(reader, *operators) and reader.args[1] is value and reader.args.count(value) == 1


def _keepers(part: Node, whole: Node) -> list[Node]:
    """The weight gradients and derivatives of ReLUs that read it, if it is kept for nothing else."""
    own, model = part.meta["val"], whole.meta["val"]
    if part.op == "placeholder" or "recompute" in part.meta:
        return []
    if (own.dtype, is_channels_last(own)) != (model.dtype, is_channels_last(model)):
        return []
    keepers = [each for each in part.users if private.operator_of(each) not in _NEVER_REPEATED]
    are_all = all(
        each > whole and (_is_input(part, each, conv.Backward.operator) or is_call(each, _aten.eq.Scalar))
        for each in keepers
    )
    return keepers if are_all else []


def _share(whole: Node) -> None:
    given, value = private.arguments_of(whole), whole.meta["val"]
    parts = [each for each in given["tensors"] if each.meta["val"].ndim > 1]  # cat skips an empty vector
    is_kept = any(
        _is_input(whole, each, conv.Backward.operator, norm.Backward.operator) for each in whole.users
    )
    if not is_kept or "recompute" in whole.meta or given["dim"] % value.ndim != 1:
        return
    widths = [each.meta["val"].shape[1] for each in parts]
    if not all(type(each) is int and each * value.element_size() % _PACKET_BYTES == 0 for each in widths):
        return
    places = zip(parts, accumulate(widths, initial=0), widths, strict=False)
    shared = {
        part: (start, width, keepers) for part, start, width in places if (keepers := _keepers(part, whole))
    }
    # The whole now lives as long as those parts did, which only a large share of it is worth.
    if 2 * sum(width for _, width, _ in shared.values()) < value.shape[1]:
        if shared:
            LOG.info("%s: no part is kept as a slice, as too little would be saved", label(whole))
        return
    for part, (start, width, keepers) in shared.items():
        LOG.info("%s: kept only as a slice of its concatenation", label(part))
        for keeper in keepers:
            keeper.meta = own_notes(keeper)
            bounds = (whole, 1, start, start + width)
            view = add_call(keeper, _aten.slice.Tensor, bounds, {}, value.narrow(1, start, width))
            keeper.replace_input_with(part, view)


def share(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=_aten.cat.default):
        _share(node)
