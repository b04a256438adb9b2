"""Models that change with the length of their context, against the CPU plugin."""

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest

import pagedcl
from pagedcl.custom_ops import PagedRequest
from pagedcl.loading import LlamaConfig, ModelSource, load_model
from pagedcl.transformations import page_attention
from tests.exports import VOCABULARY, model_path, unpack
from tests.models.folders import config_of
from tests.oracle import core, count_nodes, decoder_inputs, on_cpu, on_device, relative_error
from tests.subgraph.gpu_plugin import GpuPlugin
from tests.subgraph.graphs import i64

F32 = {"INFERENCE_PRECISION_HINT": "f32", "OCL_CPU_FALLBACK": False}
PHI3, SWITCH = "contexts/phi3", 4096
TOKENS = np.random.default_rng(0).integers(VOCABULARY, size=4300).tolist()


def logits_of(compiled, tokens, ends):
    """Of each token, read in steps that stop at `ends`."""
    request, logits = compiled.create_infer_request(), []
    for start, end in zip([0, *ends], ends, strict=False):
        inputs = decoder_inputs(request, [tokens[start:end]], np.ones((1, end)))
        logits.append(request.infer(inputs)[0][0].copy())
    return np.concatenate(logits)


def whole_prompt(length):
    """A step of a paged model."""
    blocks = length // 16 + 1
    tokens = {"input_ids": TOKENS[:length], "position_ids": np.arange(length)}
    table = {"block_indices": np.arange(blocks), "block_indices_begins": [0, blocks]}
    return tokens | table | {"past_lens": [0], "subsequence_begins": [0, length]}


def check_core(model, ends):
    ours = on_device(model)
    assert count_nodes(ours.get_runtime_model(), "PagedAttention") == 2
    assert relative_error(logits_of(ours, TOKENS, ends), logits_of(on_cpu(model), TOKENS, ends)) < 5e-3
    return ours


def check_answer(oracle, prompt, done):
    """The oracle reads the prompt at once, and then a token at a time."""
    tokens = prompt + done.token_ids
    logits = logits_of(oracle, tokens, range(len(prompt), len(tokens)))[len(prompt) - 1 :].astype(np.float64)
    expected = logits - np.log(np.exp(logits).sum(1, keepdims=True))
    assert done.token_ids == expected.argmax(1).tolist()
    for row, reported in zip(expected, done.logprobs, strict=True):
        assert reported.top == pytest.approx({top: row[top] for top in reported.top}, abs=1e-3)


def with_integer(name, old, new):
    """An export with another length in place of one that is too long for a test."""
    model = core().read_model(model_path(name))
    for node in model.get_ops():
        is_integer = node.get_type_name() == "Constant" and node.get_element_type() == ov.Type.i64
        if is_integer and node.data.ravel().tolist() == [old]:
            node.output(0).replace(ops.constant(np.full_like(node.data, new)).output(0))
    return model


def llama4(chunk):
    return with_integer("contexts/llama4_text", 8192, chunk)


@pytest.mark.parametrize("ends", [[4200, 4201], range(SWITCH - 2, SWITCH + 3)], ids=["prompt", "answer"])
def test_core_passes_long_ropes_switch(ends):
    check_core(model_path(PHI3), list(ends))


def test_llm_reads_a_prompt_past_long_ropes_switch():
    llm = pagedcl.LLM(unpack(PHI3), config=F32, num_blocks=264, max_batched_tokens=256)
    assert llm.context_limit == 131_072
    llm.generate(TOKENS[:256], 1)  # the same tokens, but keys that the long prompt must not take
    [done] = llm.generate(TOKENS[:4200], 4, ignore_eos=True, logprobs=3)
    check_answer(on_cpu(model_path(PHI3)), TOKENS[:4200], done)


def test_no_schedule_changes_an_answer_near_long_ropes_switch():
    model = with_integer(PHI3, SWITCH, 32)
    assert page_attention(model).position_switch == 32
    llm, oracle = (
        pagedcl.LLM(ModelSource(model), config=F32, num_blocks=6, max_batched_tokens=16),
        on_cpu(model),
    )
    prompts = [TOKENS[:length] for length in (33, 32, 20, 40)]
    answers = llm.generate(prompts, 30, ignore_eos=True, logprobs=3, n=2)
    for done in answers:
        check_answer(oracle, prompts[done.index], done)
    assert llm.stats()["preemptions"] and any(done.cached_tokens for done in answers)

    # The next turn begins with blocks that were cached on both sides of the switch.
    [first] = llm.generate(prompts[2], 30, ignore_eos=True)
    [second] = llm.generate(prompts[2] + first.token_ids, 3, ignore_eos=True, logprobs=3)
    check_answer(oracle, prompts[2] + first.token_ids, second)


