"""Grammars, calls, biases and prompt scores in `LLM` and the server, with a stand-in for the model."""

import io
import json
import re
from functools import cache
from unittest import mock

import numpy as np
import openai
import pytest
from fastapi.testclient import TestClient
from jsonschema import validate
from openai.lib.streaming.chat import ChatCompletionStreamState

import pagedcl
from pagedcl.cli import main
from pagedcl.cli.terminal import print_answer
from pagedcl.engine.chat.grammar import json_rule
from pagedcl.loading import ModelSource, Tokenizer
from pagedcl.server import create_app
from tests.models.folders import write_tokenizer
from tests.unit.dialects import VOCABULARY, write_family
from tests.unit.fake_decoder import fake_llm, logits_after

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's view of /v1/completions

QUESTION = [{"role": "user", "content": "Why?"}]
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 4},
        "sizes": {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 99}, "maxItems": 3},
    },
    "required": ["name", "sizes"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]
CALL = '<tool_call>\n{"name": "f", "arguments": {"name": "€", "sizes": [1e999]}}\n</tool_call>'
NO_THINKING = {"enable_thinking": False}


@pytest.fixture(scope="module")
def tokenizer_of(tmp_path_factory):
    return cache(lambda family: Tokenizer(write_family(tmp_path_factory.mktemp(family), family)))


@pytest.fixture
def open_llm(tokenizer_of):
    def open_llm(family="qwen3", **settings):
        source = ModelSource(None, tokenizer=tokenizer_of(family))
        llm, llm.decoder = fake_llm(vocabulary=VOCABULARY, source=source, **settings)
        return llm

    return open_llm


def recite(llm, answer):
    """Have the model give this answer to any conversation that ends as QUESTION does."""
    tokens, rows = [*llm.tokenizer.encode(answer), *[llm.tokenizer.eos_token_id] * 2], np.eye(VOCABULARY)
    start = llm.tokenizer.added_tokens["<|im_start|>"]
    header = len(llm.tokenizer.encode("<|im_start|>assistant\n"))
    llm.decoder.logits = lambda seen: rows[tokens[max(seen[::-1].index(start) + 1 - header, 0)]]


def log_softmax(tokens):
    logits = logits_after(tokens, 0, VOCABULARY).astype(np.float64)
    return logits - np.logaddexp.reduce(logits)


# LLM


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_constrained_answer_is_the_same_in_a_crowd_under_preemption_and_with_drafts(open_llm, temperature):
    kinds = [{"json_schema": SCHEMA}, {"regex": r"(ab|ba|c){20}\d"}, {}] * 2
    settings = [each | {"seed": seed, "temperature": temperature, "n": 2} for seed, each in enumerate(kinds)]

    def answers(llm, is_crowded):
        requests = []
        for options in settings:
            requests += llm.submit(f"abbacabba{options['seed']}", max_new_tokens=60, **options)
            while not is_crowded and llm.step():
                pass
        while llm.step():
            pass
        return [request.completion for request in requests]

    alone = answers(open_llm(), False)
    for done, options in zip(alone, np.repeat(kinds, 2), strict=True):
        assert not options or done.finish_reason == "stop"
        assert "regex" not in options or re.fullmatch(options["regex"], done.text)
        if "json_schema" in options:
            validate(json.loads(done.text), SCHEMA)
    tight = open_llm(num_blocks=8, max_batched_tokens=12)
    assert [done.token_ids for done in answers(tight, True)] == [done.token_ids for done in alone]
    assert tight.stats()["preemptions"] and tight.stats()["free_blocks"] == 8
    drafting = open_llm(num_blocks=12, prompt_lookup=True)
    assert [done.token_ids for done in answers(drafting, True)] == [done.token_ids for done in alone]
    assert 0 < drafting.stats()["accepted_tokens"] < drafting.stats()["drafted_tokens"]


def test_greedy_takes_the_likeliest_token_that_the_grammar_allows(open_llm):
    llm = open_llm()
    digits, tokens = llm.tokenizer.encode("0123456789"), [40]
    for _ in range(6):
        tokens.append(max(digits, key=logits_after(tokens, 0, VOCABULARY).__getitem__))
    [done] = llm.generate([40], 6, regex=r"\d{6}", ignore_eos=True)
    assert (done.token_ids, done.finish_reason) == (tokens[1:], "stop")


