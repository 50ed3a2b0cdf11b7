from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def build():
    """The build folder that the package under test lies in."""
    import convgrad

    folder = Path(convgrad.__file__).parents[2]
    if not (folder / "CMakeCache.txt").exists():
        pytest.skip("convgrad is not imported from a build folder")
    return folder


@pytest.fixture
def emulated(build, tmp_path):
    emulator = build / "tests/emulator/libemulator.so"
    if not emulator.exists():
        pytest.skip("the emulator is not built")
    return {
        "CONVGRAD_CUDA_DRIVER": emulator,
        "CONVGRAD_NVRTC": emulator,
        "CONVGRAD_CACHE_DIR": tmp_path / "new",
    }
