"""Compares many seeded random calls with the oracle, forcing each kernel family in turn.

The data is exact and lies between guard bytes. Calls whose results are mostly zero are checked too, but prove
too little to count. The work is shared among processes of test_random, as a GPU's is mostly compiling.
"""

import argparse
import itertools
import math
import os
import re
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Family:
    name: str
    count: int
    words: str = ""  # for test_random: they steer the draw to what the family serves


PLANNER = "planner"
FAMILIES = {
    "cpu": [
        Family("cpu_dense", 4000),
        Family("cpu_winograd", 2000, "layer=dense taps=3 stride=1 dilation=1 winograd=1"),
        Family("cpu_col2im", 2000),
        Family("cpu_thin", 2000),
        Family("cpu_grouped", 3000, "layer=grouped"),
        Family("cpu_depthwise", 3000, "layer=depthwise"),
        Family("cpu_bias", 1000, "pass=bias"),
        Family("gram", 1000, "pass=norms"),
        Family("reference", 1000, "scale=5"),
        Family(PLANNER, 2000),
    ],
    "cuda": [
        Family("gemm", 200, "layer=aligned"),
        Family("head", 150, "layer=head"),
        Family("dense-weight", 450),
        Family("dense-image", 450),
        Family("depthwise-band", 200, "layer=depthwise"),
        Family("depthwise", 300, "layer=depthwise"),
        Family("depthwise-sliding", 200, "layer=depthwise layout=last"),
        Family("depthwise-planes", 200, "layer=planes layout=first"),
        Family("bias", 150, "pass=bias"),
        Family("gram", 100, "pass=norms"),
        Family("direct", 200),
        Family("cudnn", 250),
    ],
}

# On a GPU five calls share each drawn layer, and so most of its kernels; timing would compile more of them.
DEVICE_WORDS = {"cpu": "", "cuda": "siblings=4 benchmark=0"}
SHARES_PER_DEVICE = 32  # fixed, so that a seed gives the same calls on any machine


def shares(families: list[Family], percent: float) -> list[tuple[Family, int]]:
    """The families take turns, so that a run that is cut short has tried them all."""
    size = sum(family.count for family in families) / SHARES_PER_DEVICE
    columns = []
    for family in families:
        count = math.ceil(family.count * percent / 100)
        parts = math.ceil(count / size)
        columns.append([(family, (count + part) // parts) for part in range(parts)])
    return [share for row in itertools.zip_longest(*columns) for share in row if share]


def run_share(
    options: argparse.Namespace, deadline: float, index: int, family: Family, count: int
) -> Counter[str]:
    seconds = deadline - time.monotonic()
    if seconds < 2:  # test_random counts whole seconds
        return Counter()
    command = [
        str(options.program),
        f"device={options.device} real=0 unguarded=0 telling=1 count={count}",
        f"seed={options.seed * 1000 + index}",
        "" if family.name == PLANNER else f"kernel={family.name}",
        "" if math.isinf(seconds) else f"seconds={int(seconds)}",
        family.words,
        DEVICE_WORDS[options.device],
        *options.words,
    ]
    environment = os.environ | {"OMP_WAIT_POLICY": "passive"}
    done = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=environment
    )
    found = re.search(r"^(\d+) served \((\d+) mostly zero\), (\d+) declined", done.stdout, re.MULTILINE)
    served, zero, declined = map(int, found.groups()) if found else (0, 0, 0)
    if done.returncode != 0:
        print(f"---- {family.name}, exit status {done.returncode}\n{done.stdout}", flush=True)
    return Counter(counted=served - zero, zero=zero, declined=declined, failed=int(done.returncode != 0))


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, help="test_random")
    parser.add_argument("--device", choices=FAMILIES, default="cpu")
    parser.add_argument("--seed", type=int, default=100)
    parser.add_argument("--percent", type=float, default=100, help="of the usual number of calls")
    parser.add_argument("--seconds", type=float, default=math.inf, help="after which no call is begun")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--without", action="append", default=[], metavar="FAMILY")
    parser.add_argument("words", nargs="*", help="further key=value words for test_random")
    return parser.parse_intermixed_args()


def main() -> int:
    options, start = read_options(), time.monotonic()
    families = [family for family in FAMILIES[options.device] if family.name not in options.without]
    totals: dict[Family, Counter[str]] = {family: Counter() for family in families}
    with ThreadPoolExecutor(options.jobs) as pool:
        runs = [
            (family, count, pool.submit(run_share, options, start + options.seconds, index, family, count))
            for index, (family, count) in enumerate(shares(families, options.percent))
        ]
        for family, count, run in runs:
            totals[family].update(run.result(), wanted=count)

    row = "{:<16}{:>8}{:>9}{:>13}{:>10}{:>13}".format
    print(row("family", "wanted", "counted", "mostly zero", "declined", "failed runs"))
    total = sum(totals.values(), Counter())
    for name, sums in [*((family.name, sums) for family, sums in totals.items()), ("all", total)]:
        print(row(name, *(sums[key] for key in ("wanted", "counted", "zero", "declined", "failed"))))
    print(f"{time.monotonic() - start:.0f} s")
    idle = [family.name for family, sums in totals.items() if sums["counted"] == 0]
    if idle:
        print(f"served nothing: {', '.join(idle)}")
    return 1 if idle or total["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
