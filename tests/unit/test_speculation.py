"""Drafts, on decoders that expose any slip in the bookkeeping."""

import sys
from collections import Counter
from itertools import product
from unittest import mock

import numpy as np
import pytest

import pagedcl
from pagedcl.engine.drafts import StepCosts
from pagedcl.loading import ModelSource
from tests.unit.engine_machine import check_engine
from tests.unit.fake_decoder import FakeDecoder, logits_after

PROMPT = [1 + position % 7 for position in range(20)]
LOOKUP, MODEL = {"prompt_lookup": True}, {"draft_model": ModelSource(graph=None)}


class Counting(FakeDecoder):
    """Counts from 1 to 7 again and again, unless its `habit` is weak beside a hash of all that it sees."""

    def __init__(self, habit=5.0, windows=(0,), vocabulary=50, block_size=8):
        super().__init__(block_size, windows, vocabulary, 0)
        self.habit = habit

    def logits(self, tokens):
        logits = logits_after(tokens, self.window, self.vocabulary)
        logits[(tokens[-1] % 7 + 1) % self.vocabulary] += self.habit
        return logits


def llm_of(*decoders, **settings):
    """With the costs of a GPU, on which long drafts pay."""
    with (
        mock.patch("pagedcl.engine.llm.PagedDecoder", side_effect=decoders),
        mock.patch.object(StepCosts, "of", return_value=StepCosts(0.02, 1.1, 0.01)),
    ):
        return pagedcl.LLM(ModelSource(graph=None), **{"num_blocks": 64, **settings})


def counts(llm):
    return llm.stats()["drafted_tokens"], llm.stats()["accepted_tokens"]


@pytest.mark.parametrize(
    ("settings", "windows", "draft_windows"),
    [
        (LOOKUP | {"num_blocks": 4, "max_batched_tokens": 12}, (3, 0), (0,)),
        (MODEL | {"num_blocks": 5, "max_batched_tokens": 9}, (0,), (5, 0)),
        (LOOKUP | MODEL | {"num_blocks": 3, "prefix_caching": False, "max_sequences": 3}, (6,), (0,)),
    ],
)
def test_every_request_gets_its_plain_result(settings, windows, draft_windows):
    llm = llm_of(Counting(windows=windows), Counting(8, draft_windows), **settings)
    check_engine(llm, llm_of(Counting(windows=windows), prefix_caching=False), examples=6)
    drafted, accepted = counts(llm)
    assert 0 < accepted < drafted and llm.stats()["preemptions"] > 0


@pytest.mark.parametrize("settings", [LOOKUP, MODEL])
def test_the_sampled_distribution_is_the_models(settings):
    target, samples = Counting(1.5, vocabulary=3), 600
    llm, prompt = (
        llm_of(target, Counting(3, vocabulary=3), num_blocks=1000, max_sequences=8, **settings),
        [1, 2, 0] * 4,
    )
    answers = Counter(tuple(done.token_ids) for done in llm.generate(prompt, 3, 2.0, seed=0, n=samples))
    chi_square = 0
    for answer in product(range(3), repeat=3):
        expected = samples
        for count, token in enumerate(answer):
            weights = np.exp(target.logits([*prompt, *answer[:count]]) / 2.0)
            expected *= weights[token] / weights.sum()
        chi_square += (answers[answer] - expected) ** 2 / expected
    assert chi_square < 54  # which 26 degrees of freedom pass once in a thousand times
    drafted, accepted = counts(llm)
    assert min(accepted, drafted - accepted) > 40


@pytest.mark.parametrize("settings", [LOOKUP, MODEL])
@pytest.mark.parametrize(
    "options",
    [
        {"logprobs": 2, "frequency_penalty": 0.4, "repetition_penalty": 1.1},
        {"temperature": 1.5, "seed": 3, "top_k": 9},
        {"stop_token_ids": [4]},  # in the middle of a draft
    ],
)
def test_a_stream_has_the_plain_deltas(settings, options):
    llm = llm_of(Counting(9), Counting(12), **settings)
    assert list(llm.stream(PROMPT, 40, **options)) == list(llm_of(Counting(9)).stream(PROMPT, 40, **options))
    assert counts(llm)[1] > 0


def test_a_draft_model_that_is_the_model_is_always_right_even_when_sampling():
    llm = llm_of(Counting(0), Counting(0), **MODEL)
    llm.generate([PROMPT, [3]], 60, temperature=2, top_p=0.9, presence_penalty=1)
    drafted, accepted = counts(llm)
    assert drafted == accepted > 80 and llm.stats()["steps"] < 20


@pytest.mark.parametrize("settings", [LOOKUP, MODEL])
def test_drafts_stop_while_they_fail_and_come_back(settings):
    target, draft = Counting(0, vocabulary=12), Counting(50, vocabulary=12)
    llm = llm_of(target, draft, **settings)
    [request] = llm.submit(PROMPT, max_new_tokens=480)

    def drafted_until(length):
        before = counts(llm)[0]
        while len(request.answer) < length:
            llm.step()
        return counts(llm)[0] - before

    target.habit = -50
    drafted_until(130)
    assert drafted_until(220) < 30
    assert draft.steps[-1].past_lens[0] < 200 if draft.steps else target.steps[-1].is_decode
    target.habit = 50
    drafted_until(400)
    steps = llm.stats()["steps"]
    drafted_until(480)
    assert llm.stats()["steps"] - steps <= 12


def test_steps_without_drafts_are_still_enqueued_ahead():
    target = Counting(-50, vocabulary=5000)
    llm_of(target, **LOOKUP).generate([1, 2], 4)
    assert [step.tokens["input_ids"] for step in target.steps] == [[1, 2], [0], [0], [0]]  # placeholders


def test_a_large_batch_gets_no_drafts():
    llm = llm_of(Counting(50), num_blocks=400, **LOOKUP)
    llm.generate(PROMPT[:9], 4, n=40)
    assert counts(llm) == (0, 0)


@pytest.mark.parametrize("draft", [{"vocabulary": 9}, {"vocabulary": 80}, {"block_size": 4}])
def test_the_draft_model_may_have_other_sizes(draft):
    llm, options = llm_of(Counting(), Counting(9, **draft), **MODEL), {"repetition_penalty": 1.05}
    assert llm.generate([49, *PROMPT], 30, **options) == llm_of(Counting()).generate(
        [49, *PROMPT], 30, **options
    )
    assert counts(llm)[1] > 0


def test_both_caches_come_out_of_the_budget():
    stats = llm_of(Counting(), Counting(), num_blocks=None, cache_bytes="9KiB", **MODEL).stats()
    assert (stats["num_blocks"], stats["cache_bytes"]) == (4, 8 * 1024)


def test_ctrl_c_among_drafts_leaves_no_block_behind():
    llm, [plain] = llm_of(Counting(), Counting(9), **MODEL), llm_of(Counting()).generate(PROMPT, 16)
    for lines in range(1, 1200, 61):
        [request] = llm.submit(PROMPT, max_new_tokens=16)

        def interrupt(frame, event, argument):
            nonlocal lines
            if not frame.f_globals["__name__"].startswith(("pagedcl.cache.", "pagedcl.engine.drafts.")):
                return None
            lines -= event == "line"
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
        assert request.completion.token_ids == plain.token_ids or "interrupted" in str(
            request.completion.error
        )
        assert llm.stats()["free_blocks"] == 64
        assert llm._pipeline.speculator.drafters[0].blocks.pool.num_held == 0
