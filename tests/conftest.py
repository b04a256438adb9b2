import pytest

import pagedcl


@pytest.fixture(scope="session")
def device():
    """The default device. Without a driver this fails, rather than skipping."""
    return pagedcl.get_device()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not pagedcl.get_device().caps.is_gpu:
        pytest.skip("needs a real GPU")
