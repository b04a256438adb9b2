"""Scheduling, options and failures of `LLM`, on a decoder that exposes any slip in the bookkeeping."""

import gc
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pyopencl as cl
import pytest

import pagedcl
from pagedcl.loading import ModelSource
from tests.unit.engine_machine import check_engine
from tests.unit.fake_decoder import VOCABULARY, fake_llm, logits_after, solo


def prompt(length, seed=0):
    return np.random.default_rng(seed).integers(VOCABULARY, size=length).tolist()


def answers(llm, prompts, count, **options):
    return [done.token_ids for done in llm.generate(prompts, count, **options)]


def is_idle(llm):
    stats = llm.stats()
    is_free = (stats["free_blocks"], stats["free_slots"]) == (stats["num_blocks"], stats["num_slots"])
    return is_free and stats["running"] == stats["waiting"] == 0


@pytest.mark.parametrize(
    "settings",
    [
        {"num_blocks": 5, "max_batched_tokens": 6},
        {"num_blocks": 4, "max_sequences": 2, "prefix_caching": False},
        {"num_blocks": 3, "windows": (6,), "max_batched_tokens": 5},
        {"num_blocks": 4, "windows": (3, 3, 0, 6), "max_batched_tokens": 5},
        {"num_blocks": 3, "windows": (1, 7), "max_batched_tokens": 9},
        {"num_blocks": 6, "bytes_per_slot": 1, "num_slots": 2, "max_batched_tokens": 6},
        {"num_blocks": 5, "bytes_per_slot": 1, "num_slots": 7, "windows": (3, 0)},
    ],
)
def test_every_request_gets_its_solo_result(settings):
    llm, _ = fake_llm(block_size=4, **settings)
    check_engine(llm, fake_llm(windows=settings.get("windows", (0,)), prefix_caching=False)[0], examples=30)
    assert llm.stats()["preemptions"] > 0


def test_a_long_prompt_is_chunked_among_decodes_with_logits_only_at_its_end():
    llm, decoder = fake_llm(max_batched_tokens=8)
    prompts = [prompt(2), prompt(40, 1)]
    assert answers(llm, prompts, 9) == [solo(each, 9) for each in prompts]
    assert decoder.steps[1].subsequence_begins == [0, 1, 8]
    assert max(step.num_tokens for step in decoder.steps) == 8
    assert sum(len(step.logit_rows) for step in decoder.steps) == 18


def test_a_step_is_enqueued_before_the_last_token_is_read():
    llm, decoder = fake_llm()
    llm.generate([1, 2], 3)
    assert [step.tokens["input_ids"] for step in decoder.steps] == [[1, 2], [0], [0]]  # placeholders


def test_a_cached_prefix_is_not_computed_again_until_it_is_evicted():
    llm, _ = fake_llm(num_blocks=4)
    llm.generate(prompt(32), 1)
    for tokens, cached in (prompt(40), 32), (prompt(32), 16), (prompt(64, 1), 0), (prompt(40), 0):
        before = llm.stats()["computed_tokens"]
        [done] = llm.generate(tokens, 1)
        assert (done.token_ids, done.cached_tokens) == (solo(tokens, 1), cached)
        assert llm.stats()["computed_tokens"] - before == len(tokens) - cached


def test_only_requests_with_one_salt_share_a_prefix():
    llm, _ = fake_llm()
    salts = [None, "a", "b", "", "None", "a", None, "\ud800"]
    cached = [llm.generate(prompt(17), 1, cache_salt=salt)[0].cached_tokens for salt in salts]
    assert cached == [0, 0, 0, 0, 0, 16, 16, 0]


def test_a_prefix_is_reused_once_only_its_last_window_is_left():
    llm, _ = fake_llm(block_size=4, windows=(8, 8, 8, 0), num_blocks=9, max_batched_tokens=4)
    assert llm.max_prompt_tokens == 4 * (36 - 3 * 3)
    llm.generate(prompt(64), 1)  # four times 16 blocks went through a pool of 36
    for length, cached in (70, 64), (20, 0):
        [done] = llm.generate(prompt(length), 5)
        assert (done.token_ids, done.cached_tokens) == (solo(prompt(length), 5), cached)


