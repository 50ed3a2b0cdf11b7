"""The three passes of a convolution, with no autograd graph.

A convolution ties three tensors together: input, weight and output. Each pass takes two and gives the third,
so a pass is named by the slot that it fills, and each of its derivatives is another pass.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from convgrad import _core
from convgrad._explain import explain
from convgrad._lazy import Lazy
from convgrad._ops import edits, layer
from convgrad._ops.layer import Layer
from convgrad._ops.tensors import Outline, define, is_plain_meta

INPUT, WEIGHT, OUTPUT, BIAS = range(4)

# One entry for each slot: None for the result's, and for a missing bias. The output's may be lazy.
Operands = Sequence[Any]

_NAMES = ("conv_input", "conv_weight", "conv")
FUNCTIONS: tuple[Any, ...] = (_core.conv_input, _core.conv_weight, _core.conv)
_SCHEMAS = (
    "SymInt[] input_size, Tensor weight, Tensor grad_output",
    "Tensor input, SymInt[] weight_size, Tensor grad_output",
    "Tensor input, Tensor weight, Tensor? bias",
)


def leading(slot: int, operands: Operands, size: Sequence[int]) -> list[Any]:
    """The first three arguments, of both the C call and the operator."""
    if slot == OUTPUT:
        return [operands[INPUT], operands[WEIGHT], operands[BIAS]]
    return [size if each == slot else operands[each] for each in (INPUT, WEIGHT, OUTPUT)]


def _like(slot: int, operands: Operands) -> Tensor:
    return operands[WEIGHT if slot == INPUT else INPUT]  # type: ignore[no-any-return]


def run(slot: int, operands: Operands, layer: Layer, result: Outline) -> Tensor:
    """Calls C."""
    out = result.empty(_like(slot, operands))
    FUNCTIONS[slot](*leading(slot, operands, result.size), out=out, **layer.keywords())
    return out


def dispatch(slot: int, operands: Operands, layer: Layer, result: Outline) -> Tensor:
    """Calls the operator."""
    first, second, third = leading(slot, operands, result.size)
    if isinstance(third, Lazy):
        third, changes = edits.split(third)
        out = EDITED_OPERATORS[slot](first, second, third, *layer, result.channels_last, *changes)
    else:
        out = OPERATORS[slot](first, second, third, *layer, result.channels_last)
    # PyTorch 2.11 compiles a Function whose result is an alias, as from a needless `to`, to zero gradients.
    return out if out.dtype == result.dtype else out.to(result.dtype)  # type: ignore[no-any-return]


def parse(slot: int, arguments: Sequence[Any]) -> tuple[list[Any], Layer, Outline]:
    """From an operator's arguments back to those of `dispatch`."""
    first, second, third, *settings, channels_last = arguments
    fields: list[Any] = [tuple(each) if isinstance(each, list) else each for each in settings]
    layer = Layer(*fields)
    if slot == OUTPUT:
        operands, size = [first, second, None, third], layer.output_size(first.shape, second.shape)
    else:
        operands = [first, second, third, None]
        size, operands[slot] = tuple(arguments[slot]), None
    return operands, layer, Outline(size, _like(slot, operands).dtype, channels_last)


def _run_operator(slot: int, *arguments: Any) -> Tensor:
    return run(slot, *parse(slot, arguments))


def _check_shapes(slot: int, operands: Operands, layer: Layer, result: Outline) -> None:
    """Has C check a call that will never run, on stand-ins of one element."""
    element = torch.empty((), dtype=torch.float32, device="cpu")
    stand_ins = [None if each is None else element.expand(each.shape) for each in operands]
    explain(FUNCTIONS[slot], *leading(slot, stand_ins, result.size), engine="reference", **layer.keywords())


def _fake_operator(slot: int, *arguments: Any) -> Tensor:
    operands, layer, result = parse(slot, arguments)
    if all(each is None or is_plain_meta(each) for each in operands):
        _check_shapes(slot, operands, layer, result)
    return result.empty(_like(slot, operands))


def _run_edited(slot: int, *arguments: Any) -> Tensor:
    operands, layer, result = parse(slot, arguments[:-4])
    scale, shift, channels, samples = arguments[-4:]
    operands[OUTPUT] = Lazy(operands[OUTPUT], scale, shift, channels, samples, None)
    return run(slot, operands, layer, result)


def _fake_edited(slot: int, *arguments: Any) -> Tensor:
    return _fake_operator(slot, *arguments[:-4])


def _fake_per_sample(input: Tensor, weight_size: Sequence[int], *_: Any) -> Tensor:
    return input.new_empty((input.shape[0], *weight_size))


def _run_per_sample(input: Tensor, weight_size: Sequence[int], grad_output: Tensor, *settings: Any) -> Tensor:
    out = _fake_per_sample(input, weight_size)
    keywords = Layer(*settings).keywords()
    return _core.conv_weight(input, weight_size, grad_output, per_sample=True, out=out, **keywords)


OPERATORS = [
    define(
        _NAMES[slot],
        f"({_SCHEMAS[slot]}, {layer.SCHEMA}, bool channels_last) -> Tensor",
        partial(_run_operator, slot),
        partial(_fake_operator, slot),
    )
    for slot in (INPUT, WEIGHT, OUTPUT)
]

# The rest have no derivatives, and serve only where no graph is being recorded.
EDITED_OPERATORS = [
    define(
        f"edited_{_NAMES[slot]}",
        f"({_SCHEMAS[slot]}, {layer.SCHEMA}, bool channels_last, {edits.SCHEMA}) -> Tensor",
        partial(_run_edited, slot),
        partial(_fake_edited, slot),
    )
    for slot in (INPUT, WEIGHT)
]
PER_SAMPLE_OPERATOR = define(
    "per_sample_conv_weight",
    f"({_SCHEMAS[WEIGHT]}, {layer.SCHEMA}) -> Tensor",
    _run_per_sample,
    _fake_per_sample,
)
