"""Compiles GPU kernels on other threads before they are needed.

A network's first step would otherwise wait for each of its kernels in turn. A forward pass tells all about
the layer's backward passes, which can then compile while the later layers run. This only ever saves time: a
wrong guess is an unused kernel, and an error shows again in the real call.
"""

import functools
import os
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from convgrad import _torch
from convgrad._blank import Blank
from convgrad._explain import Explanation, explain
from convgrad._ops import passes
from convgrad._ops.layer import Layer
from convgrad._ops.tensors import Outline

_MOST_THREADS = 16
_REMEMBERED = 512  # as many as the library keeps plans


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(_MOST_THREADS, len(os.sched_getaffinity(0))), "convgrad-compile")


def _blank(outline: Outline, gpu: int, number: int) -> Blank:
    dtype = _torch.LIBRARY.dtype_name(outline.dtype)
    return Blank(outline.size, outline.strides(), dtype, gpu, number)


def _plan(slot: int, outlines: Sequence[Outline | None], layer: Layer, gpu: int) -> Explanation:
    blanks: list[Any] = [each and _blank(each, gpu, number) for number, each in enumerate(outlines)]
    result: Any = outlines[slot]
    leading = passes.leading(slot, blanks, result.size)
    return explain(passes.FUNCTIONS[slot], *leading, out=blanks[slot], **layer.keywords())


@functools.lru_cache(maxsize=_REMEMBERED)
def plan(
    slot: int, outlines: tuple[Outline | None, ...], layer: Layer, gpu: int, tf32: bool
) -> Future[Explanation]:
    """Starts on the pass, unless it has been seen before. `outlines` has the result's in its slot."""
    if layer.allow_tf32 is None:
        layer = layer._replace(allow_tf32=tf32)
    return _pool().submit(_plan, slot, outlines, layer._replace(benchmark=False), gpu)


def wait(planned: Future[Explanation]) -> None:
    """Before the real call, which would compile the same kernel again. One not yet begun is left to it."""
    if not planned.done() and not planned.cancel():
        planned.exception()
