"""Fails if a kernel's inner loop keeps registers in local memory.

    python tools/spills.py CUOBJDUMP PROGRAM

PROGRAM compiles kernels into the cache, as tests/emulator/test_compiles does. The assembler's own count of
spills would not serve, since the paths for sums that are not finite use local memory on purpose.
"""

import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+ )?([A-Z0-9]+)(.*?);")
WEIGHTS = {"HGMMA": 16, "HMMA": 4, "FFMA": 1}  # a loop is an inner one if its own instructions weigh 16
Instruction = tuple[int, str, str]  # its address, operation and operands


def inner_loops(code: list[Instruction]) -> Iterator[range]:
    jumps = [(at, re.search(r"0x[0-9a-f]+", rest)) for at, operation, rest in code if operation == "BRA"]
    loops = sorted((range(int(to[0], 16), at + 1) for at, to in jumps if to and int(to[0], 16) < at), key=len)
    # A jump into the middle of a loop only returns from code that was moved out of line.
    loops = [
        one for one in loops if not any(one.start in other[1:] and one[-1] > other[-1] for other in loops)
    ]
    weights: Counter[range | None] = Counter()
    for at, operation, _ in code:
        if operation in WEIGHTS:
            weights[next((each for each in loops if at in each), None)] += WEIGHTS[operation]
    # Only the paths for sums that are not finite add in double.
    exact = {next((each for each in loops if at in each), None) for at, name, _ in code if name == "DFMA"}
    holders = [loop for loop, weight in weights.items() if loop and weight >= 16 and loop not in exact]
    for loop in holders:
        if not any(other != loop and other.start in loop and other[-1] in loop for other in holders):
            yield loop


def main(cuobjdump: str, program: str) -> int:
    loops = spilling = 0
    with tempfile.TemporaryDirectory() as cache:
        subprocess.run([program], env=os.environ | {"CONVGRAD_CACHE_DIR": cache}, check=True)
        for file in sorted(Path(cache).glob("*.cubin")):
            usage = subprocess.check_output([cuobjdump, "-res-usage", file], text=True)
            if not re.search(r"(STACK|LOCAL):[1-9]", usage):  # a listing takes a second
                continue
            listing = subprocess.check_output([cuobjdump, "-sass", file], text=True)
            for function in listing.split("Function : ")[1:]:
                code = [(int(at, 16), name, rest) for at, name, rest in INSTRUCTION.findall(function)]
                for loop in inner_loops(code):
                    count = sum(at in loop and operation in ("LDL", "STL") for at, operation, _ in code)
                    loops, spilling = loops + 1, spilling + (count > 0)
                    if count:
                        print(f"{function.split()[0]} in {file.name}: {count} accesses at {loop.start:#x}")
    print(f"{spilling} of {loops} inner loops spill, in the kernels that have local memory")
    return 0 if loops and not spilling else 1


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    sys.exit(main(*sys.argv[1:]))
