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