def test_samples_share_their_prompt_and_differ():
    llm, _ = fake_llm(prefix_caching=False)
    samples = llm.generate(prompt(40), 6, temperature=2, seed=0, n=3)
    assert [done.sample for done in samples] == [0, 1, 2]
    assert len({tuple(done.token_ids) for done in samples}) == 3
    assert llm.stats()["computed_tokens"] == 39 + 3 * 6
    assert answers(llm, [prompt(40)] * 2, 6, temperature=2, seed=0) == [samples[0].token_ids] * 2
    assert len({tuple(each) for each in answers(llm, [prompt(40)] * 2, 20, temperature=9)}) == 2


def test_a_fork_with_another_seed_parts_from_its_parent():
    llm, _ = fake_llm()
    [parent] = llm.submit(prompt(5), max_new_tokens=20, temperature=9, seed=0)
    for _ in range(4):
        llm.step()
    child = llm.fork(parent, seed=1)
    while llm.step():
        pass
    assert child.completion.token_ids[:4] == parent.completion.token_ids[:4]
    assert child.completion.token_ids[4:] != parent.completion.token_ids[4:]
    with pytest.raises(pagedcl.InputError, match="unfinished"):
        llm.fork(parent)


def test_cancel_under_pressure():
    llm, _ = fake_llm(num_blocks=4)
    requests = [llm.submit(prompt(16, seed), max_new_tokens=32)[0] for seed in range(3)]
    for _ in range(10):
        llm.step()
    llm.cancel(requests[1])
    while llm.step():
        pass
    assert [request.completion.finish_reason for request in requests] == ["length", "cancelled", "length"]
    assert [requests[seed].completion.token_ids for seed in (0, 2)] == [
        solo(prompt(16, s), 32) for s in (0, 2)
    ]
    assert is_idle(llm)


def test_a_prompt_that_can_never_fit_is_refused_and_the_others_go_on():
    llm, _ = fake_llm(num_blocks=2)
    [running] = llm.submit(prompt(3), max_new_tokens=5)
    llm.step()
    with pytest.raises(pagedcl.CapacityError, match=r"prompt 2 of 2: .*33 tokens.* 32"):
        llm.generate([prompt(4), prompt(33)])
    assert llm.stats()["waiting"] == 0
    [done] = llm.generate(prompt(30), 100)
    assert (done.token_ids, done.finish_reason) == (solo(prompt(30), 3), "length")
    assert running.completion.token_ids == solo(prompt(3), 5)


def test_the_context_limit_comes_from_the_config():
    llm, _ = fake_llm(source=ModelSource(None, {"max_position_embeddings": 10}))
    assert answers(llm, prompt(8), 100) == [solo(prompt(8), 3)]
    with pytest.raises(pagedcl.CapacityError, match="context is 10"):
        llm.generate(prompt(11))


def test_a_window_lets_a_long_sequence_through_a_small_cache():
    llm, _ = fake_llm(windows=(17,), num_blocks=2)
    assert answers(llm, prompt(100), 50) == [solo(prompt(100), 50, window=17)]
    with pytest.raises(pagedcl.CapacityError):
        fake_llm(windows=(18,), num_blocks=2)[0].generate(prompt(100))


