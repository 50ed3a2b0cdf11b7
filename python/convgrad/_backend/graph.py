"""What can be told of a graph that Dynamo captured. It still has in-place operations, views and changes of
mode, so a value may be read later only where nothing in between can have changed it."""

import inspect
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from convgrad._backend import steps
from convgrad._torch import private
from convgrad._torch.patches import has_native_patch, is_patch

LOG = logging.getLogger("convgrad.backend")

_EXAMPLE = "example_value"
_KNOWN_MODULES = (
    "torch",
    "torch.functional",
    "torch.nn.functional",
    "torch._C._nn",
    "torch._ops.aten",
    "_operator",
)
_ASSIGNMENTS = {
    "setitem",
    *(f"i{name}" for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")),
}
_RESHAPING = {
    f"{name}_" for name in ("squeeze", "unsqueeze", "t", "transpose", "swapaxes", "swapdims", "as_strided")
} | {"resize_", "resize_as_", "set_"}


def name_of(node: Node) -> str:
    """Of the method or function of PyTorch's that it calls, however it is spelt; else empty."""
    if node.op == "call_method":
        return str(node.target)
    function = getattr(node.target, "overloadpacket", node.target)
    module, name = getattr(function, "__module__", None), getattr(function, "__name__", "")
    if module == "torch._ops.convgrad":
        return f"convgrad.{name}"
    if node.op != "call_function" or module not in _KNOWN_MODULES or is_patch(function):
        return ""
    looks_up = inspect.isfunction(function) and module != "torch.functional"  # which calls C directly
    return "" if looks_up and has_native_patch(name) else name


def example(value: Any) -> Any:
    """What a node held while it was traced. Any other argument stands for itself."""
    return value.meta.get(_EXAMPLE) if isinstance(value, Node) else value


def is_served(value: Any) -> bool:
    """Whether it is a tensor that convgrad can compute with."""
    tensor = example(value)
    return (
        private.is_plain_fake(tensor)
        and tensor.dtype in (torch.float64, torch.float32, torch.bfloat16, torch.float16)
        and tensor.layout == torch.strided
        and tensor.device.type in ("cpu", "cuda")
        and None not in map(private.traced_value, (*tensor.shape, *tensor.stride()))
    )


def traced_elements(tensor: Tensor) -> int:
    """In the call that is being traced; 0 if that depends on data."""
    return int(private.traced_value(tensor.numel()) or 0)


def label(node: Node) -> str:
    """For the log: the path of the module that made the call, if one did."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    path = paths[-1].replace("._modules['", ".").replace("']", "").partition(".")[2] if paths else ""
    return path or node.name


def first_argument(node: Node) -> Any:
    return node.args[0] if node.args else node.kwargs.get("input")


def _memories(values: Iterable[Any]) -> set[object]:
    tensors = [each for value in values for each in private.flatten(example(value))]
    return {
        each.untyped_storage()
        for each in tensors
        if private.is_plain_fake(each) and each.layout == torch.strided
    }


def is_fresh(node: Node) -> bool:
    """Whether its memory is its own."""
    return node.op.startswith("call") and not _memories([node]) & _memories(node.all_input_nodes)


def is_visible_outside(node: Node) -> bool:
    """Whether its memory is that of an input or an output of the graph."""
    graph = node.graph
    ends = [*graph.find_nodes(op="placeholder"), *graph.output_node().all_input_nodes]
    return not _memories([node]).isdisjoint(_memories(ends))


def make_ready(number: Any, place: Node) -> bool:
    """Moves the reading of a number that the compiler has made an input before `place`, if it comes later."""
    if not isinstance(number, Node) or number < place:
        return True
    is_input = name_of(number) == "item" and number.all_input_nodes[0].op == "placeholder"
    if is_input:
        place.prepend(number)
    return is_input


def is_in_place(node: Node) -> bool:
    """Whether it gives its first argument, changed or not."""
    return isinstance(example(node), Tensor) and example(node) is example(first_argument(node))


def _is_told_in_place(node: Node) -> bool:
    """The functions that take `inplace` are written in Python."""
    given = inspect.isfunction(node.target) and bind(node, inspect.signature(node.target).bind)
    return bool(given and given.arguments.get("inplace")) and is_in_place(node)


def _written(node: Node) -> Iterable[Any]:
    """The arguments that it may change, but for a norm's running statistics."""
    name = name_of(node)
    if not node.op.startswith("call") or getattr(node.target, "__module__", None) == steps.__name__:
        return ()
    if not name or "out" in node.kwargs or name.startswith("_"):
        return node.all_input_nodes
    writes = name.endswith("_") or name in _ASSIGNMENTS or _is_told_in_place(node)
    return private.flatten(first_argument(node)) if writes else ()


class Writes:
    """Tells which values the graph changes anywhere, as it is now."""

    def __init__(self, graph: Graph) -> None:
        self._last = {each: node for node in graph.nodes for each in _memories(_written(node))}

    def last(self, value: Any) -> Node | None:
        """The last node that may change it."""
        return max((self._last[each] for each in _memories([value]) if each in self._last), default=None)

    def __contains__(self, value: Any) -> bool:
        return self.last(value) is not None


def can_move(start: Node, end: Node, read: Iterable[Any] = (), updated: Iterable[Any] = ()) -> bool:
    """Whether a call that reads and updates these values does the same at `start` as at `end`.

    A node without a value may change the mode: no_grad, autocast or the stream.
    """
    reading, updating = _memories(read), _memories(updated)
    node = start.next
    while node is not end:
        if node.op.startswith("call") and example(node) is None:
            return False
        if reading & _memories(_written(node)) or updating & _memories(node.all_input_nodes):
            return False
        node = node.next
    return True


def readers(value: Node) -> list[Node]:
    """In order. Those after an in-place operation read its result, and are made to say so."""
    users = sorted(value.users)
    for index, user in enumerate(users):
        if first_argument(user) is value and is_in_place(user):
            for later in users[index + 1 :]:
                later.replace_input_with(value, user)
            return users[: index + 1]
    return users


def bind(node: Node, signature: Callable[..., Any]) -> Any:
    """What `signature` makes of the node's arguments; None if it does not take them."""
    try:
        return signature(*node.args, **node.kwargs)
    except TypeError:
        return None


def substitute(chain: list[Node], place: Node, step: Callable[..., Any], arguments: dict[str, Any]) -> Node:
    """Removes the nodes, and has a step give the last one's value in the place of one of them."""
    with place.graph.inserting_before(place):
        node = place.graph.call_function(step, kwargs=arguments)
    node.meta = chain[0].meta | {_EXAMPLE: example(chain[-1])}
    chain[-1].replace_all_uses_with(node)
    for each in reversed(chain):
        place.graph.erase_node(each)
    return node


def spell_out_defaults(graph: Graph) -> None:
    """An exported program leaves out the last arguments of convgrad's operators."""
    for node in graph.nodes:
        if name_of(node).startswith("convgrad.") and hasattr(node.target, "overloadpacket"):
            node.args, node.kwargs = tuple(private.arguments_of(node).values()), {}


def forget_reshaped(graph: Graph) -> None:
    """An example whose shape was changed in place does not tell what its node gave."""
    changed = {id(example(first_argument(node))) for node in graph.nodes if name_of(node) in _RESHAPING}
    for node in graph.nodes:
        if node.op.startswith("call") and id(example(node)) in changed:
            node.meta[_EXAMPLE] = [example(node)]


def has_transforms(graph: Graph) -> bool:
    return any(
        word in str(node.target) for node in graph.nodes for word in ("_increment_nesting", "dual_level")
    )


def checkpointed(module: GraphModule) -> Iterator[GraphModule]:
    for node in module.graph.nodes:
        if getattr(node.target, "__name__", "") == "tag_activation_checkpoint":
            yield getattr(module, node.args[0].target)
