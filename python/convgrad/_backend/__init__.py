"""The backend "convgrad" of torch.compile, which finds it through the package's entry point.

It rewrites the graph that Dynamo captured into calls of `steps`, and hands that to Inductor, whose graph of
both directions then goes through `share_saved`, and whose graphs for each go through `join_calls`.
"""

import functools
import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch.fx import Graph, GraphModule

from convgrad._backend import (
    concatenation,
    convolutions,
    graph,
    heads,
    inlining,
    kernels,
    layouts,
    loads,
    norms,
    resampling,
    slices,
    snapshots,
    steps,
    stores,
)
from convgrad._torch import private

FUSIONS = (
    "activation",
    "residual",
    "inlining",
    "counter",
    "rounding",
    "gate",
    "pool",
    "upsampling",
    "padding",
    "layout",
    "statistics",
    "gradient_sums",
    "skip",
    "head",
    "map",
    "gradient_map",
    "packing",
    "concatenation",
    "slices",
)
_FORBID = "convgrad.forbid"


@functools.cache
def _fingerprint() -> str:
    """Of the code that the steps run, so that Inductor's caches never outlive it."""
    files = sorted(Path(__file__).parents[1].glob("_[bt]*/*.py"))
    return hashlib.sha256(b"".join(each.read_bytes() for each in files)).hexdigest()


def _allowed(forbidden: str | Sequence[str]) -> set[str]:
    names = {forbidden} if isinstance(forbidden, str) else set(forbidden)
    if unknown := names.difference(FUSIONS):
        raise ValueError(f"{_FORBID} has {unknown.pop()!r}, but the fusions are {', '.join(FUSIONS)}")
    return set(FUSIONS) - names


def rewrite(module: GraphModule, allowed: set[str]) -> None:
    if graph.has_transforms(module.graph):
        graph.LOG.info("a graph with torch.func or forward mode is left to Inductor")
        return
    for body in graph.checkpointed(module):
        rewrite(body, allowed)
    graph.spell_out_defaults(module.graph)
    graph.forget_reshaped(module.graph)
    layouts.drop_idle_copies(module.graph)
    if "padding" in allowed:
        resampling.drop_empty_pads(module.graph)
    convolutions.replace(module.graph)
    norms.replace(module.graph, allowed)
    if "inlining" in allowed:
        inlining.inline_maps(module.graph)
    if "pool" in allowed:
        resampling.replace_pools(module.graph)
    if "upsampling" in allowed:
        resampling.replace_upsampling(module.graph)
    layouts.settle(module.graph, "layout" in allowed)
    if "gate" in allowed:
        convolutions.repeat_gates(module.graph)
    if "rounding" in allowed:
        convolutions.round_together(module.graph)
    if allowed >= {"head", "statistics"}:
        heads.defer_maps(module.graph)
    module.recompile()


def share_saved(graph: Graph, allowed: set[str]) -> None:
    if "slices" in allowed:
        slices.share(graph)


def join_calls(graph: Graph, allowed: set[str]) -> None:
    snapshots.keep_old_values(graph)
    stores.join(graph, allowed)
    loads.move_maps(graph, allowed)
    if "concatenation" in allowed:
        concatenation.join(graph)


def _join_and_precompile(graph: Graph, allowed: set[str]) -> None:
    join_calls(graph, allowed)
    kernels.precompile_all(graph)


class _LastPass(private.graph_pass_base()):  # type: ignore[misc]
    """Runs after those of the user's."""

    def __init__(self, own: Callable[[Graph, set[str]], None], allowed: set[str], earlier: Any) -> None:
        self.own, self.allowed = own, allowed
        self.earlier = [each for each in private.flatten(earlier) if each is not None]

    def __call__(self, graph: Graph) -> None:
        for each in self.earlier:
            each(graph)
        self.own(graph, self.allowed)

    def uuid(self) -> Any:
        """None keeps the graph out of Inductor's caches."""
        others = [getattr(each, "uuid", lambda: None)() for each in self.earlier]
        return None if None in others else (_fingerprint(), sorted(self.allowed), others)


def backend(
    module: GraphModule,
    inputs: Sequence[Any],
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """`mode` and `options` are Inductor's, but for the option that forbids fusions."""
    options = dict(options or {})
    allowed = _allowed(options.pop(_FORBID, ()))
    if private.draws_as_eager_mode(options):  # whose masks depend on the layout
        allowed.discard("layout")
    rewrite(module, allowed)
    cacheable = {f"{steps.__name__}.{name}": _fingerprint() for name in steps.__all__}
    last_passes = [
        functools.partial(_LastPass, each, allowed) for each in (share_saved, _join_and_precompile)
    ]
    return private.compile_with_inductor(module, inputs, mode, options, cacheable, last_passes)
