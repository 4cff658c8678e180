import os
from pathlib import Path

import pytest

import quasisum as qs

SHARED_DIRECTORY = Path(__file__).resolve().parents[2] / "shared"


@pytest.fixture(scope="session")
def shared():
    """Return a function from a relative name to a data file in `SHARED_DIRECTORY`."""

    def get_path(name):
        path = SHARED_DIRECTORY / name
        if not path.exists():
            reason = f"../shared/{name} is absent"
            if os.environ.get("CI") == "true":
                pytest.fail(reason)
            pytest.skip(reason)
        return path

    return get_path


@pytest.fixture(params=qs.simd.available())
def simd_level(request):
    """Run the test once at each SIMD level that this CPU supports."""
    with qs.simd.forced(request.param):
        yield request.param
