"""The attention library inside another engine: with its tensors, its block tables and its queue."""

import gc
import weakref

import numpy as np
import pyopencl as cl
import pyopencl.array
import pytest

import pagedcl
from pagedcl.cl_kernels.checks import paged_step
from tests.single_layer.attention_reference import PagedStep, assert_rows_close, random_tensor

MIXED = [(300, 1), (0, 21), (5, 0), (0, 0), (130, 18)]


class Tensor:
    """A library of which nothing but DLPack is known. tests/models has torch."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __array_namespace__(self):
        return Tensor

    @staticmethod
    def from_dlpack(other):
        return Tensor(np.from_dlpack(other))


@pytest.fixture(scope="module")
def step():
    return PagedStep(MIXED, 2, 1, 16, 16)


def table_of(step, unused):
    *_, blocks, begins = step.description
    table = np.full((len(step.lengths), 25), unused)
    for row, own in zip(table, np.split(blocks, begins[1:-1]), strict=True):
        row[: len(own)] = own
    return table


def test_dlpack_tensors_with_an_axis_of_heads_come_back_alike(step):
    attention, (expected, expected_lse) = step.attention, step.run()
    plan = attention.plan(*(Tensor(np.array(each)) for each in step.description))
    query, key, value = (Tensor(each.reshape(40, -1, 16)) for each in (step.query, *step.tokens(step.new)))
    out, lse = attention.run(plan, query, key, value, step.cache, return_lse=True)
    np.testing.assert_array_equal(out.array, expected.reshape(40, 2, 16), strict=True)
    np.testing.assert_array_equal(lse.array, expected_lse)

    given = Tensor(np.zeros((2, 40, 16), np.float16).swapaxes(0, 1))
    assert attention.run(plan, step.query, None, None, step.cache, out=given) is given
    np.testing.assert_array_equal(given.array, out.array)
    np.testing.assert_array_equal(pagedcl.merge_states(out, lse, out, lse)[0].array, out.array)


def test_dlpack_tensors_in_sdpa():
    tensor, mask = random_tensor(np.random.default_rng(0), (1, 4, 19, 16), "f16"), np.tri(19, dtype=bool).T
    arguments = tensor, tensor[:, :2], tensor[:, 2:], mask
    np.testing.assert_array_equal(pagedcl.sdpa(*map(Tensor, arguments)).array, pagedcl.sdpa(*arguments))


def test_a_tensor_that_cannot_be_shared_or_has_other_heads_is_refused(step):
    plan = step.attention.plan(*step.description)
    with pytest.raises(pagedcl.InputError, match="query must be a plain tensor on the host"):
        step.attention.run(plan, Tensor(step.query.astype(">f2")), None, None, step.cache)
    with pytest.raises(pagedcl.InputError, match=r"query must have shape \(40, 2, 16\)"):
        step.attention.run(plan, step.query.reshape(40, 4, 8), None, None, step.cache)
    by_head = pyopencl.array.zeros(step.attention.queue, (2, 40, 16), np.float16).transpose((1, 0, 2))
    with pytest.raises(pagedcl.InputError, match="last two axes of query"):
        step.attention.run(plan, by_head, None, None, step.cache)


@pytest.mark.parametrize("unused", [-1, 2**40])
def test_a_table_of_blocks_with_unused_entries(step, unused):
    past, begins, *_ = step.description
    table, expected = table_of(step, unused), step.run()[0]
    table[2] = unused  # it has no new tokens
    for rest in [(table,), (table.tolist(),), (table[::-1], [4, 3, 2, 1, 0])]:
        np.testing.assert_array_equal(step.run(step.attention.plan(past, begins, *rest))[0], expected)


def test_a_table_may_leave_out_the_blocks_behind_the_window():
    step = PagedStep([(300, 1), (46, 18)], 2, 1, 16, 16, sliding_window=16)
    table = table_of(step, -1)
    table[0, :17] = table[1, :1] = -1
    step.check(step.attention.plan(*step.description[:2], table))
    table[1, 1] = -1
    with pytest.raises(pagedcl.InputError, match="block_indices holds -1"):
        step.attention.plan(*step.description[:2], table)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ([[0, 1]], "2 sequences need as many rows"),
        ([[0], [1]], "sequence 1 has too few"),
        ([[0.5]] * 2, "integers"),
    ],
)
def test_tables_that_do_not_fit(step, table, message):
    with pytest.raises(pagedcl.InputError, match=message):
        step.attention.plan([0, 16], [0, 1, 2], table)


def test_the_callers_queue_and_buffers(device, step):
    context = cl.Context([device.queue.device])
    queue = cl.CommandQueue(context)
    theirs = pagedcl.get_device(queue)
    assert (theirs.queue, theirs.context, theirs.backend) == (queue, context, device.backend)
    assert pagedcl.get_device(queue) is theirs
    assert pagedcl.get_device(theirs, "portable").queue == queue

    guest = paged_step.PagedStep(theirs, MIXED, 2, 1, 16, 16)
    attention, plan = guest.attention, guest.attention.plan(*guest.description)
    stacked = pyopencl.array.to_device(
        queue, np.hstack([guest.query, *guest.tokens(guest.new)]).reshape(40, 4, 16)
    )
    out = attention.run(plan, stacked[:, :2], stacked[:, 2:3], stacked[:, 3:], guest.cache)
    assert out.queue == queue
    assert_rows_close(out.get(), guest.exact()[0], 1e-2)

    with pytest.raises(pagedcl.InputError, match="the cache must come from"):
        attention.run(plan, guest.query, None, None, step.cache)
    with pytest.raises(pagedcl.InputError, match="one device and queue"):
        attention.plan([], [0], pagedcl.BlockTable(1, 1))


def test_a_queue_is_not_kept_and_must_run_in_order(device):
    opened = weakref.ref(pagedcl.get_device(cl.CommandQueue(device.context)))
    gc.collect()
    assert opened() is None
    unordered = cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
    with pytest.raises(pagedcl.DeviceError, match="in order"):
        pagedcl.get_device(cl.CommandQueue(device.context, properties=unordered))
