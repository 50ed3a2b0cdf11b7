"""Tells how much of a model's convolutions and norms convgrad computes."""

import math
import weakref
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from convgrad._torch import private
from convgrad.nn._convert import obstacle, would_convert

_CONVOLUTIONS = {"convgrad::conv", "aten::convolution", "aten::_convolution"}
_OTHER_CONVOLUTIONS = ("aten::conv_tbc", "aten::mkldnn_convolution", "quantized::conv")
_NORMS = (
    "batch_norm",
    "batch_norm_apply",
    "batch_norm_elemt",
    "batch_norm_legit",
    "batch_norm_legit_no_training",
    "batch_norm_no_update",
    "batch_norm_with_update",
    "group_norm",
)  # how the operators' names end


@dataclass
class Row:
    """One module's calls of one kind, by one of the two libraries."""

    name: str
    module: str
    kind: str  # "conv" or "norm"
    reason: str | None  # why PyTorch computed them
    calls: int = 0
    work: int = 0  # a convolution's operations, or a norm's elements


@dataclass
class Coverage:
    """What `coverage` returns. A share is 1 if the model has no such work."""

    rows: list[Row] = field(default_factory=list)
    kept: dict[str, int] = field(default_factory=dict)  # by module: the bytes that it is the first to save

    def _share(self, kind: str) -> float:
        total = sum(row.work for row in self.rows if row.kind == kind)
        return (
            sum(row.work for row in self.rows if row.kind == kind and not row.reason) / total
            if total
            else 1.0
        )

    @property
    def conv_share(self) -> float:
        """Of the convolutions' operations."""
        return self._share("conv")

    @property
    def norm_share(self) -> float:
        """Of the norms' elements."""
        return self._share("norm")

    @property
    def missed(self) -> dict[str, str]:
        """The reason for each module in which PyTorch computed something."""
        return {row.name: row.reason for row in self.rows if row.reason}

    def __repr__(self) -> str:
        table, kept = [("module", "class", "kind", "calls", "work", "keeps", "computed by")], dict(self.kept)
        for row in self.rows:
            by = f"PyTorch: {row.reason}" if row.reason else "convgrad"
            numbers = (f"{each:,}" for each in (row.calls, row.work, kept.pop(row.name, 0)))
            table.append((row.name or "(model)", row.module, row.kind, *numbers, by))  # type: ignore[arg-type]
        table += [(name or "(model)", "", "other", "", "", f"{size:,}", "") for name, size in kept.items()]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = [
            "  ".join(
                f"{cell:{side}{width}}" for cell, side, width in zip(line, "<<<>>><", widths, strict=True)
            ).rstrip()
            for line in table
        ]
        lines.append(
            f"convgrad computes {self.conv_share:.1%} of the convolutions' operations "
            f"and {self.norm_share:.1%} of the norms' elements."
        )
        lines.append(
            f"The forward pass keeps {sum(self.kept.values()):,} bytes, beside the model's own tensors."
        )
        return "\n".join(lines)


def _reason(module: nn.Module) -> str:
    if would_convert(module):
        return "it has not been converted"
    return (
        obstacle(module) or "convert cannot see or serve this call; enter convgrad.nn.route() right around it"
    )


class _Counter(private.DispatchMode):  # type: ignore[no-untyped-call]
    def __init__(self, model: nn.Module) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.running = [("", model)]
        self.rows: dict[tuple[str, str, bool], Row] = {}
        self.kept: Counter[str] = Counter()
        own = [each for each in (*model.parameters(), *model.buffers()) if not nn.parameter.is_lazy(each)]
        self.seen = weakref.WeakSet(each.untyped_storage() for each in own if each.layout == torch.strided)

    def keep(self, tensor: Tensor) -> Tensor:
        if tensor.layout == torch.strided and (storage := tensor.untyped_storage()) not in self.seen:
            self.seen.add(storage)
            self.kept[self.running[-1][0]] += storage.nbytes()
        return tensor.detach() if tensor.requires_grad else tensor  # a later layer may share these very codes

    def _count(self, kind: str, ours: bool, work: int) -> None:
        name, module = self.running[-1]
        new = Row(name, type(module).__name__, kind, None if ours else _reason(module))
        row = self.rows.setdefault((name, kind, ours), new)
        row.calls, row.work = row.calls + 1, row.work + work

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        name = func.name().partition(".")[0]
        ours = name.startswith("convgrad")
        if name in _CONVOLUTIONS:
            image: Tensor = (
                args[0] if args[8 if ours else 6] else result
            )  # the one that a transposed filter slides over
            self._count("conv", ours, 2 * image.numel() * math.prod(args[1].shape[1:]))
        elif name.startswith(_OTHER_CONVOLUTIONS) and isinstance(
            result, Tensor
        ):  # whose filters may be opaque
            self._count("conv", False, 2 * result.numel())
        elif name.endswith(_NORMS):
            self._count("norm", ours, args[0].numel())
        return result


def coverage(model: nn.Module, /, *args: Any, **kwargs: Any) -> Coverage:
    """Runs `model(*args, **kwargs)` once, and counts. Its buffers and the random generators are left as they
    were."""
    counter, hooks = _Counter(model), []
    buffers: dict[Tensor, Tensor] = {}

    def remember(module: nn.Module) -> None:
        """A lazy module has its buffers only once it is called."""
        for each in module.buffers():
            if not nn.parameter.is_lazy(each) and each not in buffers:
                buffers[each] = each.clone()

    def enter(name: str, module: nn.Module, _: object) -> None:
        counter.running.append((name, module))
        if module in lazy:
            remember(module)

    lazy = {each for each in model.modules() if isinstance(each, LazyModuleMixin)}
    remember(model)
    for name, module in model.named_modules():
        if not isinstance(module, torch.jit.ScriptModule):  # it takes no hooks
            hooks.append(module.register_forward_pre_hook(partial(enter, name)))
            hooks.append(module.register_forward_hook(lambda *_: counter.running.__delitem__(-1)))
    tables = [
        (table, dict(table.items())) for table in (vars(each)[private.BUFFERS] for each in model.modules())
    ]
    gpus = {each.get_device() for each in model.parameters() if each.is_cuda}
    try:
        with (
            torch.random.fork_rng(gpus),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autograd.graph.saved_tensors_hooks(counter.keep, lambda kept: kept),
            torch.compiler.set_stance("force_eager"),
            counter,
        ):
            model(
                *[
                    each.clone() if isinstance(each, Tensor) and each.is_inference() else each
                    for each in args
                ],
                **kwargs,
            )
    finally:
        for hook in hooks:
            hook.remove()
        for buffer, before in buffers.items():
            if buffer.shape != before.shape:
                buffer.data = before
            elif buffer.layout != torch.strided or 0 not in buffer.stride():  # or nothing could write to it
                buffer.data.copy_(before)
        for table, entries in tables:
            for name, buffer in entries.items():
                table[name] = buffer
    return Coverage(list(counter.rows.values()), dict(counter.kept))
