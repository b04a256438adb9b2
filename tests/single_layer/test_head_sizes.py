"""Both attention kernels against float64, with independent K and V head sizes, on each back end.

Every case has rows for the narrow and for the wide kernel, and sequences that are split among workers.
"""

import pytest

from tests.single_layer.attention_reference import PagedStep, check_sdpa, each_backend

HEAD_SIZES = [(128, 128), (192, 128), (64, 128), (128, 32), (32, 256), (80, 96), (112, 64)]
each_size = pytest.mark.parametrize(("k_size", "v_size"), HEAD_SIZES)
DECODE, PREFILL, OVER_CACHED_PAGES = (599, 1), (0, 35), (150, 19)


@each_backend
@each_size
def test_paged_attention(k_size, v_size, backend):
    lengths = [DECODE, PREFILL, OVER_CACHED_PAGES, (16, 1)]
    PagedStep(lengths, 4, 2, k_size, v_size, backend=backend, workers=5).check()


@each_backend
@pytest.mark.parametrize(("k_size", "v_size"), [(192, 128), (32, 256), (80, 96)])
def test_sdpa_opt(k_size, v_size, backend):
    """It shares all but its addresses with paged attention, so fewer sizes will do."""
    check_sdpa(1, 4, 2, 1, 600, k_size, v_size, backend=backend, workers=5)
    check_sdpa(2, 2, 1, 35, 35, k_size, v_size, backend=backend, causal=True)


@each_size
def test_f32(k_size, v_size):
    PagedStep([DECODE, PREFILL, OVER_CACHED_PAGES], 4, 2, k_size, v_size, "f32", workers=5).check()
    check_sdpa(1, 4, 2, 1, 600, k_size, v_size, "f32", workers=5)
    check_sdpa(2, 2, 1, 35, 70, k_size, v_size, "f32")


@each_backend
def test_a_split_prefill(backend):
    step = PagedStep([(2000, 20)], 4, 2, 64, 128, backend=backend, workers=12)
    plan = step.attention.plan(*step.description)
    assert (plan.items()["parts"] > 1).any()
    step.check(plan)


@pytest.mark.parametrize(("k_size", "v_size"), [(1, 1), (3, 576), (576, 5), (576, 576)])
def test_the_limits(k_size, v_size):
    PagedStep([(70, 1), (9, 20)], 2, 1, k_size, v_size, workers=3).check()
    check_sdpa(1, 2, 1, 20, 40, k_size, v_size)
