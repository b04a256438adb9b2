"""Decoders with recurrent layers, through `Core` and `LLM`, against the CPU plugin and with no fallback."""

import gc
from functools import cache

import numpy as np
import openvino as ov
import pytest

import pagedcl
from pagedcl.cli import main
from pagedcl.transformations import STATE_SLOTS, page_attention
from tests.exports import VOCABULARY, model_path, unpack
from tests.models.test_already_paged import holding, paged_step
from tests.models.test_llm import F32, prompt, reference
from tests.oracle import conversation, core, count_nodes, decoder_inputs, on_cpu, on_device, relative_error
from tests.unit.engine_machine import check_engine

NAMES = ("qwen3_5_text", "lfm2", "granitemoehybrid")
QWEN = NAMES[0]
IDS = np.random.default_rng(1).integers(0, VOCABULARY, (3, 12))
ONES = np.ones_like(IDS)


@cache
def ours(name):
    return on_device(model_path(f"hybrids/{name}"))


@cache
def theirs(name):
    return on_cpu(model_path(f"hybrids/{name}"))


def both(name=QWEN):
    return ours(name).create_infer_request(), theirs(name).create_infer_request()


def infer(request, ids, mask, beam=None):
    return request.infer(decoder_inputs(request, ids, mask, beam))[0].copy()


def state_of(request):
    return {state.name: state.state.data.copy() for state in request.query_state()}


def set_state(request, values):
    for state in request.query_state():
        if state.name in values:
            state.state = ov.Tensor(values[state.name])


def slots_held(name=QWEN):
    gc.collect()
    ours(name).release_memory()
    return ours(name).runtime.cache.blocks.slots.num_held


@pytest.mark.parametrize("name", NAMES)
def test_a_conversation_through_core(name):
    assert count_nodes(ours(name).get_runtime_model(), "PagedAttention") == 1
    assert relative_error(*(conversation(request, VOCABULARY) for request in both(name))) < 5e-3
    assert slots_held(name) == 0


def test_experts_and_compressed_convolutions():
    name = "qwen3_5_moe_text_int8"
    assert count_nodes(ours(name).executable.model, "Experts") == 3
    assert relative_error(*(conversation(request, VOCABULARY) for request in both(name))) < 5e-3


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
def test_in_f16(name):
    requests = on_device(model_path(f"hybrids/{name}"), "f16").create_infer_request(), both(name)[1]
    assert relative_error(*(conversation(request, VOCABULARY) for request in requests)) < 2e-2


@pytest.mark.parametrize("name", NAMES)
def test_the_state_moves_to_and_from_the_cpu_plugin(name):
    first, second = both(name), both(name)
    for request in first:
        infer(request, IDS[:, :5], ONES[:, :5])
    got, expected = map(state_of, first)
    for variable, value in expected.items():
        assert got[variable].shape == value.shape
        assert relative_error(got[variable].reshape(3, -1), value.reshape(3, -1)) < 5e-3
    set_state(second[0], expected)
    set_state(second[1], got)
    logits = [infer(request, IDS[:, 5:10], ONES[:, :10], [2, 0, 0]) for request in (*first, *second)]
    assert max(relative_error(each, logits[1]) for each in logits) < 5e-3


def test_one_recurrent_variable_is_set_or_reset_alone():
    name = ours(QWEN).runtime.rewrite.states[1].variable
    logits = []
    for request in both():
        infer(request, IDS[:, :5], ONES[:, :5])
        value = state_of(request)[name]
        set_state(request, {name: 3 * value[::-1]})
        after_setting = infer(request, IDS[:, 5:10], ONES[:, :10])
        if logits:
            set_state(request, {name: 0 * value})
        else:
            next(state for state in request.query_state() if state.name == name).reset()
        logits.append(np.concatenate([after_setting, infer(request, IDS[:, 10:11], ONES[:, :11])], axis=1))
    assert relative_error(*logits) < 5e-3
    set_state(request := both()[0], {name: value[:2]})
    with pytest.raises(pagedcl.InputError, match="beam_idx holds 2"):
        infer(request, IDS[:, :5], ONES[:, :5])


def test_a_run_that_fails_leaves_the_state_as_it_was():
    request, oracle = both()
    for each in request, oracle:
        infer(each, IDS[:, :5], ONES[:, :5])
    too_small = np.zeros((3, 1, VOCABULARY), np.float32)
    request.set_output_tensor(0, ov.Tensor(too_small, shared_memory=True))
    for beam in [0, 1, 2], [1, 1, 0]:
        with pytest.raises(pagedcl.InputError, match="logits"):
            infer(request, IDS[:, 5:10], ONES[:, :10], beam)
    assert relative_error(*(infer(each, IDS[:, 5:6], ONES[:, :6]) for each in (request, oracle))) < 5e-3
    assert slots_held() == 3