def test_steps_shrink_far_into_a_sequence_on_a_device_with_a_watchdog():
    with mock.patch("pagedcl.engine.llm.tokens_per_step", return_value=1024):
        llm, decoder = fake_llm(windows=(4,), num_blocks=128, max_batched_tokens=1024)
    assert answers(llm, prompt(70_000), 1) == [solo(prompt(70_000), 1, window=4)]
    sizes = {step.past_lens[0] // 32_768: step.num_tokens for step in decoder.steps[:-1]}
    assert sizes == {0: 1024, 1: 512, 2: 342}


def test_the_end_token_stops_a_request_unless_it_is_ignored():
    expected = solo(prompt(5), 12)
    llm, _ = fake_llm(source=ModelSource(None, generation_config={"eos_token_id": [expected[3], 999]}))
    [done] = llm.generate(prompt(5), 12)
    assert (done.token_ids, done.finish_reason) == (expected[: expected.index(expected[3]) + 1], "stop")
    assert answers(llm, prompt(5), 12, ignore_eos=True) == [expected]
    assert is_idle(llm)


def test_defaults_come_from_the_generation_config():
    config = {"do_sample": True, "temperature": 5.0, "top_k": 20, "max_new_tokens": 9}
    llm, _ = fake_llm(source=ModelSource(None, generation_config=config))
    assert answers(llm, [1], None, seed=3) == answers(fake_llm()[0], [1], 9, temperature=5, top_k=20, seed=3)
    assert answers(llm, [1], None, temperature=0) == [solo([1], 9)]
    llm, _ = fake_llm(source=ModelSource(None, generation_config={**config, "do_sample": False}))
    assert answers(llm, [1], None) == [solo([1], 9)]


def test_penalties_and_log_probabilities():
    tokens = prompt(10)
    options = {"repetition_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": 0.2, "logprobs": 2}
    _, done = fake_llm()[0].generate([prompt(3, 1), tokens], 40, **options)
    for token, reported in zip(done.token_ids, done.logprobs, strict=True):
        logits = logits_after(tokens).astype(np.float64)
        logits[tokens] = np.where(logits > 0, logits / 1.3, logits * 1.3)[tokens]
        times = np.bincount(np.array(tokens[10:], int), minlength=VOCABULARY)
        logits -= 0.4 * (times > 0) + 0.2 * times
        logits -= np.log(np.exp(logits).sum())
        assert (token, reported.chosen) == (logits.argmax(), pytest.approx(logits.max(), abs=1e-5))
        assert reported.top == pytest.approx({top: logits[top] for top in np.argsort(-logits)[:2]}, abs=1e-5)
        tokens.append(token)


def test_a_stream_gives_each_token_and_cancels_the_rest_when_closed():
    llm, _ = fake_llm()
    deltas = [delta for delta in llm.stream([prompt(3), prompt(4)], 5) if delta.index == 1]
    assert [delta.token_ids for delta in deltas] == [[token] for token in solo(prompt(4), 5)]
    assert [delta.finish_reason for delta in deltas] == [None] * 4 + ["length"]
    stream = llm.stream([prompt(3), prompt(4)], 500)
    next(stream)
    stream.close()
    assert is_idle(llm)


def test_threads_share_one_llm():
    llm, _ = fake_llm(num_blocks=6)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda seed: answers(llm, prompt(20, seed), 20), range(8)))
    assert results == [[solo(prompt(20, seed), 20)] for seed in range(8)]


def test_forms_of_prompts():
    llm, _ = fake_llm()
    for prompts in [1, 2], [[1, 2]], np.array([1, 2]), np.array([[1, 2]]), iter([(np.int8(1), 2)]):
        assert answers(llm, prompts, 2) == [solo([1, 2], 2)]
    assert llm.generate([]) == []
    assert [(done.token_ids, done.finish_reason) for done in llm.generate([1], 0, n=2)] == [
        ([], "length")
    ] * 2


@pytest.mark.parametrize(
    ("prompts", "options", "cause"),
    [
        ([[1], []], {}, "prompt 2 of 2: the prompt is empty"),
        ([[VOCABULARY]], {}, "outside the model's vocabulary"),
        ([[-1]], {}, "outside the model's vocabulary"),
        ([[1.5]], {}, "holds a float"),
        ([[True]], {}, "holds a bool"),
        (None, {}, "not NoneType"),
        (b"ab", {}, "not bytes"),
        ("text", {}, "no tokenizer"),
        ([1], {"stop": "x"}, "need a tokenizer"),
        ([1], {"stop": [""]}, "none empty"),
        ([1], {"max_new_tokens": -1}, "max_new_tokens"),
        ([1], {"max_new_tokens": 2.5}, "whole number"),
        ([1], {"temperature": float("nan")}, "temperature"),
        ([1], {"top_p": 1.1}, "top_p must be a number from 0 to 1"),
        ([1], {"seed": "1"}, "seed"),
        ([1], {"n": 0}, "n must"),
        ([1], {"logprobs": 21}, "logprobs"),
        ([1], {"beams": 2}, "unknown option 'beams'"),
    ],
)
def test_bad_requests_are_refused_before_any_step(prompts, options, cause):
    llm, decoder = fake_llm()
    for call in llm.generate, llm.stream:
        with pytest.raises(pagedcl.InputError, match=cause):
            call(prompts, **options)
    assert is_idle(llm) and not decoder.steps


def test_slips_in_stepping_by_hand_are_refused():
    llm, _ = fake_llm()
    with pytest.raises(pagedcl.InputError, match="listener"):
        llm.submit([1], 8)  # as if it were generate's max_new_tokens
    assert is_idle(llm)
    samples = llm.submit([1])
    for call in llm.cancel, llm.fork:
        with pytest.raises(pagedcl.InputError, match=r"one (unfinished )?request"):
            call(samples)


