"""Tables of cases that are too slow to build in each run."""

import itertools

import pytest


def sampled(*axes, always):
    """Every combination. Those that are not in `always` run only with `pytest --thorough`."""
    return [
        pytest.param(*case, marks=() if case in always else pytest.mark.thorough)
        for case in itertools.product(*axes)
    ]
