"""Parameters that force each engine in turn."""

import pytest

from support.problems import Target

REFERENCE, CPU, PORTABLE = Target("cpu", "reference"), Target("cpu", "cpu"), Target("cpu", "cpu", "portable")
CUDA, CUDNN = Target("cuda", "cuda"), Target("cuda", "cudnn")
CPU_PLANNER, GPU_PLANNER = Target("cpu", None), Target("cuda", None)


def on(*targets):
    """Runs a test for each target, which it takes as the fixture `target`."""
    params = [pytest.param(each, id=str(each), marks=[pytest.mark.gpu] * each.on_gpu) for each in targets]
    return pytest.mark.parametrize("target", params, indirect=True)


every_engine = on(REFERENCE, CPU, CUDA, CUDNN)
every_device = on(CPU_PLANNER, GPU_PLANNER)