def test_the_cache_budget():
    assert fake_llm(num_blocks=None, cache_bytes="10.5 KiB")[0].stats()["cache_bytes"] == 10 * 1024
    assert fake_llm(num_blocks=None, cache_bytes="10kB")[0].stats()["num_blocks"] == 9
    for settings, error, cause in [
        ({"num_blocks": 2**40}, pagedcl.CapacityError, r"too little for weights .* cache of 1048576.0 GiB"),
        ({"num_blocks": None, "cache_bytes": 1000}, pagedcl.CapacityError, "one block of 1,024"),
        ({"num_blocks": None, "cache_bytes": "much"}, pagedcl.InputError, "a size such as"),
        ({"cache_bytes": 5000}, pagedcl.InputError, "not both"),
        ({"config": {"OCL_PAGED_ATTENTION": False}}, pagedcl.InputError, "needs a paged cache"),
        ({"num_blocks": 0}, pagedcl.InputError, "num_blocks"),
    ]:
        with pytest.raises(error, match=cause):
            fake_llm(**settings)


def test_ctrl_c_at_any_line_of_a_step_spares_or_reports_each_request():
    llm, _ = fake_llm(block_size=4, num_blocks=6)
    prompts = [prompt(7), prompt(4, 1)]
    spared = 0
    stepping = (
        "pagedcl.cache.",
        "pagedcl.runtime.",
        *(f"pagedcl.engine.{name}" for name in ("pipeline", "request", "scheduler")),
    )
    for lines in range(1, 1280, 10):
        requests = [request for each in prompts for request in llm.submit(each, max_new_tokens=4, n=2)]
        llm.step()
        llm.step()

        def interrupt(frame, event, argument):
            nonlocal lines
            if not frame.f_globals["__name__"].startswith(stepping):
                return None
            lines -= event == "line" and frame.f_code.co_name not in ("step", "_guarded")
            if lines == 0:
                raise KeyboardInterrupt
            return interrupt

        tracer = sys.gettrace()
        with pytest.raises(KeyboardInterrupt):
            sys.settrace(interrupt)
            try:
                while llm.step():
                    pass
            finally:
                sys.settrace(tracer)
        while llm.step():
            pass
        for index, request in enumerate(requests):
            if request.completion.finish_reason != "error":
                assert request.completion.token_ids == solo(prompts[index // 2], 4)
                spared += 1
        assert is_idle(llm)
    assert spared > 400


def test_a_failed_step_ends_its_requests_and_the_next_one_works():
    llm, decoder = fake_llm()
    with (
        mock.patch.object(decoder, "run", side_effect=cl.RuntimeError("out of resources")),
        pytest.raises(pagedcl.DeviceError, match="out of resources"),
    ):
        llm.generate(prompt(20), 5)
    assert answers(llm, prompt(20), 5) == [solo(prompt(20), 5)]
    assert is_idle(llm)


def test_a_lost_device_is_reported_from_then_on():
    llm, decoder = fake_llm()
    decoder.device = mock.Mock(**{"queue.finish.side_effect": cl.RuntimeError("reset")})
    decoder.run = mock.Mock(side_effect=cl.RuntimeError("reset"))
    for _ in range(2):
        with pytest.raises(pagedcl.DeviceError, match="device was lost"):
            llm.generate([1])
    assert decoder.run.call_count == 1


def test_logits_that_are_not_finite_are_an_error():
    llm, decoder = fake_llm()
    decoder.logits = lambda tokens: np.full(VOCABULARY, np.nan)
    with pytest.raises(pagedcl.ModelError, match="not finite"):
        llm.generate([1])
    assert is_idle(llm)


def test_ten_thousand_requests_leave_nothing_behind():
    llm, decoder = fake_llm(block_size=2)
    decoder.logits = lambda tokens: np.zeros(VOCABULARY)
    random, allocations = np.random.default_rng(0), []
    for _ in range(5):
        llm.generate(random.integers(VOCABULARY, size=(2000, 3)), 1)
        decoder.steps.clear()
        gc.collect()
        allocations.append(sys.getallocatedblocks())
    assert allocations[-1] - allocations[0] < 500
    assert is_idle(llm)
