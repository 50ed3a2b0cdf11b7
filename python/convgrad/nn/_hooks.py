"""Keeps a weight's hooks from noticing that its gradient is put off: each sees the real one, once."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.autograd.graph import Node

from convgrad._torch.private import accumulation_hooks, gradient_hooks


class _UnlessNone:
    """Wraps a tensor's hook or a node's, whose last argument is the gradient or a tuple of it."""

    def __init__(self, hook: Callable[..., Any]) -> None:
        functools.update_wrapper(self, hook)
        self.hook = hook

    def __call__(self, *arguments: Any) -> Any:
        gradient = arguments[-1][0] if isinstance(arguments[-1], tuple) else arguments[-1]
        return None if gradient is None else self.hook(*arguments)


class _Gate:
    """Withholds a leaf's post-accumulate hooks, which are not shown the gradient, if none comes this time."""

    def __init__(self, table: dict[int, Any], accumulator: Node) -> None:
        self.table, self.hooks = table, dict(table)
        self.handles = accumulator.register_prehook(self.close), accumulator.register_hook(self.open)

    def close(self, gradients: Sequence[Tensor | None]) -> None:
        if gradients[0] is None:
            self.table.clear()

    def open(self, _: object, gradients: Sequence[Tensor | None]) -> None:
        if gradients[0] is None:
            self.table.update(self.hooks)
        for handle in self.handles:
            handle.remove()


def is_awaited(leaf: Tensor) -> bool:
    """Whether a hook waits for its gradient together with others of the same backward pass."""
    hooks = (gradient_hooks(leaf) or {}).values()
    return any("register_multi_grad_hook" in getattr(each, "__qualname__", "") for each in hooks)


def ignore_none(leaf: Tensor, accumulator: Node) -> None:
    """Autograd calls the hooks of every leaf that it reaches, with None if no gradient came."""
    tables: list[Any] = [gradient_hooks(leaf) or {}]
    for register in (accumulator.register_prehook, accumulator.register_hook):
        with register(lambda *_: None) as handle:  # only a handle leads to a node's hooks
            tables.append(handle.hooks_dict_ref())
    for table in tables:
        for key, hook in list(table.items()):
            if not isinstance(getattr(hook, "__self__", hook), _UnlessNone | _Gate):
                table[key] = _UnlessNone(hook)
    if hooks := accumulation_hooks(leaf):
        _Gate(hooks, accumulator)


def before_hooks(leaf: Tensor, complete: Callable[[Tensor], Tensor]) -> None:
    """If it has hooks, and the next gradient that reaches it is not None, they get `complete(gradient)`."""
    if not (gradient_hooks(leaf) or accumulation_hooks(leaf)):
        return

    def hook(gradient: Tensor | None) -> Tensor | None:
        handle.remove()
        return None if gradient is None else complete(gradient)

    handle = leaf.register_hook(hook)  # type: ignore[no-untyped-call]
    table = gradient_hooks(leaf) or {}
    for key in [key for key in table if key != handle.id]:
        table[key] = table.pop(key)


@contextmanager
def suspended(leaves: Sequence[Tensor]) -> Iterator[None]:
    """For an inner backward pass whose gradients go on to the leaves in the outer one."""
    tables = [(table, dict(table)) for table in map(gradient_hooks, leaves) if table]
    for table, _ in tables:
        table.clear()
    try:
        yield
    finally:
        for table, hooks in tables:
            table.update(hooks)
