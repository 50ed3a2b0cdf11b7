"""Python's side of a GPU call. The emulator's memory is the host's, so NumPy's arrays can pose as a GPU's."""

import sys

from commands import run

POSE = """
import ctypes, warnings, numpy as np, convgrad as cg
from convgrad._numpy import LIBRARY

address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)

def on_gpu(array):
    capsule = array.__dlpack__()
    ctypes.c_int32.from_address(address(capsule, b"dltensor") + 8).value = 2  # kDLCUDA
    return capsule

LIBRARY.capsule = on_gpu
x = np.ones((2, 3, 4), np.float32)
"""

WARNINGS = """
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for _ in range(2):
        assert cg.conv_bias(x).tolist() == [8] * 3
for each in caught:
    print(each.category.__name__, each.message)
"""

CTRL_C = """
def queued(like):
    told.append(like)
    if len(told) == 1:
        raise KeyboardInterrupt

LIBRARY.queued = queued
for call in cg.conv_bias, cg.batch_norm_statistics, lambda x: cg.lazy(x).materialize():
    told = []
    try:
        call(x)
    except KeyboardInterrupt:
        print(len(told))
"""


def test_a_cache_that_is_refused_warns_once(emulated):
    assert run(sys.executable, "-c", POSE + WARNINGS, **emulated) == ""
    emulated["CONVGRAD_CACHE_DIR"].chmod(0o775)
    (line,) = run(sys.executable, "-c", POSE + WARNINGS, **emulated).splitlines()
    assert line.startswith("PerformanceWarning")
    assert str(emulated["CONVGRAD_CACHE_DIR"]) in line
    assert "set CONVGRAD_CACHE_DIR" in line


def test_ctrl_c_while_a_library_waits_for_the_gpu_is_raised_after_the_wait(emulated):
    assert run(sys.executable, "-c", POSE + CTRL_C, **emulated) == "2\n" * 3
