"""One side of a row: a model that is converted or not, and compiled or not. Each has a process of its own."""

import copy
import multiprocessing
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

import convgrad.nn
from convgrad.bench.compare import WrongResultError
from convgrad.bench.models import peers
from convgrad.bench.models.networks import Workload
from convgrad.bench.modes import MODES, torch_flags
from convgrad.bench.timer import wall_seconds

LAYER_FACTOR = 3  # times the mode's tolerance, as both sides round

Results = tuple[Tensor, Tensor]  # the output, and all gradients as one vector


@contextmanager
def flags(work: Workload, autotune: bool, deterministic: bool = False) -> Iterator[None]:
    with torch_flags(tf32=MODES[work.mode].tf32, autotune=autotune, deterministic=deterministic):
        torch.backends.cuda.matmul.allow_tf32 = False  # as by default, TF32 is for convolutions only
        yield


def own_process(work: Workload) -> ProcessPoolExecutor:
    """On a CPU it is forked from a server that has imported PyTorch, and so starts at once."""
    method = "forkserver" if work.device == "cpu" else "spawn"
    multiprocessing.set_forkserver_preload(["torch._dynamo"])
    return ProcessPoolExecutor(1, multiprocessing.get_context(method))


def errors(results: Sequence[Tensor], expected: Sequence[Tensor]) -> list[float]:
    """Relative ones. A result may be all zeros, as after a norm whose weight starts at zero."""
    return [
        0.0 if one.equal(other) else float((one - other).norm() / other.norm())
        for one, other in zip(results, expected, strict=True)
    ]


def _results(work: Workload, model: nn.Module, x: Tensor) -> Results:
    torch.manual_seed(0)  # for dropout
    output = work.step(model, x).float()
    return output.cpu(), torch.cat(
        [each.grad.flatten() for each in model.parameters() if each.grad is not None]
    ).cpu()


@dataclass(frozen=True)
class Side:
    work: Workload
    converted: bool
    autotune: bool
    backend: str | None = None  # of torch.compile, if that is used
    compile_mode: str | None = None
    save: str | None = None
    rule: str | None = None  # written by hand, unless it is converted
    checkpointed: bool = False

    @cache  # noqa: B019 (it lives as long as its process)
    def _built(self) -> tuple[Any, Tensor]:
        model, x = self.work.build()
        if self.converted:
            convgrad.nn.convert(model, save=self.save, rule=peers.RULES[self.rule]() if self.rule else None)
        elif self.rule:
            peers.write_rule_by_hand(model, self.rule)
        if self.checkpointed:
            peers.checkpoint_blocks(model)
        return torch.compile(
            model, backend=self.backend, mode=self.compile_mode
        ) if self.backend else model, x

    def prepare(self) -> float:
        """Compiles while others use the card, and returns the first step's time.

        cuDNN's choices under `deterministic` serve no later step.
        """
        built, start = self._built(), time.perf_counter()
        with flags(
            self.work, autotune=False, deterministic=not self.converted and self.backend != "convgrad"
        ):
            self.work.step(*built)
        self.work.wait()
        seconds = time.perf_counter() - start
        if self.compile_mode:  # a CUDA graph must warm up again, as cuDNN cannot be tuned while it records
            torch.compiler.reset()
        self.release()
        return seconds

    def release(self) -> None:
        self._built()[0].zero_grad()
        torch.cuda.empty_cache()

    def results(self) -> Results:
        with flags(self.work, self.autotune):
            for _ in range(2 if self.compile_mode else 0):  # CUDA graphs warm up, and then record
                self.work.step(*self._built())
            return _results(self.work, *self._built())

    def expected(self) -> Results:
        """In strict float32, or in float64 where that is the mode itself."""
        model, x = self.work.build()
        if self.work.mode.startswith("fp32"):
            model, x = model.double(), x.double()
        strict = Workload(self.work.model, "fp32-first", self.work.device)
        with flags(strict, autotune=False):
            return _results(strict, model, x)

    def check_layers(self) -> None:
        """Each converted layer against its twin, on the input that it gets. No rounding is magnified here."""
        work = self.work
        ours, x = self._built()
        peer = convgrad.nn.revert(copy.deepcopy(ours))

        def check(name: str, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
            input, dy = inputs[0].detach().requires_grad_(inputs[0].requires_grad), torch.randn_like(output)
            results = []
            for module in (layer, peer.get_submodule(name)):
                y = module.forward(input, *inputs[1:])
                leaves = [each for each in (input, *module.parameters()) if each.requires_grad]
                results.append([each.detach().float() for each in (y, *torch.autograd.grad(y, leaves, dy))])
            for error in errors(*results):
                if not error <= LAYER_FACTOR * MODES[work.mode].tolerance:
                    raise WrongResultError(f"the output or a gradient of layer {name} is off by {error:.1e}")

        layers = [
            each
            for each in ours.named_modules()
            if type(each[1]) is not type(peer.get_submodule(each[0])) and hasattr(each[1], "weight")
        ]
        hooks = [each.register_forward_hook(partial(check, name)) for name, each in layers]
        with flags(work, self.autotune), work.autocast():
            ours(x)
        for hook in hooks:
            hook.remove()

    def time(self) -> tuple[float, float]:
        """The wall time from an idle device on, and the host's: until the step's last call has returned.

        An untimed step comes first, as the process has been idle.
        """
        with flags(self.work, self.autotune):
            self.work.step(*self._built())
            self.work.wait()
            start = time.perf_counter()
            host = wall_seconds(lambda: self.work.step(*self._built()))
            self.work.wait()
            return time.perf_counter() - start, host

    def profile(self) -> dict[str, Any]:
        """Of one step on a GPU: the time for which a kernel runs, each kernel's, and the peak of memory."""
        with flags(self.work, self.autotune):
            self.work.step(*self._built())
        self.work.wait()
        torch.cuda.reset_peak_memory_stats()
        with (
            flags(self.work, self.autotune),
            torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace,
        ):
            self.work.step(*self._built())
            self.work.wait()
        events = [each for each in trace.events() if each.device_type.name == "CUDA"]
        busy = reached = 0.0
        for start, end in sorted((each.time_range.start, each.time_range.end) for each in events):
            busy, reached = busy + max(end - max(start, reached), 0), max(reached, end)
        kernels = [(each.key, each.self_device_time_total / 1e6) for each in trace.key_averages()]
        # A CUDA graph's replay allocates nothing.
        peak = {} if self.compile_mode else {"peak_bytes": torch.cuda.max_memory_allocated()}
        return peak | {
            "card_seconds": busy / 1e6,
            "kernels": dict(sorted((each for each in kernels if each[1] > 0), key=lambda each: -each[1])),
        }
