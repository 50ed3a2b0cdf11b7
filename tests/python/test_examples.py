"""The example program, and the code in the manual."""

import re
from pathlib import Path

import pytest

from support.targets import every_device

ROOT = Path(__file__).parents[2]
RUN_SCRIPT = "import runpy, sys; del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"


def run_page(page):
    blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)
    assert blocks
    names = {}
    for number, block in enumerate(blocks, 1):
        exec(compile(block, f"{page}, block {number}", "exec"), names)
    return names


@pytest.mark.parametrize("page", ["docs/python.md", "docs/editing.md"])
def test_code_in_the_manual(page):
    run_page(page)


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