def test_a_fork_goes_on_in_its_own_place_in_the_grammar(open_llm):
    llm = open_llm()
    options = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
    [first] = llm.submit(
        QUESTION, max_new_tokens=99, temperature=1, template_variables=NO_THINKING, **options
    )
    for _ in range(12):
        llm.step()
    second = llm.fork(first, seed=1)
    while llm.step():
        pass
    [one], [other] = first.completion.tool_calls, second.completion.tool_calls
    for call in one, other:
        validate(call["function"]["arguments"], SCHEMA)
    assert one["function"] != other["function"]


def test_a_grammar_that_cannot_go_on_ends_only_its_own_request(tmp_path):
    llm, _ = fake_llm(
        vocabulary=VOCABULARY, source=ModelSource(None, tokenizer=Tokenizer(write_tokenizer(tmp_path)))
    )
    [stuck], [free] = llm.submit("x", regex="[ab]{3}[üж]"), llm.submit("x", max_new_tokens=9, ignore_eos=True)
    while llm.step():
        pass
    assert isinstance(stuck.completion.error, pagedcl.InputError) and "grammar" in str(stuck.completion.error)
    assert free.completion.finish_reason == "length"


def test_reasoning_text_and_calls_come_apart_and_stop_strings_apply_to_the_text(open_llm):
    llm = open_llm()
    recite(llm, f"<think>\nSo; hm.\n</think>\n\nWell.\n{CALL}\n{CALL}")
    [done] = llm.generate(QUESTION, 300, tools=TOOLS, stop=[";", "name"])
    assert (done.reasoning, done.text, len(done.tool_calls)) == ("So; hm.", "Well.", 2)
    [one] = llm.generate(QUESTION, 300, tools=TOOLS, parallel_tool_calls=False)
    assert (len(one.tool_calls), one.finish_reason) == (1, "stop") and len(one.token_ids) < len(
        done.token_ids
    )
    [cut] = llm.generate(QUESTION, 300, tools=TOOLS, stop="l.")
    assert (cut.reasoning, cut.text, cut.tool_calls) == ("So; hm.", "Wel", [])


def test_the_commands_keep_reasoning_out_of_a_pipe(open_llm, capsys):
    recite(llm := open_llm(), "<think>\nHm.\n</think>\n\nYes.")
    assert print_answer(llm.stream(QUESTION)) == "Yes."
    printed = capsys.readouterr()
    assert printed.out == "Yes.\n" and printed.err.startswith("Hm.\n\n[")


@pytest.mark.parametrize("command", [["generate", "tiny", "Why?"], ["chat", "tiny"]])
def test_the_commands_leave_room_for_reasoning_and_can_turn_it_off(open_llm, monkeypatch, capsys, command):
    recite(llm := open_llm(), "<think>Let me think.</think>Yes.")
    monkeypatch.setattr("pagedcl.cli.llm_arguments._ANSWER_TOKENS", 8)
    monkeypatch.setattr("pagedcl.cli.llm_arguments.open_llm", lambda _: llm)
    monkeypatch.setattr("sys.stdin", io.StringIO("Why?\n/exit\nWhy?\n"))
    assert not main(command) and capsys.readouterr().out == "Yes.\n"
    assert not main([*command, "--reasoning-effort=none", "--max-new-tokens=1"])
    closed = len(llm.encode(QUESTION, template_variables=NO_THINKING))
    assert f"[{closed} prompt tokens" in capsys.readouterr().err


def test_logit_bias(open_llm):
    llm, scores = open_llm(), log_softmax([40])
    best, second = np.argsort(-scores)[:2].tolist()
    assert llm.generate([40], 1, logit_bias={best: -100})[0].token_ids == [second]
    assert llm.generate([40], 4, logit_bias={7: 100}, temperature=1)[0].token_ids == [7] * 4
    for bias in {VOCABULARY: 1}, {-1: 1}, {1: 101}, {1: float("nan")}, [1]:
        with pytest.raises(pagedcl.InputError, match="logit_bias"):
            llm.generate([40], logit_bias=bias)