def test_core_attends_within_chunks():
    ours = check_core(llama4(2048), [2047, 2048, 2049, 4200, 4201])
    assert [layer.chunk_size for layer in ours.runtime.rewrite.layers] == [2048, 0]


def test_llm_attends_within_chunks():
    model = llama4(24)  # not a multiple of the usual block size
    llm, oracle = (
        pagedcl.LLM(ModelSource(model), config=F32, num_blocks=20, max_batched_tokens=64),
        on_cpu(model),
    )
    prompts = [TOKENS[:length] for length in (75, 23, 25, 1)]
    answers = llm.generate(prompts, 30, ignore_eos=True, logprobs=3)
    for done in answers:
        check_answer(oracle, prompts[done.index], done)
    assert llm.stats()["preemptions"] and any(done.cached_tokens for done in answers)


def test_the_custom_ops_refuse_a_second_chunk(device, tmp_path):
    converted = pagedcl.to_custom_gpu_ops(page_attention(llama4(32)).model, tmp_path, num_blocks=4)
    request = PagedRequest(*converted, core=GpuPlugin(device))
    with pytest.raises(pagedcl.CapacityError, match="limit of 32, which is pagedcl's: it attends within"):
        request.infer(whole_prompt(33) | {"padded_positions": np.arange(33)})


@pytest.mark.parametrize(
    ("options", "context"),
    [
        ({"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 80}}, 320),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 2}}, 200),
        ({"rope_scaling": {"type": "yarn", "factor": 2, "original_max_position_embeddings": 10}}, 100),
        ({"rope_scaling": {"type": "linear", "factor": 4}}, 100),
    ],
)
def test_yarn_lengthens_the_context(options, context):
    assert ModelSource(None, {"max_position_embeddings": 100} | options).trained_context == context


def yarn_checkpoint():
    config = config_of("llama") | {"rope_parameters": {"rope_type": "yarn", "factor": 4.0}}
    random = np.random.default_rng(0)
    weights = {
        name: random.normal(len(shape) == 1, 0.15, shape).astype(np.float32)
        for name, shape in LlamaConfig.parse(config).tensor_shapes().items()
    }
    return ModelSource.from_weights(config, weights)


@pytest.mark.parametrize(
    "load", [yarn_checkpoint, lambda: load_model(unpack("gpt_oss"))], ids=["checkpoint", "export"]
)
def test_yarn_runs_past_the_configs_length(load):
    source = load()
    assert source.config["max_position_embeddings"] == 512
    llm = pagedcl.LLM(source, config=F32, num_blocks=40, max_batched_tokens=256)
    [done] = llm.generate(TOKENS[:600], 3, ignore_eos=True, logprobs=3)
    check_answer(on_cpu(source.graph), TOKENS[:600], done)


def test_a_limit_of_ours_says_so():
    model = core().read_model(model_path("llama"))
    for node in model.get_ops():  # from position 3,000 on, no query sees the key at 1
        if node.get_type_name() == "ScaledDotProductAttention":
            mask = node.input_value(3)
            total = ops.gather(ops.shape_of(mask), i64(3), i64(0))
            is_hidden = ops.logical_and(
                ops.equal(ops.range(i64(0), total, i64(1), "i64"), i64(1)), ops.greater(total, i64(3000))
            )
            hiding = ops.select(is_hidden, ops.constant(-np.inf, np.float32), mask)
            node.input(3).replace_source_output(hiding.output(0))
    source = ModelSource(model, {"max_position_embeddings": 8192})
    ours = "pagedcl cannot page this model past 3,000: its mask"
    with pytest.raises(pagedcl.InputError, match=f"4,000 tokens cannot be met; {ours}"):
        pagedcl.LLM(source, config=F32, context_limit=4000)
    with pytest.raises(pagedcl.CapacityError, match=ours):
        pagedcl.LLM(source, config=F32, num_blocks=1).generate(TOKENS[:3001])
    with pytest.raises(
        pagedcl.InputError, match=r"more than 3000, past which its mask.*OCL_PAGED_ATTENTION=False"
    ):
        logits_of(on_device(model), TOKENS, [3001])
    with pytest.raises(pagedcl.InputError, match="pagedcl cannot page this model past 3000: its mask"):
        on_device(page_attention(model).model).create_infer_request().infer(whole_prompt(3001))
