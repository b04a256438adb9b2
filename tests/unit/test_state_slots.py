"""`LLM` on a model with recurrent state: slots, snapshots and their share of the memory."""

import pytest

import pagedcl
from tests.unit.fake_decoder import fake_llm, solo
from tests.unit.test_engine import answers, is_idle, prompt


def hybrid(**settings):
    return fake_llm(**{"bytes_per_slot": 4096, **settings})[0]


def cached_tokens(llm, tokens, count=1):
    before = llm.stats()["computed_tokens"]
    [done] = llm.generate(tokens, count)
    assert done.token_ids == solo(tokens, count)
    assert llm.stats()["computed_tokens"] - before == len(tokens) + count - 1 - done.cached_tokens
    return done.cached_tokens


def test_a_second_turn_reuses_the_first_one_and_its_answer():
    llm, question = hybrid(), prompt(40)
    assert cached_tokens(llm, question, 50) == 0
    assert cached_tokens(llm, question + solo(question, 50) + prompt(9, 1)) == 80


def test_a_turn_reuses_the_last_prompt_if_its_end_is_rewritten_even_with_few_slots():
    llm, chat = hybrid(num_slots=3), prompt(60)
    for turn, cached in enumerate([0, 48, 80, 112]):
        assert cached_tokens(llm, [*chat, 1, 2, 3, 4, 5], 70) == cached  # tags that open an answer
        chat += prompt(32, turn + 1)
    assert is_idle(llm)


def test_a_prefix_that_two_prompts_shared_is_kept_for_the_next():
    llm = hybrid()
    assert [cached_tokens(llm, prompt(50) + prompt(40, seed)) for seed in (1, 2, 3, 4)] == [0, 0, 48, 48]
    assert [cached_tokens(llm, prompt(33, 5)) for _ in range(3)] == [0, 16, 32]


def test_a_snapshot_is_not_used_without_its_blocks_or_with_another_salt():
    llm = hybrid(num_blocks=4)
    cached_tokens(llm, prompt(60))
    assert llm.generate(prompt(60), 1, cache_salt="a")[0].cached_tokens == 0
    assert cached_tokens(llm, prompt(60)) == 0


def test_without_prefix_caching_a_prompt_is_one_step_and_a_sequence_keeps_its_slot():
    llm, decoder = fake_llm(bytes_per_slot=1, prefix_caching=False)
    assert answers(llm, prompt(40), 20) == [solo(prompt(40), 20)]
    assert [step.state_slots for step in decoder.steps] == [[(-1, 0)], *19 * [[(0, 0)]]]


@pytest.mark.parametrize("num_slots", [1, 3])
def test_more_samples_than_slots_take_turns(num_slots):
    llm, options = hybrid(num_slots=num_slots), {"temperature": 2, "seed": 0, "n": 6}
    prompts = [prompt(20), prompt(1)]
    assert answers(llm, prompts, 18, **options) == answers(fake_llm()[0], prompts, 18, **options)
    assert is_idle(llm)


def test_blocks_and_slots_share_one_budget():
    def sizes(**settings):
        stats = hybrid(**{"num_blocks": None, **settings}).stats()
        return stats["num_blocks"], stats["num_slots"], stats["cache_bytes"] // 1024

    assert sizes(cache_bytes="100KiB") == (52, 12, 100)
    assert sizes(cache_bytes="100KiB", max_sequences=2) == (68, 8, 100)
    assert sizes(cache_bytes="100KiB", max_sequences=2, prefix_caching=False) == (92, 2, 100)
    assert sizes(cache_bytes="100KiB", num_slots=20) == (20, 20, 100)
    assert sizes(cache_bytes="5KiB") == (1, 1, 5)
    assert sizes(bytes_per_slot=0, num_blocks=3, num_slots=9) == (3, 0, 3)
    with pytest.raises(pagedcl.CapacityError, match="one block of 1,024 and recurrent state of 4,096"):
        sizes(cache_bytes=5000)
    with pytest.raises(pagedcl.CapacityError, match=r"too little .* 1,099,511,627,776 state slots"):
        sizes(num_slots=2**40)
    with pytest.raises(pagedcl.InputError, match="num_slots"):
        sizes(num_slots=0)