@pytest.mark.parametrize("new_tokens", [0, 30])
@pytest.mark.parametrize(
    "settings",
    [
        {"bytes_per_slot": 8},
        {"num_blocks": 7, "max_sequences": 5, "prompt_lookup": True},
        {"max_sequences": 9},
    ],
)
def test_a_prompt_is_scored_whole_in_steps_of_few_rows(open_llm, settings, new_tokens):
    llm, rng = open_llm(**settings), np.random.default_rng(0)
    prompts = [rng.integers(0, 9, length).tolist() for length in (40, 1, 2, 33, 50)]
    options = {"n": 2, "ignore_eos": True, "logit_bias": {3: 2}, "repetition_penalty": 1.5}
    plain = llm.generate(prompts, new_tokens, **options)  # and now they are in the prefix cache
    scored = llm.generate(prompts, new_tokens, prompt_logprobs=2, **options)
    assert [done.token_ids for done in scored] == [done.token_ids for done in plain]
    for done in scored:
        prompt = prompts[done.index]
        assert done.prompt_logprobs[0] is None and len(done.prompt_logprobs) == len(prompt)
        for end, (chosen, top) in enumerate(done.prompt_logprobs[1:], 1):
            expected = log_softmax(prompt[:end])
            assert chosen == pytest.approx(expected[prompt[end]], abs=1e-4)
            assert list(top) == np.argsort(-expected)[:2].tolist()
    assert llm.stats()["free_blocks"] == llm.stats()["num_blocks"]


def test_a_prompt_whose_logits_are_not_finite_fails_in_all_its_samples(open_llm):
    llm = open_llm()
    llm.decoder.logits = lambda seen: np.full(VOCABULARY, np.nan if len(seen) == 2 else 0)
    requests = llm.submit([1, 2, 3], max_new_tokens=0, prompt_logprobs=0, n=3)
    assert not all(llm.step() for _ in range(9))
    assert [type(request.completion.error) for request in requests] == [pagedcl.ModelError] * 3


# The server


@pytest.fixture
def client(open_llm):
    llm = open_llm()
    with TestClient(create_app(llm, "tiny")) as http:
        client = openai.OpenAI(base_url="http://testserver/v1", api_key="a", http_client=http, max_retries=0)
        client.llm = llm
        yield client


def chat(client, stream, messages=QUESTION, **fields):
    """The one choice, which the official client puts together if it is streamed."""
    fields |= {"model": "tiny", "messages": messages, "max_tokens": 300}
    if not stream:
        return client.chat.completions.create(**fields).choices[0]
    state = ChatCompletionStreamState()
    for chunk in client.chat.completions.create(stream=True, **fields):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot.choices[0]


@pytest.mark.parametrize("stream", [False, True])
def test_an_answer_with_calls_goes_to_the_client_and_back_into_the_prompt(client, stream):
    recite(client.llm, answer := f"<think>\nHm.\n</think>\n\n{CALL}\n{CALL}")
    choice = chat(client, stream, tools=TOOLS, logprobs=True)
    message = choice.message
    assert (choice.finish_reason, message.content or None) == ("tool_calls", None)
    assert message.reasoning_content == message.reasoning == "Hm."
    assert [call.function.arguments for call in message.tool_calls] == ['{"name": "€", "sizes": [1e999]}'] * 2
    assert len({call.id for call in message.tool_calls}) == 2
    assert "".join(entry.token for entry in choice.logprobs.content) == answer

    prompts, prepare = [], client.llm.prepare
    client.llm.prepare = lambda *given, **options: prompts.append(prepare(*given, **options)) or prompts[-1]
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Sunny"}
    chat(client, stream, [*QUESTION, message, result], tools=TOOLS)
    prompt = client.llm.tokenizer.decode(prompts[0].tokens)
    assert answer.replace("1e999", "Infinity") in prompt and "<tool_response>Sunny" in prompt


