"""Includes run one way, from each floor of docs/architecture.md to those below it."""

import graphlib
import re

import pytest

from commands import ROOT

SOURCES = ROOT / "src"
PLANNING = {"base", "tensor", "conv", "norm", "plan"}
CUDA_SHARED = {f"engines/cuda/{name}" for name in ("jit", "device", "selection", "reduce")}
CUDA_FAMILIES = ("copy", "dense", "depthwise", "direct", "gemm", "head", "norm", "planes", "sliding")
BELOW = {
    "base": set(),
    "tensor": {"base"},
    "conv": {"base", "tensor"},
    "norm": {"base", "tensor"},
    "plan": {"base", "tensor", "conv", "norm"},
    "nvidia": {"base"},
    "engines/reference": PLANNING,
    "engines/cpu": PLANNING,
    "engines/cudnn": {*PLANNING, "nvidia"},
    "engines/cuda": {*PLANNING, "nvidia"},
    "engines/cuda/jit": {"base", "nvidia"},
    "engines/cuda/device": {"base", "tensor", "conv", "norm/partials.h", "nvidia", "engines/cuda/jit"},
    **{  # no family includes another
        f"engines/cuda/{name}": {*PLANNING, "nvidia", *CUDA_SHARED, "engines/cuda/families.h"}
        for name in ("selection", "reduce", *CUDA_FAMILIES)
    },
    "engines/cpu/threads": {"base"},
    "engines/cpu/kernels": {"base", "tensor"},
    "engines/cpu/norm": {
        "base",
        "tensor",
        "norm",
        *(f"engines/cpu/{name}" for name in ("pack", "simd", "threads")),
    },
    "engines/cpu/pack": {"base", "tensor", "engines/cpu/simd", "engines/cpu/threads"},
    "api": {*PLANNING, "nvidia", "engines"},
}


def includes(folder):
    """The names in quotes, by the file that has them."""
    files = [path for path in folder.rglob("*") if path.suffix in (".c", ".h", ".cu", ".cuh")]
    assert files
    return {path: re.findall(r'^\s*#\s*include "(.*)"', path.read_text(), re.MULTILINE) for path in files}


def test_every_folder_has_its_place():
    folders = [*SOURCES.glob("*/"), *SOURCES.glob("engines/*/"), *SOURCES.glob("engines/cuda/*/")]
    assert {str(each.relative_to(SOURCES)) for each in folders} <= {*BELOW, "engines"}


@pytest.mark.parametrize("folder", BELOW)
def test_a_folder_includes_only_those_below_it(folder):
    allowed = ("convgrad.h", f"{folder}/", *(each if "." in each else f"{each}/" for each in BELOW[folder]))
    for path, names in includes(SOURCES / folder).items():
        assert [name for name in names if not name.startswith(allowed)] == [], path


def test_the_binding_uses_only_the_public_header():
    assert not [name for names in includes(ROOT / "python/binding").values() for name in names if "/" in name]


@pytest.mark.parametrize("folder", [SOURCES, ROOT / "python/binding"], ids=lambda each: each.name)
def test_no_header_leads_back_to_itself(folder):
    graph = {path: [folder / name for name in names] for path, names in includes(folder).items()}
    graphlib.TopologicalSorter(graph).prepare()  # raises CycleError
