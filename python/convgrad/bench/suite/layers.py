"""The sets of layers."""

import json
from dataclasses import dataclass, field
from pathlib import Path

SETS = (
    "layers",
    "layers-more",
    "heldout",
    "census",
    "census-heldout",
    "cliffs",
)  # a held-out layer that guides a change is replaced
NORM_SETS = ("norm", "norm-more", "group-norm", "group-norm-more")


@dataclass(frozen=True)
class Layer:
    """One entry of a JSON file of layers. Stride, padding and dilation hold for every axis."""

    set: str
    name: str
    family: str
    input: list[int]
    weight: list[int] = field(default_factory=list)  # none for a norm
    stride: int = 1
    padding: int = 0
    dilation: int = 1
    groups: int = 1
    activation: str | None = None  # after a group norm
    compiled: bool = False  # PyTorch also runs such a norm under torch.compile
    transposed: bool = False
    deterministic: bool = False
    mode: str | None = None  # the only one in which it is timed
    autotune: bool = True  # PyTorch would spend minutes on it for the largest layers
    huge: bool = False  # too large to compute again in float32, so checked against PyTorch itself
    twice: bool = False  # its double backward is timed too, and must cost a few plain passes
    keeps_up_with: str | None = None  # an earlier layer; falling behind it fails the row
    least_speedups: dict[str, float] = field(
        default_factory=dict
    )  # by pass; so does a lower ratio to PyTorch

    @property
    def is_norm(self) -> bool:
        return not self.weight

    @property
    def is_group_norm(self) -> bool:
        return self.is_norm and self.family in ("group", "instance")

    @property
    def output(self) -> list[int]:
        if self.transposed:
            channels = self.weight[1] * self.groups
            sizes = [(size - 1) * self.stride + span for size, span in self._sizes_and_spans()]
        else:
            channels = self.weight[0]
            sizes = [(size - span) // self.stride + 1 for size, span in self._sizes_and_spans()]
        return [self.input[0], channels, *sizes]

    def _sizes_and_spans(self) -> list[tuple[int, int]]:
        spans = [self.dilation * (taps - 1) + 1 - 2 * self.padding for taps in self.weight[2:]]
        return list(zip(self.input[2:], spans, strict=True))


def load_layers(source: str, device: str) -> list[Layer]:
    """Reads a named set, or a file. A CPU gets the layers that have a `cpu_input`, at that size,
    and a GPU those whose `input` is not null."""
    path = Path(__file__).parent / f"sets/{source}.json" if source in SETS + NORM_SETS else Path(source)
    layers = []
    for entry in json.loads(path.read_text()):
        cpu_input = entry.pop("cpu_input", None)
        if device == "cpu":
            entry["input"] = cpu_input
        if entry["input"]:
            layers.append(Layer(set=path.stem, **entry))
    return layers