def test_padding_between_tokens_runs_as_written():
    mask = ONES.copy()
    mask[1, :2] = mask[0, 6] = 0  # the first is dropped by a paged step, before the second comes
    with pytest.raises(pagedcl.InputError, match=r"between tokens.*recurrent.*OCL_CPU_FALLBACK is off"):
        infer(both()[0], IDS[:, 5:10], mask[:, 5:10])

    def logits(request):
        steps = [
            infer(request, IDS[:, start:end], mask[:, :end]) for start, end in [(0, 5), (5, 10), (10, 11)]
        ]
        return np.concatenate(steps, axis=1)[mask[:, :11] == 1]

    compiled = on_device(model_path(f"hybrids/{QWEN}"), OCL_CPU_FALLBACK=True)
    with pytest.warns(UserWarning, match="CPU plugin will run"):
        assert relative_error(logits(compiled.create_infer_request()), logits(both()[1])) < 5e-3


def test_custom_ops_leave_the_state_in_the_model(tmp_path, capsys):
    assert main(["transform", str(model_path("hybrids/lfm2")), f"-o{tmp_path}/x.xml", "--custom-ops"]) == 0
    assert "no recurrent layers, so the saved model keeps SDPA" in capsys.readouterr().out
    assert (tmp_path / "x.xml").read_text().count('type="ReadValue"') == 4


def test_a_saved_model_runs_on_the_slots_that_its_caller_names(tmp_path):
    rewrite = page_attention(core().read_model(model_path(f"hybrids/{QWEN}")))
    ov.save_model(rewrite.model, tmp_path / "paged.xml", compress_to_fp16=False)
    states = {
        f"state.{n}": np.zeros((4, np.prod(each.shape)), np.float32) for n, each in enumerate(rewrite.states)
    }
    request = holding(compiled := on_device(tmp_path / "paged.xml"), states)
    names, expected = {port.any_name for port in compiled.inputs}, infer(both()[1], IDS[:1], ONES[:1])[0]

    def run(tokens, past_lens, slots):
        step = paged_step(tokens, past_lens, [[block] for block in range(len(slots))]) | {STATE_SLOTS: slots}
        step["token_positions"] = step["padded_positions"] = step["position_ids"]
        return request.infer({name: value for name, value in step.items() if name in names})[0]

    assert relative_error(run([IDS[0, :5], IDS[1, :5]], [0, 0], [3, 0])[:5], expected[:5]) < 5e-3
    for slots, message in [([1], "does not hold a state in slot 1"), ([4], "holds 4"), ([-1], "holds -1")]:
        with pytest.raises(pagedcl.InputError, match=message):
            run([IDS[0, 5:]], [5], slots)
    for tensor in states.values():
        tensor[1] = tensor[3]
    assert relative_error(run([IDS[0, 5:]], [5], [1]), expected[5:]) < 5e-3


@pytest.mark.parametrize("name", NAMES)
def test_a_batch_under_pressure_and_a_second_turn(name):
    llm = pagedcl.LLM(unpack(f"hybrids/{name}"), config=F32, num_blocks=4, max_batched_tokens=16)

    def generate(prompts, count):
        answers = llm.generate(prompts, count, ignore_eos=True, logprobs=3)
        for tokens, done in zip(prompts, answers, strict=True):
            expected = reference(theirs(name), tokens + done.token_ids)[len(tokens) - 1 : -1]
            assert done.token_ids == expected.argmax(1).tolist()
            for row, reported in zip(expected, done.logprobs, strict=True):
                assert reported.top == pytest.approx({top: row[top] for top in reported.top}, abs=1e-3)
        return answers

    generate([prompt(length, seed=length) for length in (14, 1, 20)], 24)
    assert llm.stats()["preemptions"] > 0
    [first] = generate([prompt(42)], 10)
    repeated, rewritten = prompt(42) + first.token_ids + prompt(5, 1), prompt(38) + prompt(12, 2)
    assert [generate([turn], 2)[0].cached_tokens for turn in (repeated, rewritten)] == [48, 32]


def test_every_request_gets_its_solo_result():
    folder = unpack(f"hybrids/{QWEN}")
    llm = pagedcl.LLM(folder, config=F32, num_blocks=5, num_slots=3, max_batched_tokens=16)
    check_engine(
        llm, pagedcl.LLM(folder, config=F32, prefix_caching=False, max_batched_tokens=16), examples=6
    )
    assert llm.stats()["preemptions"] > 0
