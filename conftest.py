import pytest

from tests.models.claims import claims_in
from tests.models.examples import RAN


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="also run the cases that are marked thorough")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("thorough"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("thorough")])
        items[:] = [item for item in items if not item.get_closest_marker("thorough")]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A test that takes an example from the docs, or a sample, has to run it."""
    result = yield
    assert claims_in(item.path).get(item.originalname, set()) - RAN == set()
    return result
