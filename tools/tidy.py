"""Runs clang-tidy on the C sources and the CUDA kernels, after a build with the tests.

    python tools/tidy.py build [--deep] [PART OF A PATH ...]

A kernel is read as C++ through the emulator's headers, with the constants that the planner gives it for
the calls of tests/emulator/test_compiles.c. --deep gives the static analyzer its full budget.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SOURCES = ROOT / "src"
EMULATOR = ROOT / "tests/emulator"
PROGRAM = re.compile(r'(?P<constants>(?:#define .*\n)*)#include "(?P<file>.*)"')

# A kernel's constants make conditions constant, branches alike and values unused, and CUDA's small indices
# are unsigned. The last two concern only how the emulator stands in for shared memory.
KERNEL_CHECKS = (
    "--checks=-bugprone-branch-clone,-misc-redundant-expression,-bugprone-narrowing-conversions,"
    "-clang-analyzer-deadcode.DeadStores,-clang-analyzer-security.PointerSub,-clang-analyzer-unix.Malloc"
)

# Nearly all the time goes to the few functions whose paths exhaust the analyzer's budget. This is a ninth of
# its default.
SHORT_ANALYSIS = [
    f"--extra-arg={word}" for word in ("-Xclang", "-analyzer-config", "-Xclang", "max-nodes=25000")
]

Job = list[str]  # a file, then clang-tidy's other arguments


def source_jobs(build: Path, scratch: Path) -> list[Job]:
    # clang-tidy brings no omp.h. It can read GCC's, but for one attribute, and no other header beside it.
    header = subprocess.check_output(
        [os.environ.get("CC", "cc"), "-print-file-name=include/omp.h"], text=True
    )
    if Path(header.strip()).is_file():
        shutil.copy(header.strip(), scratch)
    arguments = [f"-p={build}", f"--extra-arg=-isystem{scratch}", "--extra-arg=-D__malloc__(...)=__malloc__"]
    built = {entry["file"] for entry in json.loads((build / "compile_commands.json").read_text())}
    sources = [[file, *arguments] for file in sorted(built) if not Path(file).is_relative_to(build)]
    return sources + [[str(file), "--"] for file in (ROOT / "python/convgrad/bench").glob("*.c")]


def record_constants(build: Path, scratch: Path) -> dict[str, list[str]]:
    """For each kernel file, the sets of #define lines that it is compiled with."""
    variables = {
        "CONVGRAD_CUDA_DRIVER": str(build / "tests/emulator/libemulator.so"),
        "CONVGRAD_CUDNN": str(build / "tests/emulator/libemulator.so"),
        "CONVGRAD_NVRTC": str(build / "tests/c/libnvrtc_recorder.so"),
        "CONVGRAD_CACHE_DIR": str(scratch / "cache"),
        "CONVGRAD_EMULATED_ARCH": "90",
        "CONVGRAD_EMULATED_MULTIPROCESSORS": "132",
    }
    planner = build / "tests/emulator/test_compiles"
    constants: dict[str, list[str]] = {}
    for program in PROGRAM.finditer(subprocess.check_output(planner, env=os.environ | variables, text=True)):
        constants.setdefault(program["file"], []).append(program["constants"])
    return constants


def kernel_jobs(build: Path, scratch: Path) -> list[Job]:
    if not (build / "tests/emulator/test_compiles").exists():
        print("The kernels are not linted: the emulator needs a C++ compiler.")
        return []
    constants = record_constants(build, scratch)
    folders = [f"-I{each}" for each in (EMULATOR / "twins", EMULATOR, SOURCES)]  # the twins hide the real PTX
    compiler = ["-xc++", "-std=c++17", "-D__CUDA_ARCH__=900", *folders, "-includebuiltins.cuh"]
    jobs = []
    for kernel in sorted(SOURCES.rglob("*.cu")):
        name = str(kernel.relative_to(SOURCES))
        if name not in constants:
            print(f"No call of tests/emulator/test_compiles.c uses {name}, so it gets no constants.")
        variants = constants.get(name, [""])
        for lines in {variants[0], variants[-1]}:
            defines = ["-D" + "=".join(line.split()[1:]) for line in lines.splitlines()]
            jobs.append([str(kernel), KERNEL_CHECKS, "--", *compiler, *defines])
    return jobs


def main(build: Path, arguments: list[str]) -> int:
    wanted = [argument for argument in arguments if argument != "--deep"]
    depth = [] if "--deep" in arguments else SHORT_ANALYSIS
    with tempfile.TemporaryDirectory() as scratch:

        def passes(job: Job) -> bool:
            command = ["clang-tidy", "--quiet", f"--config-file={ROOT / '.clang-tidy'}", *depth, *job]
            outcome = subprocess.run(command, capture_output=True, text=True)
            if outcome.returncode != 0:
                print(outcome.stdout or outcome.stderr, flush=True)
            return outcome.returncode == 0

        jobs = source_jobs(build, Path(scratch)) + kernel_jobs(build, Path(scratch))
        jobs = [job for job in jobs if not wanted or any(part in job[0] for part in wanted)]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            passed = sum(pool.map(passes, jobs))
    print(f"clang-tidy: {passed} of {len(jobs)} runs passed")
    return 0 if jobs and passed == len(jobs) else 1


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    sys.exit(main(Path(sys.argv[1]).resolve(), sys.argv[2:]))
