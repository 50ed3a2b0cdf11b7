import os

import pytest
import torch

# Inductor then neither probes the CPU's vector units nor compiles their headers, in any process.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no GPU")
