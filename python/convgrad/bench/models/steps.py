"""Checks and times one model in one mode."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from convgrad.bench.compare import WrongResultError
from convgrad.bench.models.networks import Workload
from convgrad.bench.models.peers import RULES
from convgrad.bench.models.side import Side, errors, own_process

# A deep network with random weights magnifies rounding, so convgrad's error is judged by PyTorch's own.
ERROR_FACTOR = 5
ERROR_FLOOR = 5e-3
LEAST_AGREEMENT = 0.1
RULE_FACTOR = 2

PAIRS = {
    "eager": ("pytorch", "convgrad"),
    "compiled": ("compiled pytorch", "compiled convgrad"),
    "backend": ("compiled pytorch", "convgrad's backend"),
}
SAVES = ("int8", "int4", "int2")
CHECKPOINTED = "checkpointed"


def _variant_pairs() -> Iterator[tuple[str, tuple[str, str]]]:
    """A side's variant is named after it, with a comma."""
    for kind in ("eager", "backend"):
        peer, ours = PAIRS[kind]
        yield from ((f"{kind} {save}", (peer, f"{ours}, {save}")) for save in SAVES)
        yield f"{kind} checkpoints", (peer, f"{peer}, {CHECKPOINTED}")
        for rule in RULES:
            yield f"{kind} {rule} rule", (f"{peer}, {rule} rule", f"{ours}, {rule} rule")
            yield f"{kind} {rule}/no rule", (ours, f"{ours}, {rule} rule")


def _check(name: str, what: str, error: float, usual: float, floor: float = ERROR_FLOOR) -> None:
    if not error <= ERROR_FACTOR * usual + floor:
        raise WrongResultError(f"{name}'s {what} is off by {error:.1e}, and PyTorch's by {usual:.1e}")


def _check_direction(name: str, gradient: torch.Tensor, exact: torch.Tensor) -> None:
    """With `save`, the gradient is noisy by design, but points the same way."""
    agreement = torch.cosine_similarity(gradient, exact, 0)
    if not agreement > LEAST_AGREEMENT:
        raise WrongResultError(f"{name} leaves the gradient a cosine of {agreement:.2f}")


def _check_rule(name: str, change: float, by_hand: float, rounding: float) -> None:
    """A rule's draws and choices differ with rounding, but not how far it moves the gradient."""
    if not by_hand / RULE_FACTOR - rounding <= change <= RULE_FACTOR * by_hand + ERROR_FACTOR * rounding:
        raise WrongResultError(f"{name} moves the gradient by {change:.1e}, and by hand it is {by_hand:.1e}")


class Row:
    """Its sides start to compile at once, side by side."""

    def __init__(
        self,
        work: Workload,
        compiled: bool,
        compile_mode: str | None,
        benchmark: bool,
        saves: Sequence[str] = (),
        rules: Sequence[str] = (),
    ) -> None:
        self.work = work
        self.sides = {"pytorch": Side(work, False, True), "convgrad": Side(work, True, benchmark)}
        if compiled:
            self.sides |= {
                "compiled pytorch": Side(work, False, True, "inductor", compile_mode),
                "compiled convgrad": Side(work, True, benchmark, "inductor", compile_mode),
                "convgrad's backend": Side(work, False, benchmark, "convgrad", compile_mode),
            }
        for peer, ours in [PAIRS[kind] for kind in ("eager", "backend") if PAIRS[kind][1] in self.sides]:
            theirs, own = self.sides[peer], replace(self.sides[ours], converted=True)
            self.sides |= {f"{ours}, {save}": replace(own, save=save) for save in saves}
            self.sides |= {f"{peer}, {CHECKPOINTED}": replace(theirs, checkpointed=True)} if saves else {}
            for rule in rules:
                self.sides[f"{peer}, {rule} rule"] = replace(theirs, rule=rule)
                self.sides[f"{ours}, {rule} rule"] = replace(own, rule=rule)
        self.processes = {name: own_process(work) for name in self.sides}
        self.prepared = [self.processes[name].submit(side.prepare) for name, side in self.sides.items()]

    def _ask(self, name: str, method: Callable[[Side], Any]) -> Any:
        """Each side then gives its memory back, as a card may not hold that of all."""
        answer = self.processes[name].submit(method, self.sides[name]).result()
        self.processes[name].submit(Side.release, self.sides[name]).result()
        return answer

    def _checked_errors(self) -> dict[str, list[float]]:
        """A compiler draws its own random numbers, so a compiled model is checked against its compiled
        twin."""
        expected = self._ask("pytorch", Side.expected)
        self._ask("convgrad", Side.check_layers)
        results = {name: self._ask(name, Side.results) for name in self.sides}
        found = {name: errors(results[name], expected) for name in PAIRS["eager"]}
        for peer, ours in PAIRS.values():
            if ours in results and ours not in found:
                found[ours] = errors(results[ours], results[peer])
        plain = {name: name.partition(",")[0] for name in self.sides}
        found |= {name: errors(results[name], results[each]) for name, each in plain.items() if each != name}
        for name, (output, gradient) in found.items():
            _check(name, "output", output, found["pytorch"][0], 0 if self.sides[name].save else ERROR_FLOOR)
            if self.sides[name].save:
                _check_direction(name, results[name][1], results[plain[name]][1])
            elif rule := self.sides[name].rule:
                _check_rule(name, gradient, found[f"pytorch, {rule} rule"][1], found["pytorch"][1])
            else:
                _check(name, "gradient", gradient, found["pytorch"][1])
        return found

    def measure(self, repeats: int) -> dict[str, Any]:
        """Raises WrongResultError before any time is taken. No other row may be at work."""
        try:
            firsts = dict(zip(self.sides, [each.result() for each in self.prepared], strict=True))
            found = self._checked_errors()
            # They take turns, as the host's speed drifts.
            rounds = [[self._ask(name, Side.time) for name in self.sides] for _ in range(repeats)]
            row: dict[str, Any] = {"model": self.work.model, "mode": self.work.mode, "input": self.work.shape}
            for name, times in zip(self.sides, zip(*rounds, strict=True), strict=True):
                wall, host = map(statistics.median, zip(*times, strict=True))
                row[name] = {
                    "seconds": wall,
                    "host_seconds": host,
                    "first_seconds": firsts[name],
                    "errors": found.get(name),
                }
                row[name] |= self._ask(name, Side.profile) if self.work.device == "cuda" else {}
            return row
        finally:
            for process in self.processes.values():
                process.shutdown()


def describe(row: dict[str, Any]) -> str:
    def compared(label: str, key: str, peer: str, ours: str) -> str:
        theirs, own = row[peer][key], row[ours][key]
        unit, scale = {"peak": ("MiB", 2**-20), "first": ("s", 1)}.get(label, ("ms", 1e3))
        return f"{label} {own * scale:.1f}/{theirs * scale:.1f} {unit} = {theirs / own:.2f}x"

    keys = {
        "wall": "seconds",
        "host": "host_seconds",
        "card": "card_seconds",
        "peak": "peak_bytes",
        "first": "first_seconds",
    }
    return "".join(
        f"\n  {kind:22}"
        + ", ".join(compared(label, key, *pair) for label, key in keys.items() if key in row[pair[0]])
        for kind, pair in (*PAIRS.items(), *_variant_pairs())
        if pair[1] in row
    )
