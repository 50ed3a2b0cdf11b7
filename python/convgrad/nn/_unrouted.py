"""Refuses a rule that a model's code would lose by convolving with a layer's weight outside any route.

`convert` cannot read a function that is chosen only when the model runs. So the graph that the model's code
has made, autograd's or the compiler's, is searched for PyTorch's own convolution with such a weight.
"""

import threading
import traceback
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.fx import Node

from convgrad._torch import private
from convgrad._torch.graph import PYTORCHS_CONVOLUTION, leaves_behind, nodes_behind
from convgrad.nn._owners import traced_inputs, weights_of
from convgrad.nn._route import CONVOLVING
from convgrad.nn._scan import is_foreign
from convgrad.nn._settings import STEERED, has_rules

# The models that have been converted. A layer that gets a rule later does not know its parents.
_MODELS: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


def refuse(layer: nn.Module, *_: Any) -> None:
    raise RuntimeError(
        f"{layer} would lose its rule, as the model convolves with its weight in code that convert could not "
        "find; run the model within convgrad.nn.route(), or give the rule to the other layers alone, "
        "with where="
    )


def _modules_of(*models: nn.Module) -> list[nn.Module]:
    """Several times faster than `modules()`."""
    modules, seen = list(models), {None, *models}
    for module in modules:
        for child in vars(module)[private.MODULES].values():
            if child not in seen:
                seen.add(child)
                modules.append(child)
    return modules


def _with_rules(modules: Iterable[nn.Module]) -> list[nn.Module]:
    return [each for each in modules if id(each) in STEERED and has_rules(each)]


def is_frozen(layer: nn.Module) -> bool:
    return not any(each.requires_grad for each in weights_of(layer))


# ---- Whose weight a convolution has ----


def _has_sizes(layer: nn.Module, shape: Sequence[int]) -> bool:
    """Where no graph tells what a weight was computed from, its sizes stand in for that."""
    return any(sorted(each.shape) == sorted(shape) for each in weights_of(layer))


def _trained_owners(node: Any, shape: Sequence[int], modules: list[nn.Module]) -> list[nn.Module]:
    """Of a weight that autograd's node made. Each result of a compiled graph leads to all of its inputs."""
    leaves = set(map(id, leaves_behind(node)))
    is_exact = not any("Compiled" in each.name() for each in nodes_behind(node))
    layers = [each for each in _with_rules(modules) if not leaves.isdisjoint(map(id, weights_of(each)))]
    return [each for each in layers if is_exact or _has_sizes(each, shape)]


def _frozen_owners(weight: Tensor, modules: list[nn.Module]) -> list[nn.Module]:
    """Of a weight that is in no graph."""

    def includes_it(tensors: Iterable[object]) -> bool:
        return any(isinstance(each, Tensor) and private.share_memory(each, weight) for each in tensors)

    layers = list(filter(is_frozen, _with_rules(modules)))
    if owners := [each for each in layers if includes_it(weights_of(each))]:
        return owners
    held = (
        value
        for each in modules
        for value in (*each.parameters(recurse=False), *each.buffers(recurse=False), *vars(each).values())
    )
    owners = [each for each in layers if _has_sizes(each, weight.shape)]
    return [] if not owners or includes_it(held) else owners


# ---- Autograd's graph ----


def _check_convolution(node: Any, modules: list[nn.Module]) -> None:
    """It is refused only once a gradient reaches it."""
    source, index = node.next_functions[1]
    if source is not None:
        owners = _trained_owners(source, private.shape_made_by(source, index), modules)
    else:
        weight = private.saved_weight(node)
        owners = [] if weight is None else _frozen_owners(weight, modules)
    if owners:
        node.register_prehook(partial(refuse, owners[0]))


