"""CONVGRAD_TEST_EXAMPLES multiplies the number of random examples."""

import logging
import math
import os
import random
import subprocess
import sys
import zlib

import hypothesis
import pytest
import torch
from hypothesis import strategies

from convgrad import _core
from convgrad._arrays import libraries
from convgrad._arrays.torch import LIBRARY, PLAIN_TYPES
from support.tensors import GuardedAllocator

EXAMPLE_FACTOR = float(os.environ.get("CONVGRAD_TEST_EXAMPLES", "1"))

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers share the cores
    torch.set_num_threads(max(1, torch.get_num_threads() // int(os.environ["PYTEST_XDIST_WORKER_COUNT"])))


@pytest.fixture(autouse=True)
def torch_seed(request):
    """A test draws the same values, whichever tests its worker ran before."""
    torch.manual_seed(zlib.crc32(request.node.name.encode()))


@pytest.fixture
def fresh_backend(caplog):
    """Nothing is compiled yet, and `caplog` gets what the backend reports."""
    torch.compiler.reset()
    torch.manual_seed(0)
    caplog.set_level(logging.INFO, "convgrad.backend")


@pytest.fixture
def override():
    """cg_override, undone after the test."""
    names = set()

    def set_switch(name, value):
        names.add(name)
        _core.override(name, None if value is None else str(value))

    yield set_switch
    for name in names:
        _core.override(name, None)


@pytest.fixture
def target(request, override):
    if request.param.isa:
        override("isa", request.param.isa)
    return request.param


@pytest.fixture
def allocator(monkeypatch):
    guarded = GuardedAllocator()
    monkeypatch.setattr(LIBRARY, "empty", guarded)
    monkeypatch.setattr(libraries, "SMALL_SCRATCH", 0)
    _core.use_torch(dict.fromkeys(PLAIN_TYPES))  # C would allocate for these
    yield guarded
    _core.use_torch(PLAIN_TYPES)
    guarded.check()


@pytest.fixture
def rng(request):
    return random.Random(request.node.name)


@pytest.fixture
def examples(request, target, allocator):
    """A decorator that runs `check(rng)` on random examples. Running the same test again replays them.

    Hypothesis draws a seed, not each size: on a GPU every example compiles kernels, so there are few, and
    they should not be the simplest ones, which Hypothesis tries first.
    """

    def run(cpu, gpu):
        def decorate(check):
            @hypothesis.seed(zlib.crc32(request.node.name.encode()))
            @hypothesis.settings(
                max_examples=math.ceil((gpu if target.on_gpu else cpu) * EXAMPLE_FACTOR),
                phases=[hypothesis.Phase.generate],
                database=None,
                deadline=None,
                report_multiple_bugs=False,
                suppress_health_check=list(hypothesis.HealthCheck),
            )
            @hypothesis.given(strategies.integers(0, 2**32))
            def example(seed):
                check(random.Random(f"{request.node.name} {seed}"))
                allocator.check()

            example()

        return decorate

    return run


@pytest.fixture
def opacus_tables():
    """Opacus's gradient and norm samplers. What importing convgrad.opacus does to them is undone."""
    wrapper = pytest.importorskip("opacus").grad_sample.GradSampleModuleFastGradientClipping
    tables = [wrapper.GRAD_SAMPLERS, wrapper.NORM_SAMPLERS]
    before = [dict(table) for table in tables]
    yield tables
    for name in ("convgrad.opacus", "convgrad.nn._opacus"):
        sys.modules.pop(name, None)
    for table, entries in zip(tables, before, strict=True):
        table.clear()
        table.update(entries)


@pytest.fixture
def python():
    """Runs a program in a new interpreter, and returns what it prints."""

    def run(program, *args):
        done = subprocess.run(
            [sys.executable, "-c", program, *args], capture_output=True, text=True, timeout=300
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run
