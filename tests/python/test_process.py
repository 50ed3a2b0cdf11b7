"""The package as part of a process: imports, references, threads, fork and memory."""

import inspect
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import convgrad as cg
from support.layers import random_layer
from support.problems import PASSES, Problem
from support.targets import CPU_PLANNER, on

ROOT = Path(__file__).parents[2]


def test_import_loads_no_array_library(python):
    assert python("import sys, convgrad; print({'torch', 'numpy'} & set(sys.modules))") == "set()\n"


def test_version_is_the_headers():
    assert f'#define CG_VERSION "{cg.__version__}"' in (ROOT / "include/convgrad.h").read_text()


@pytest.mark.parametrize("name", [*PASSES, "conv_backward"])
def test_every_documented_parameter_is_accepted_with_its_default(name):
    x = np.ones((1, 1, 1))
    given = {"input": x, "weight": x, "grad_output": x, "input_size": x.shape, "weight_size": x.shape}
    parameters = inspect.signature(getattr(cg, name)).parameters
    result = getattr(cg, name)(**{key: given.get(key, each.default) for key, each in parameters.items()})
    assert all(each.item() == 1 for each in result)


def test_own_dlpack_declarations_match_the_real_header():
    include = f"-I{Path(torch.__file__).parent / 'include'}"
    source = Path(__file__).with_name("dlpack_layout.c")
    done = subprocess.run(
        [os.environ.get("CC", "cc"), "-fsyntax-only", include, source], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def test_calls_leak_no_references():
    x, w, out, scale, channels = (
        np.ones((2, 2, 4)),
        np.ones((2, 2, 1)),
        np.ones(2),
        np.ones((2, 1)),
        np.arange(2),
    )
    lazy, padding = cg.lazy(x, scale=scale, channels=channels), [(0, 0)]
    watched = (x, w, out, scale, channels, lazy, padding, padding[0])

    def calls():
        cg.conv_backward(lazy, w, lazy, padding=padding, out=(None, None, out), dtype=[None, "float32", None])
        cg.explain(cg.conv, lazy, w, out, padding=padding)
        cg.lazy(x, scale=scale).materialize()
        try:
            cg.conv_backward(lazy, w, lazy, out=(None, out, x))
        except ValueError:
            return
        raise AssertionError("the wrong call was accepted")

    calls()
    references, blocks = [sys.getrefcount(each) for each in watched], sys.getallocatedblocks()
    for _ in range(2000):
        calls()
    assert [sys.getrefcount(each) for each in watched] == references
    assert sys.getallocatedblocks() - blocks < 1000


def test_other_threads_run_during_a_call():
    """Only a thread that runs during the call can see a result that is begun but not finished."""
    x, w, out = np.ones((8, 16, 64, 64)), np.ones((16, 16, 3, 3)), np.zeros((8, 16, 62, 62))
    worker = threading.Thread(target=lambda: cg.conv(x, w, out=out, engine="reference"))
    worker.start()
    seen = set()
    while worker.is_alive():
        seen.add(int(np.count_nonzero(out[:, :, 0, 0])))
    assert seen - {0, 8 * 16}


@on(CPU_PLANNER)
def test_threads_give_the_serial_results(target, rng):
    problems = [Problem(rng, target, name, random_layer(rng), torch.float32) for name in PASSES * 4]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(Problem.run, problems * 5))
    for problem, result in zip(problems * 5, results, strict=True):
        problem.check(result)


FLUSH = """
import torch, convgrad as cg
torch.set_num_threads(4)
x, w = torch.full((16, 64, 96, 96), 1e-21), torch.full((64, 64, 1, 1), 1e-21)
assert cg.conv(x, w).all()
if torch.set_flush_denormal(True):
    results = [cg.conv(x, w) for _ in range(5)]
    torch.set_flush_denormal(False)
    assert not any(each.any() for each in results)
    assert (x * 1e-21).all()
"""


def test_workers_flush_subnormals_as_the_caller_does_and_only_during_the_call(python):
    python(FLUSH)


FORK = """
import os, signal, numpy as np, convgrad as cg
x = np.ones((8, 32, 32, 32), np.float32)
right = lambda: (cg.conv_weight(x, (32, 32, 1, 1), x) == 8 * 32 * 32).all()
assert right()
child = os.fork()
signal.alarm(60)
assert right()
if child:
    print(os.waitpid(child, 0)[1])
"""


def test_calls_work_on_both_sides_of_a_fork(python):
    assert python(FORK) == "0\n"


LOADER = """
import signal, threading, torch, convgrad as cg
signal.alarm(120)
torch.set_num_threads(2)
x = torch.ones(8, 32, 32, 32)

def right(length):
    part = x[..., :length]
    dw = cg.conv_weight(part, (32, 32, 1, 1), part)
    return bool((dw == 8 * 32 * length).all() and (cg.batch_norm_statistics(part)[0] == 1).all())

class Lengths(torch.utils.data.Dataset):
    __len__, __getitem__ = lambda _: 8, lambda _, index: right(index + 1)

def keep_busy():
    while not done.is_set():
        outcomes.append(right(32))

done, outcomes = threading.Event(), [right(32)]
other = threading.Thread(target=keep_busy)
other.start()
for _ in range(2):
    loader = torch.utils.data.DataLoader(Lengths(), None, num_workers=2, multiprocessing_context="fork")
    outcomes.extend(list(loader))
done.set()
other.join()
assert all(outcomes)
"""


def test_data_loader_workers_forked_during_another_threads_call(python):
    python(LOADER)


MANY_LENGTHS = """
import resource, numpy as np, convgrad as cg
x, w = np.zeros(256 * 5010, np.float32), np.zeros((256, 256, 7), np.float32)
resident = lambda: int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()
for length in range(7, 5007):
    signal = x[: 256 * length].reshape(1, 256, length)
    cg.explain(cg.conv, signal, w, padding=3)
    cg.explain(cg.conv_backward, signal, w, signal, padding=3)
    if length == 1000:
        before = resident()
print(resident() - before)
"""


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="needs Linux's account of memory")
def test_plans_for_many_lengths_take_bounded_memory(python):
    assert int(python(MANY_LENGTHS)) < 2 * 2**20


WRONG_ISA = """
import os, warnings, numpy as np
os.environ.update(CONVGRAD_ISA="avx-2", CONVGRAD_VARIANT="")
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    import convgrad as cg
    x = np.ones((2, 2, 2))
    assert cg.conv_bias(x).tolist() == [4, 4]
    assert cg.batch_norm_statistics(x)[0].tolist() == [1, 1]
    assert cg.lazy(x).materialize().all()
    assert cg._core.engine_probe("cpu") is None
print(*(each.message for each in caught))
"""


def test_a_misspelt_switch_is_ignored_with_one_warning(python):
    reason = 'isa is "avx-2", but must be "portable", "avx2" or "avx512"'
    assert python(WRONG_ISA) == f"CONVGRAD_ISA is ignored: {reason}\n"


def test_a_switch_may_be_set_between_the_import_and_the_first_call(python):
    program = (
        "import os, convgrad; os.environ['CONVGRAD_ISA'] = 'portable'; print(convgrad._core.query('isa'))"
    )
    assert python(program) == "portable\n"