def _repeat(modules: list[nn.Module], function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """A reentrant checkpoint makes its graph only in the backward pass."""
    start = private.next_node_number()
    output = function(*arguments, **keywords)
    _check_graph(private.flatten(output), start, modules)
    return output


def _check_graph(results: Iterable[object], start: int, modules: list[nn.Module]) -> None:
    """Searches the nodes from the number `start` on."""
    nodes: list[Any] = list({each.grad_fn for each in results if isinstance(each, Tensor)} - {None})
    seen = {None, *nodes}
    for node in nodes:
        if not (operands := node.next_functions) or private.number_of(node) < start:
            continue
        name = type(node).__name__
        if name == PYTORCHS_CONVOLUTION:
            _check_convolution(node, modules)
        elif "Checkpoint" in name and hasattr(node, "run_function"):
            node.run_function = partial(_repeat, modules, node.run_function)
        for each, _ in operands:
            if each not in seen:
                seen.add(each)
                nodes.append(each)


class _Pass(threading.local):
    """The forward pass that is running. The modules within its model leave the search to it."""

    model = start = 0
    modules: frozenset[int] = frozenset()


_PASS = _Pass()


def is_in_pass(module: nn.Module) -> bool:
    return id(module) in _PASS.modules and id(module) != _PASS.model


def _before_forward(model: nn.Module, _: object) -> None:
    watch_compiler()
    if not is_compiling() and torch.is_grad_enabled() and not is_in_pass(model):
        _PASS.model, _PASS.start = id(model), private.next_node_number()
        _PASS.modules = frozenset(map(id, _modules_of(model)))


def _after_forward(model: nn.Module, _: object, output: object) -> None:
    if is_compiling() or is_in_pass(model):
        return
    start = 0  # if another model has run within it
    if _PASS.model == id(model):
        start = _PASS.start
        vars(_PASS).clear()
    if torch.is_grad_enabled():
        modules, results = _modules_of(model), private.flatten(output)
        holders = [each for each in (*modules, *results) if is_foreign(type(each))]
        results += [value for each in holders for value in getattr(each, "__dict__", {}).values()]
        _check_graph(results, start, modules)


for _hook in (_before_forward, _after_forward):
    private.hide_from_compiler(_hook)  # so that they run for real around compiled code with graph breaks


def watch_parents(module: nn.Module) -> None:
    """After its rules have changed. A module has the hooks while it holds both a layer with a rule and code
    that is the model's own."""
    watch_compiler()
    models = [each for each in _MODELS if module in _modules_of(each)] if STEERED else [module]
    for parent in _modules_of(*models):
        modules = _modules_of(parent)
        is_watched = _with_rules(modules[1:]) and any(is_foreign(type(each)) for each in modules)
        private.set_own_hooks(parent, (_before_forward, _after_forward) if is_watched else None)


def watch_model(model: nn.Module) -> None:
    _MODELS.add(model)
    watch_parents(model)


def _watch_new_parent(parent: nn.Module, _: str, child: nn.Module | None) -> None:
    if STEERED and child is not None and is_foreign(type(parent)) and _with_rules(_modules_of(child)):
        private.set_own_hooks(parent, (_before_forward, _after_forward))


nn.modules.module.register_module_module_registration_hook(_watch_new_parent)


# ---- The compiler's graphs ----


def _check_traced(node: Node, modules: list[nn.Module]) -> None:
    weight: Any = node.args[1] if len(node.args) > 1 else node.kwargs["weight"]
    if not getattr(node.meta.get("example_value"), "requires_grad", False):
        return
    example = weight.meta["example_value"]
    for input in traced_inputs(weight):
        if not input.requires_grad:
            owners = _frozen_owners(input, modules)
        elif not example.requires_grad:
            continue
        else:
            owners = _trained_owners(torch.autograd.graph.get_gradient_edge(input).node, input.shape, modules)
        if owners:
            refuse(owners[0])


def _note_traced(node: Node) -> None:
    if not STEERED or node.op != "call_function" or not any(node.target is each for each in CONVOLVING):
        return
    frames = (frame for frame, _ in traceback.walk_stack(None))
    callers = [each.f_locals.get("self") for each in frames if each.f_code.co_varnames[:1] == ("self",)]
    models = [each for each in (*private.traced_callers(), *callers) if isinstance(each, nn.Module)]
    private.when_traced(partial(_check_traced, node, _modules_of(*models)))


@private.constant
def watch_compiler() -> None:
    """After a graph break, a graph may hold nothing of convgrad's that could ask for the search."""
    if STEERED:
        private.observe_traced_nodes(_note_traced)
