import pytest

from tests.models.claims import claims_in
from tests.models.examples import RAN


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A test that takes an example from the docs, or a sample, has to run it."""
    result = yield
    assert claims_in(item.path).get(item.originalname, set()) - RAN == set()
    return result
