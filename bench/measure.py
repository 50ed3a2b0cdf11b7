"""Checks and times one row."""

import math
import statistics
from typing import Any

import torch

from .contest import Call, Contest, Outcome
from .layers import MODES, Layer, Mode
from .machine import Machine, torch_flags, wall_seconds
from .norm import NormOperands
from .operands import Operands, make_operands
from .passes import PASSES
from .results import Row

# PyTorch rounds some partial sums to 16 bits, so its results only have to show that the recipe is right.
PEER_TOLERANCE = 0.1

TINY_LAYER = Layer("", "tiny", "", [1, 4, 4, 4], [4, 4, 3, 3], padding=1)
HOST_CALLS = 200


class WrongResultError(Exception):
    pass


def _tensors(outcome: Outcome) -> tuple[torch.Tensor, ...]:
    return outcome if isinstance(outcome, tuple) else (outcome,)


def checked_error(who: str, result: Outcome, expected: Outcome, tolerance: float) -> float:
    """The largest difference over the largest value, in the worst of the tensors. NaN fails."""
    pairs = zip(_tensors(result), _tensors(expected), strict=True)
    return max(_checked_error(who, *pair, tolerance) for pair in pairs)


def _checked_error(who: str, result: torch.Tensor, expected: torch.Tensor, tolerance: float) -> float:
    if result.shape != expected.shape:
        raise WrongResultError(f"{who} has shape {list(result.shape)}, not {list(expected.shape)}")
    difference, size = (
        float(torch.linalg.vector_norm(tensor, math.inf)) for tensor in (result - expected, expected)
    )
    error = difference / size
    if not error <= tolerance:
        raise WrongResultError(f"{who} is off by {error:.1e}, above {tolerance:.0e}")
    return error


def _expected(pass_name: str, data: Operands | NormOperands, contest: Contest) -> Outcome:
    """The definition in strict float32, and without cuDNN, which both contenders may use."""
    if data.layer.huge:
        return next(iter(contest.recipes.values()))()
    with torch_flags(tf32=False, cudnn=False):
        return next(iter(PASSES[pass_name](data.in_float32()).recipes.values()))()


def _peer_errors(recipes: dict[str, Call], expected: Outcome) -> dict[str, float]:
    """Of the recipes that fit in memory. Their first call, made here, lets cuDNN autotune."""
    errors = {}
    for name, recipe in recipes.items():
        try:
            errors[name] = checked_error(f"PyTorch's recipe {name!r}", recipe(), expected, PEER_TOLERANCE)
        except torch.OutOfMemoryError:
            if not errors:
                raise
    return errors


def measure(
    row: Row, data: Operands | NormOperands, machine: Machine, options: dict[str, Any], repeats: int
) -> None:
    """Fills in `row`, its times last, so that a wrong result has none."""
    layer, mode = data.layer, MODES[row.mode]
    contest = PASSES[row.pass_name](data)
    ours = contest.call(options)
    with torch_flags(tf32=mode.tf32, autotune=layer.autotune, deterministic=layer.deterministic):
        plan = contest.explain(options)
        row.engine, row.kernel, row.scratch = plan.engine, plan.kernel, plan.workspace

        expected = _expected(row.pass_name, data, contest)
        # Memory that the allocator hands to convgrad next must not already hold a right answer.
        torch.full_like(_tensors(expected)[0], math.nan, dtype=mode.dtype)
        row.error = checked_error("convgrad", ours(), expected, mode.tolerance * (2 if layer.huge else 1))
        peer_errors = _peer_errors(contest.recipes, expected)
        del expected

        timing, *others = machine.time([ours, *(contest.recipes[name] for name in peer_errors)], repeats)
        row.recipe, peer = min(zip(peer_errors, others, strict=True), key=lambda entry: entry[1].seconds)
        row.peer_error = peer_errors[row.recipe]
        row.peer_scratch = machine.scratch(contest.recipes[row.recipe])

    row.floor_seconds = max(
        contest.flops / machine.flops_per_second(mode), contest.bytes / machine.bytes_per_second()
    )
    row.peer_seconds, row.peer_host_seconds = peer.seconds, peer.host_seconds
    row.seconds, row.host_seconds = timing.seconds, timing.host_seconds


def host_seconds(mode: Mode, machine: Machine, options: dict[str, Any]) -> tuple[float, float]:
    """What one call costs the host, for convgrad and for PyTorch: the weight gradient of a tiny layer."""
    contest = PASSES["grad_weight"](make_operands(TINY_LAYER, mode, machine.device))
    calls = contest.call(options), contest.recipes["plain"]
    with torch_flags(tf32=mode.tf32):
        checked_error("convgrad", calls[0](), calls[1](), 2 * mode.tolerance)
        ours, peer = (statistics.median(wall_seconds(call) for _ in range(HOST_CALLS)) for call in calls)
    return ours, peer
