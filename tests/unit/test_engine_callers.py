"""No caller of an `LLM` can fail or stall another."""

import gc
import sys
import threading
from unittest import mock

import pytest

import pagedcl
from pagedcl.engine.request import Request
from tests.unit.fake_decoder import fake_llm, solo
from tests.unit.test_engine import answers, is_idle, prompt


def test_a_listener_that_raises_ends_only_its_own_request(caplog):
    llm, _ = fake_llm()
    heard = []
    [broken] = llm.submit(prompt(3, 1), lambda delta: 1 / 0, max_new_tokens=50)
    [sound] = llm.submit(prompt(3, 2), heard.append, max_new_tokens=5)
    assert answers(llm, prompt(4), 9) == [solo(prompt(4), 9)]
    assert [delta.token_ids[0] for delta in heard] == sound.completion.token_ids == solo(prompt(3, 2), 5)
    assert broken.completion.finish_reason == "error"
    assert isinstance(broken.completion.error.__cause__, ZeroDivisionError)
    assert caplog.text.count("a listener failed") == 1
    assert is_idle(llm)


@pytest.mark.parametrize("finalizer", ["stream", "cancel"])
def test_a_finalizer_at_any_line_of_a_step_spares_the_other_requests(finalizer):
    llm, _ = fake_llm(block_size=4, num_blocks=8)
    for lines in range(1, 700, 9):
        if finalizer == "stream":
            half_read = llm.stream(prompt(6, 1), 20)
            next(half_read)
            finalize = half_read.close  # what the garbage collector does
        else:
            [unwanted] = llm.submit(prompt(6, 1), max_new_tokens=20)
            finalize = lambda request=unwanted: llm.cancel(request)  # noqa: E731

        def collect(frame, event, argument, finalize=finalize):
            nonlocal lines
            lines -= event == "line"
            if lines == 0 and event == "line":
                finalize()
            return collect if frame.f_globals["__name__"].startswith("pagedcl.engine.") else None

        [request] = llm.submit(prompt(7), max_new_tokens=6)
        tracer = sys.gettrace()
        sys.settrace(collect)
        try:
            while not request.finished:
                llm.step()
        finally:
            sys.settrace(tracer)
        assert request.completion.token_ids == solo(prompt(7), 6)
        assert lines < 0 and is_idle(llm)


def test_a_stream_that_another_thread_collects_does_not_wait_for_the_step():
    llm, decoder = fake_llm()
    streams = [llm.stream(prompt(3, 1), 500)]
    next(streams[0])
    run = decoder.run

    def collect_meanwhile(prepared):
        collector = threading.Thread(target=lambda: (streams.clear(), gc.collect(0)), daemon=True)
        collector.start()
        collector.join(5)
        assert not collector.is_alive()
        return run(prepared)

    decoder.run = collect_meanwhile
    assert answers(llm, prompt(4), 3) == [solo(prompt(4), 3)]
    assert is_idle(llm)


def test_a_thread_that_generates_lets_another_join_and_leave():
    llm, _ = fake_llm(num_blocks=4096)
    stream, started, enough = llm.stream(prompt(3), 3000), threading.Event(), threading.Event()

    def generate():
        for _ in stream:
            started.set()
            if enough.is_set():
                break

    thread = threading.Thread(target=generate)
    thread.start()
    started.wait()
    before = llm.stats()["steps"]
    assert answers(llm, prompt(4), 5) == [solo(prompt(4), 5)]
    steps = llm.stats()["steps"] - before
    enough.set()
    thread.join()
    assert steps < 500


def test_logits_that_are_not_finite_end_only_their_request():
    llm, decoder = fake_llm()
    logits = decoder.logits
    decoder.logits = lambda tokens: logits(tokens) * (float("nan") if tokens[0] == 1 else 1)
    [broken] = llm.submit([1, 2])
    assert answers(llm, [2, 3], 4) == [solo([2, 3], 4)]
    assert isinstance(broken.completion.error, pagedcl.ModelError)


@pytest.mark.parametrize("order", [iter, reversed])
def test_cancelling_compares_a_request_with_few_others(order):
    llm, _ = fake_llm()
    requests = [request for _ in range(100) for request in llm.submit([1, 2], n=3)]
    with mock.patch.object(Request, "__eq__", autospec=True, side_effect=lambda a, b: a is b) as compare:
        for request in order(requests):
            llm.cancel(request)
    assert compare.call_count <= len(requests)
    assert is_idle(llm)


def test_the_samples_of_a_long_prompt_share_it():
    llm, _ = fake_llm(num_blocks=4096)
    samples = llm.submit(prompt(60_000), n=200, repetition_penalty=1.1)
    assert len({id(each.prompt) for each in samples}) == len({id(each.seen) for each in samples}) == 1
