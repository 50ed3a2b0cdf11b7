"""Checks and times a whole step of private training in each of Opacus's modes, beside an ordinary step."""

import importlib
import statistics
import warnings
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import convgrad.nn
from convgrad.bench.compare import WrongResultError
from convgrad.bench.models.networks import Workload
from convgrad.bench.models.side import errors, flags, own_process
from convgrad.bench.modes import MODES
from convgrad.bench.timer import wall_seconds

CLASSES = 10
ERROR_FACTOR = 25  # times the mode's tolerance, as a deep network magnifies rounding
ORDINARY, REFERENCE = "not private", "hooks"


def _out_of_place(block: Any, x: Tensor) -> Any:
    y = block.bn2(block.conv2(block.bn1(block.conv1(x)).relu())).relu()
    return (block.bn3(block.conv3(y)) + (x if block.downsample is None else block.downsample(x))).relu()


def _set_in_place(model: nn.Module, allowed: bool) -> None:
    """Opacus's hooks forbid writing to a layer's output, as torchvision's bottleneck does."""
    for each in model.modules():
        if isinstance(each, nn.ReLU):
            each.inplace = allowed
        elif type(each).__name__ == "Bottleneck" and not allowed:
            each.forward = partial(_out_of_place, each)


@dataclass(frozen=True)
class Trainer:
    """Each has a process of its own, since importing convgrad.opacus changes Opacus."""

    work: Workload
    mode: str | None
    converted: bool

    @cache  # noqa: B019 (it lives as long as its process)
    def _built(self) -> tuple[Any, ...]:
        warnings.simplefilter("ignore", UserWarning)  # of Opacus's generator and hooks
        model, x = self.work.build()
        _set_in_place(model, self.mode in (None, "one_pass"))
        labels, criterion = torch.arange(len(x), device=x.device) % CLASSES, nn.CrossEntropyLoss()
        optimizer = torch.optim.SGD(model.parameters(), lr=0)
        if self.mode:
            engine = importlib.import_module(
                "convgrad.opacus" if self.converted else "opacus"
            ).PrivacyEngine()
            model, optimizer, *criteria, _ = engine.make_private(
                module=convgrad.nn.convert(model) if self.converted else model,
                optimizer=optimizer,
                data_loader=DataLoader(TensorDataset(labels), len(x)),
                noise_multiplier=1.0,
                max_grad_norm=1.0,
                grad_sample_mode=self.mode,
            )
            criterion = (*criteria, criterion)[0]
        return model, optimizer, criterion, x, labels

    def _step(self, autotune: bool, deterministic: bool = False) -> None:
        model, optimizer, criterion, x, labels = self._built()
        with flags(self.work, autotune, deterministic):
            optimizer.zero_grad()
            with self.work.autocast():
                loss = criterion(model(x), labels)
            loss.backward()
            optimizer.step()
        self.work.wait()

    def gradient(self) -> Tensor:
        """Without noise. It also compiles, while others use the card."""
        model, optimizer, *_ = self._built()
        optimizer.noise_multiplier = 0.0
        self._step(False, deterministic=not self.converted)
        optimizer.noise_multiplier = 1.0
        gradient = torch.cat([each.grad.flatten() for each in model.parameters()]).cpu()
        optimizer.zero_grad()
        torch.cuda.empty_cache()
        return gradient

    def time(self, repeats: int) -> dict[str, float]:
        self._step(not self.converted)
        if self.work.device == "cuda":
            torch.cuda.reset_peak_memory_stats()
        times = [wall_seconds(lambda: self._step(not self.converted)) for _ in range(repeats)]
        found = {"seconds": statistics.median(times)}
        if self.work.device == "cuda":
            found["peak_bytes"] = torch.cuda.max_memory_allocated()
            torch.cuda.empty_cache()
        return found


def measure(work: Workload, repeats: int) -> dict[str, Any]:
    if MODES[work.mode].channels_last:
        raise ValueError("Opacus's own sampler for convolutions is right only in channels-first")
    trainers = {ORDINARY: Trainer(work, None, False), "one_pass": Trainer(work, "one_pass", True)}
    for mode in (REFERENCE, "ghost"):
        trainers |= {mode: Trainer(work, mode, False), f"{mode}, converted": Trainer(work, mode, True)}
    processes = {name: own_process(work) for name in trainers}
    try:
        started = {name: processes[name].submit(each.gradient) for name, each in trainers.items()}
        gradients = {name: each.result() for name, each in started.items()}
        row: dict[str, Any] = {"model": work.model, "mode": work.mode, "input": work.shape, "steps": {}}
        for name, trainer in trainers.items():
            (error,) = [0.0] if name == ORDINARY else errors([gradients[name]], [gradients[REFERENCE]])
            if not error <= ERROR_FACTOR * MODES[work.mode].tolerance:
                raise WrongResultError(f"the gradient of {name} is off that of Opacus's hooks by {error:.1e}")
            row["steps"][name] = processes[name].submit(trainer.time, repeats).result() | {"error": error}
        return row
    finally:
        for process in processes.values():
            process.shutdown()


def describe(row: dict[str, Any]) -> str:
    def line(name: str, step: dict[str, float]) -> str:
        text = f"\n  {name:18}{step['seconds'] * 1e3:7.1f} ms = {step['seconds'] / ordinary['seconds']:.2f}x"
        if "peak_bytes" in step:
            text += (
                f", {step['peak_bytes'] / 2**20:.0f} MiB = {step['peak_bytes'] / ordinary['peak_bytes']:.2f}x"
            )
        return text

    ordinary = row["steps"][ORDINARY]
    return "".join(line(*each) for each in row["steps"].items())
