"""Keeps what a graph computes from running statistics apart from the norm's later update of them.

Inductor may repeat a cheap computation in the backward pass, where it would read the new values.
"""

import torch
from torch import Tensor
from torch.fx import Graph

from convgrad._backend import steps
from convgrad._backend.graph import example, name_of, share_memory


@torch.library.custom_op("convgrad::snapshot", mutates_args=())
def _snapshot(tensor: Tensor) -> Tensor:
    """A copy that a compiler can neither remove nor repeat."""
    return tensor.clone()


_snapshot.register_fake(torch.empty_like)


def snapshot_earlier_reads(graph: Graph) -> None:
    norms = graph.find_nodes(op="call_function", target=steps.norm)
    for norm in [each for each in norms if each.kwargs["training"] is not False]:
        for statistic in filter(
            None, (norm.kwargs[name] for name in ("running_mean", "running_var", "batches"))
        ):
            views = [statistic]
            for view in views:
                for reader in [each for each in view.users if each < norm]:
                    if share_memory(reader, view):
                        views.append(reader)
                    elif (
                        name_of(reader)
                        and isinstance(example(reader), Tensor)
                        and not name_of(reader).endswith("_norm")
                    ):
                        with graph.inserting_before(reader):
                            copy = graph.call_function(torch.ops.convgrad.snapshot.default, (view,))
                        reader.replace_input_with(view, copy)
