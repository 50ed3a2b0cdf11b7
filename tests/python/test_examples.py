"""The example programs, and the code in the manual."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

from support.targets import every_device

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
RELEASED = sorted(ROOT.glob("tests/released/*/*.md"))
RUN_SCRIPT = "import runpy, sys; del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"


def run_page(page):
    blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)
    assert blocks
    names = {}
    for number, block in enumerate(blocks, 1):
        exec(compile(block, f"{page}, block {number}", "exec"), names)
    return names


@pytest.mark.parametrize(
    "page", [str(page.relative_to(ROOT)) for page in PAGES + RELEASED if "```python\n" in page.read_text()]
)
def test_code_in_the_manual(page):
    run_page(page)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_in_the_manual(page):
    assert page.name == "README.md" or f"(docs/{page.name})" in PAGES[0].read_text()
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


@pytest.mark.gpu
def test_editing_page_on_a_gpu():
    assert "graph" in run_page("docs/editing.md")


@every_device
def test_digits(target, python):
    output = python(RUN_SCRIPT, str(ROOT / "examples/digits.py"), "--device", target.device, "--epochs", "5")
    accuracies = [float(found) for found in re.findall(r"test accuracy +([\d.]+)%", output)]
    assert len(accuracies) == 5
    assert accuracies[-1] > 94
    scratch = dict(re.findall(r"(convgrad|PyTorch) +[\d.]+ ms +([\d.]+) MiB", output))
    assert scratch.keys() == {"convgrad", "PyTorch"}
    assert float(scratch["convgrad"]) <= 32


@pytest.fixture
def example(monkeypatch, capsys):
    """Runs one in this process, and returns the numbers that a pattern finds in what it prints."""

    def run(name, pattern, *args):
        monkeypatch.syspath_prepend(ROOT / "examples")
        monkeypatch.setattr(sys, "argv", [name, *args])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return [
            [float(each) for each in found.groups()]
            for found in re.finditer(pattern, capsys.readouterr().out)
        ]

    return run


def test_pruning(example, tmp_path):
    pytest.importorskip("matplotlib")
    flags = ["--device", "cpu", "--width", "16", "--epochs", "5", "--plot", str(tmp_path / "plot.png")]
    rows = example("pruning.py", r"test accuracy +([\d.]+)% +loss (\S+)", *flags)
    accuracies, losses = zip(*rows, strict=True)
    assert len(accuracies) == 8
    assert accuracies[0] > 90
    assert min(accuracies) > 85
    assert min(losses[1:4]) > 1.2 * losses[0]  # a quarter of the channels learns more slowly
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_two_edits(example):
    (input_error,), (weight_error,) = example("two_edits.py", r"by (\S+)")
    assert max(input_error, weight_error) < (3e-3 if torch.cuda.is_available() else 1e-5)


def test_reversible(example):
    flags = ["--device", "cpu", "--size", "16", "--blocks", "3", "16"]
    few, many = example("reversible.py", r"peak (\S+) MiB, with autograd (\S+) MiB; .* by (\S+)", *flags)
    assert many[0] < 1.2 * few[0]
    assert many[0] < many[1] / 2
    assert max(few[2], many[2]) < 1e-3


def test_private(example, opacus_tables):
    rows = example(
        "private.py", r"test accuracy +([\d.]+)% +epsilon (\S+)", "--device", "cpu", "--epochs", "4"
    )
    assert len(rows) == 4
    assert rows[-1][0] > 75
    assert 0 < rows[0][1] < rows[-1][1] < 3
