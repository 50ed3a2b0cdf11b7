"""Includes run one way, as docs/architecture.md says."""

import graphlib
import re

import pytest

from commands import ROOT

ENGINES = {"reference", "cpu", "cuda", "cudnn"}
BELOW = {
    "src/core": set(),
    "src/runtime": {"core"},
    "src/reference": {"core"},
    "src/cpu": {"core"},
    "src/cuda": {"core", "runtime"},
    "src/cudnn": {"core", "runtime"},
    "src/query": {"core", "runtime", *ENGINES},
    "src/cuda/kernels": set(),  # NVRTC sees this folder alone
    "python/binding": set(),
}


def includes(folder):
    """The names in quotes, by the file that has them."""
    files = [path for path in (ROOT / folder).rglob("*") if path.suffix in (".c", ".h", ".cu", ".cuh")]
    assert files
    return {path: re.findall(r'^\s*#\s*include "(.*)"', path.read_text(), re.MULTILINE) for path in files}


def test_every_folder_has_its_place():
    assert {f"src/{path.name}" for path in (ROOT / "src").iterdir() if path.is_dir()} <= BELOW.keys()


@pytest.mark.parametrize("folder", BELOW)
def test_a_folder_includes_only_those_below_it(folder):
    allowed = BELOW[folder] | {folder.removeprefix("src/")}
    for path, names in includes(folder).items():
        assert {name.partition("/")[0] for name in names if "/" in name} <= allowed, path


@pytest.mark.parametrize("folder", ["src", "python/binding"])
def test_no_header_leads_back_to_itself(folder):
    graph = {
        path: [ROOT / "src" / name if "/" in name else path.with_name(name) for name in names]
        for path, names in includes(folder).items()
    }
    graphlib.TopologicalSorter(graph).prepare()  # raises CycleError