@pytest.mark.parametrize("stream", [False, True])
def test_formats_and_required_calls(client, stream):
    sampling = {"temperature": 1, "seed": 1, "reasoning_effort": "none"}
    wanted = {"type": "json_schema", "json_schema": {"name": "a", "strict": True, "schema": SCHEMA}}
    for fields in {"response_format": wanted}, {"extra_body": {"structured_outputs": {"json": SCHEMA}}}:
        validate(json.loads(chat(client, stream, **fields, **sampling).message.content), SCHEMA)
    assert chat(client, stream, response_format={"type": "json_object"}, **sampling).message.content[0] == "{"
    assert re.fullmatch(
        "[a-c]{3}", chat(client, stream, extra_body={"regex": "[a-c]{3}"}, **sampling).message.content
    )
    named = {"type": "function", "function": {"name": "f"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named]}}
    for choice in "required", named, allowed:
        message = chat(
            client, stream, tools=TOOLS, tool_choice=choice, parallel_tool_calls=False, **sampling
        ).message
        [call] = message.tool_calls
        validate(json.loads(call.function.arguments), SCHEMA)


def test_a_schema_is_read_once_for_all_the_prompts(client):
    with mock.patch("pagedcl.engine.chat.grammar.json_rule", wraps=json_rule) as read:
        fields = {"structured_outputs": {"json": {"enum": ["yes"]}}}
        reply = client.completions.create(model="tiny", prompt=["a", "bc", "def"], extra_body=fields)
    assert [choice.text for choice in reply.choices] == ['"yes"'] * 3
    assert (read.call_count, reply.usage.prompt_tokens) == (1, 6)


def test_variables_reach_the_template(client):
    def prompt_tokens(**fields):
        reply = client.chat.completions.create(
            model="tiny", messages=QUESTION, max_tokens=1, extra_body=fields
        )
        return reply.usage.prompt_tokens

    closed = len(client.llm.encode(QUESTION, template_variables=NO_THINKING))
    assert prompt_tokens(chat_template_kwargs=NO_THINKING) == prompt_tokens(reasoning_effort="none") == closed
    assert prompt_tokens() == prompt_tokens(reasoning_effort="high") < closed


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"not": {}}}}},
            "cannot be compiled",
        ),
        ({"response_format": {"type": "json_schema"}}, "go together"),
        ({"response_format": {"type": "json_object"}, "regex": "a"}, "only one of"),
        ({"logit_bias": {"a": 1}}, "token ids"),
        ({"logit_bias": {"999": 1}}, "outside the model's vocabulary"),
        ({"messages": [{"role": "tool"}]}, "needs content"),
        (
            {
                "messages": [
                    {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{"}}]}
                ]
            },
            "not JSON",
        ),
        ({"echo": True}, "echo is not supported"),
    ],
)
def test_a_stream_is_refused_before_it_begins(client, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        client.chat.completions.create(model="tiny", messages=QUESTION, stream=True, extra_body=fields)


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_echo(client, max_tokens):
    prompt = "a €<|im_end|> b"
    tokens = client.llm.encode(prompt)
    fields = {"model": "tiny", "max_tokens": max_tokens, "echo": True, "logit_bias": {"40": 100}}
    assert client.completions.create(prompt=tokens, **fields).choices[0].text == "a € b" + "I" * max_tokens
    for choice in client.completions.create(prompt=prompt, logprobs=1, n=2, **fields).choices:
        scores = choice.logprobs
        assert "".join(scores.tokens) == choice.text == prompt + "I" * max_tokens
        assert scores.text_offset == [len("".join(scores.tokens[:end])) for end in range(len(scores.tokens))]
        expected = [log_softmax(tokens[:end])[tokens[end]] for end in range(1, len(tokens))]
        assert scores.token_logprobs[1:] == pytest.approx(expected + [0] * max_tokens, abs=1e-4)
        assert scores.token_logprobs[0] is scores.top_logprobs[0] is None
    chunks = [
        chunk.choices[0]
        for chunk in client.completions.create(prompt=prompt, logprobs=1, stream=True, **fields)
    ]
    assert [token for chunk in chunks for token in chunk.logprobs.tokens] == scores.tokens
    assert "".join(chunk.text for chunk in chunks) == choice.text


def test_a_model_that_generates_gives_no_embeddings(client):
    with pytest.raises(openai.NotFoundError, match="needs an encoder"):
        client.embeddings.create(model="tiny", input="a")
