"""Other programs, as the tests of installing run them."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run(*command, cwd=None, status=0, **variables):
    """What it prints. A variable of None is removed from the environment."""
    environment = {name: str(value) for name, value in (os.environ | variables).items() if value is not None}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout if status == 0 else done.stdout + done.stderr


def run_alone(*arguments, beside=(), **options):
    """`python -m convgrad`, where -S hides all packages but convgrad and those in the folders `beside`."""
    import convgrad

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "convgrad").symlink_to(Path(convgrad.__file__).parent)
        path = os.pathsep.join(map(str, [folder, *beside]))
        return run(sys.executable, "-S", "-m", "convgrad", *arguments, PYTHONPATH=path, **options)


def needed_libraries(binary):
    return set(re.findall(r"\(NEEDED\).*\[(.*)\]", run("readelf", "--dynamic", binary)))


def code_blocks(page, language):
    blocks = re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)
    assert blocks
    return blocks
