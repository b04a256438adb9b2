"""The server's app under a test client, with a stand-in for the model."""

import asyncio
import contextlib
import gc
import json
import random
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor, as_completed
from itertools import accumulate
from unittest import mock

import numpy as np
import pytest
from fastapi.testclient import TestClient

import pagedcl
from pagedcl.loading import ModelSource, Tokenizer
from pagedcl.server import Limits, create_app
from pagedcl.server.errors import ApiError
from pagedcl.server.requests import ChatBody
from tests.exports import VOCABULARY
from tests.models.folders import EURO, write_tokenizer
from tests.unit.fake_decoder import fake_llm
from tests.unit.vocabularies import write_byte_level_tokenizer

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = {"messages": [{"role": "user", "content": "hello"}], "max_tokens": 4}
PAGE = "http://page.example"


@contextlib.contextmanager
def served(tokenizer, vocabulary=VOCABULARY, **arguments):
    """A client, which also has the `llm` and its `decoder`."""
    source = ModelSource(None, tokenizer=tokenizer)
    llm, decoder = fake_llm(vocabulary=vocabulary, source=source, num_blocks=256)
    with TestClient(create_app(llm, "tiny", **arguments)) as client:
        client.llm, client.decoder = llm, decoder
        yield client


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return Tokenizer(write_tokenizer(tmp_path_factory.mktemp("tokenizer")))


@pytest.fixture
def client(tokenizer):
    with served(tokenizer) as client:
        yield client


def answer(client, body, path=CHAT, **headers):
    response = client.post(path, content=json.dumps(body), headers=headers)
    assert response.status_code == 200, response.text
    if not body.get("stream"):
        return response.json()
    return [json.loads(event.removeprefix("data: ")) for event in response.text.split("\n\n")[:-2]]


def refusal(client, body, path=CHAT, status=400):
    response = client.post(path, content=body if isinstance(body, str) else json.dumps(body))
    assert response.status_code == status and len(response.content) < 8000
    return response.json()["error"]


def recite(client, prompt, tokens, runner_up=40):
    """Have the model answer this prompt with these tokens."""
    start, rows = len(client.llm.encode(prompt)), np.eye(client.llm.vocabulary)
    client.decoder.logits = lambda seen: 2 * rows[[*tokens, 2, 2][len(seen) - start]] + rows[runner_up]


def test_the_model_is_warm_before_the_server_is_ready(client):
    assert client.decoder.is_warm and client.llm.stats()["steps"] == 0


# Fields


def test_harmless_fields_change_nothing(client):
    harmless = [
        {"metadata": {"a": "b"}, "service_tier": "auto", "store": True, "safety_identifier": "x"},
        {"prompt_cache_key": "x", "prompt_cache_retention": "24h", "cache_prompt": True},
        {"modalities": ["text"], "functions": [], "min_tokens": 0, "skip_special_tokens": True},
        *({"stop": stop} for stop in ("", [""], [], ["", "never"])),
        {"top_k": -1, "stop_token_ids": [], "max_tokens": 4.0, "unknown": None},
        {"stream_options": {"include_obfuscation": False, "include_usage": None}},
        {"messages": [HELLO["messages"][0] | {"tool_calls": [], "refusal": None, "annotations": []}]},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "hello", "cache_control": {}}]}]},
    ]
    body = HELLO | {"temperature": 2, "seed": 1}
    for fields in harmless:
        assert answer(client, body | fields)["choices"] == answer(client, body)["choices"], fields


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"modalities": ["text", "audio"]}, "modalities"),
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"min_tokens": 5}, "min_tokens"),
        ({"messages": [{"role": "user", "content": [{"image": 1}]}]}, "messages.0.content.parts.0.image"),
        ({"stream_options": {"other": 1}}, "stream_options.other"),
        *(
            ({"messages": [{"role": "assistant", "content": "", name: value}]}, f"messages.0.{name}")
            for name, value in [
                ("function_call", {"name": "f"}),
                ("prefix", True),
            ]
        ),
    ],
)
def test_what_would_change_the_answer_is_refused_by_name(client, fields, name):
    error = refusal(client, HELLO | fields)
    assert (error["message"], error["code"]) == (f"{name} is not supported", "unsupported_parameter")


def test_a_name_and_reasoning_reach_the_template(tmp_path):
    template = "{% for m in messages %}{{ m.name }}{{ m.reasoning_content }}{{ m.content }}{% endfor %}"
    with served(Tokenizer(write_tokenizer(tmp_path, template))) as client:
        message = {"role": "assistant", "name": "ab", "reasoning_content": "cd", "content": "ef"}
        whole = {"role": "assistant", "content": "abcdef"}
        first, second = (answer(client, HELLO | {"messages": [each]})["choices"] for each in (message, whole))
    assert first == second


def test_a_seed_of_minus_one_is_random(client):
    def text(seed):
        body = {"prompt": "x", "seed": seed, "temperature": 100, "ignore_eos": True}
        return answer(client, body, COMPLETIONS)["choices"][0]["text"]

    assert text(-1) != text(-1) and text(-2) == text(-2)


@pytest.mark.parametrize("fields", [{"stop_token_ids": [1]}, {"stop": "<s>"}])
def test_stopping_at_a_special_token(client, fields):
    recite(client, HELLO["messages"], [40, 1, 41])
    [choice] = answer(client, HELLO | fields)["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("A", "stop")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_body_from_a_file_with_a_byte_order_mark(client, encoding):
    assert client.post(CHAT, content=json.dumps(HELLO).encode(encoding)).status_code == 200


# Log-probabilities


def test_a_word_with_and_without_its_space_are_two_alternatives(client, tokenizer):
    spaced, bare = map(tokenizer.codec.token_to_id, ["▁f", "f"])
    recite(client, "x", [spaced], runner_up=bare)
    [choice] = answer(client, {"prompt": "x", "max_tokens": 1, "logprobs": 2}, COMPLETIONS)["choices"]
    assert choice["logprobs"]["tokens"] == [choice["text"]] == [" f"]
    assert list(choice["logprobs"]["top_logprobs"][0]) == [" f", "f"]


def test_the_parts_of_a_character_have_their_bytes(client):
    recite(client, HELLO["messages"], EURO, runner_up=1)
    [choice] = answer(client, HELLO | {"logprobs": True, "top_logprobs": 2})["choices"]
    entries = choice["logprobs"]["content"]
    assert [(e["token"], e["bytes"]) for e in entries] == [
        ("", [0xE2]),
        ("", [0x82]),
        ("€", [0xAC]),
        ("", []),
    ]
    assert [top["token"] for top in entries[2]["top_logprobs"]] == ["€", "<s>"]

    recite(client, "x", [40], runner_up=EURO[0])
    [choice] = answer(client, {"prompt": "x", "max_tokens": 1, "logprobs": 2}, COMPLETIONS)["choices"]
    assert list(choice["logprobs"]["top_logprobs"][0]) == ["A", "bytes:\\xe2"]


@pytest.mark.parametrize("write", [write_tokenizer, write_byte_level_tokenizer])
def test_the_tokens_spell_the_text(tmp_path, write):
    tokenizer, rng = Tokenizer(write(tmp_path)), random.Random(0)
    if write is write_tokenizer:
        words = [EURO, EURO[:1], EURO[1:], [1], *([tokenizer.codec.token_to_id(t)] for t in ("▁f", "f", "!"))]
    else:
        words = [[1], *(tokenizer.encode(word) for word in (" f", "f", " €!", "€", "\ufffd"))]
        words += [word[:1] for word in words] + [word[1:] for word in words]
    with served(tokenizer, tokenizer.codec.get_vocab_size()) as client:
        for _ in range(30):
            tokens = [token for word in rng.choices(words, k=6) for token in word]
            options = {"stop": rng.choice(["f!", "€", "!", "ff", "f "]), "max_tokens": rng.randrange(1, 12)}
            recite(client, [40], tokens)
            body = {"prompt": [40], "logprobs": rng.randrange(3), **options}
            whole = answer(client, body, COMPLETIONS)
            [choice] = whole["choices"]
            scores, [expected] = (
                choice["logprobs"],
                client.llm.generate([40], options["max_tokens"], stop=body["stop"]),
            )
            assert "".join(scores["tokens"]) == choice["text"] == expected.text
            assert scores["text_offset"] == [0, *accumulate(map(len, scores["tokens"][:-1]))]
            assert len(scores["tokens"]) == whole["usage"]["completion_tokens"]
            chosen = [top[token] for token, top in zip(scores["tokens"], scores["top_logprobs"], strict=True)]
            assert chosen == scores["token_logprobs"]

            recite(client, HELLO["messages"], tokens)
            entries = []
            for chunk in answer(client, HELLO | options | {"logprobs": True, "stream": True}):
                [choice] = chunk["choices"]
                data = bytes(byte for entry in choice["logprobs"]["content"] for byte in entry["bytes"])
                assert data.decode(errors="replace") == choice["delta"]["content"]
                entries += choice["logprobs"]["content"]
            assert [entry["token"] for entry in entries] == scores["tokens"]


def test_an_answers_log_probabilities_are_limited(client):
    body = {"prompt": "x", "logprobs": 9, "ignore_eos": True}
    with mock.patch("pagedcl.server.replies.MAX_LOG_PROBABILITIES", 100):
        answer(client, body | {"max_tokens": 10}, COMPLETIONS)
        assert "at most 100" in refusal(client, body | {"max_tokens": 11}, COMPLETIONS)["message"]


# The prefix cache


@pytest.mark.parametrize("api_key", [None, ["a", "b"]])
def test_prefixes_are_shared_only_under_one_key_and_salt(tokenizer, api_key):
    with served(tokenizer, api_key=api_key) as client:

        def cached(key, salt):
            body = {"prompt": [40] * 40, "max_tokens": 1, "cache_salt": salt}
            usage = answer(client, body, COMPLETIONS, Authorization=f"Bearer {key}")["usage"]
            return usage["prompt_tokens_details"]["cached_tokens"]

        callers = [("a", None), ("b", None), ("a", ""), ("a", "b"), ("b", "b"), ("b", "a")]
        assert [cached(*caller) for caller in callers] == [0] * 6
        assert [cached(*caller) for caller in callers] == [32] * 6


# Browsers


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        *(({"Origin": origin}, 403) for origin in (PAGE, "null", "*", "http://localhost:3000")),
        ({"Origin": PAGE, "Host": "page.example"}, 403),  # its domain resolves to this machine
        ({"Content-Type": "Text/Plain; application/json"}, 415),
        ({"Content-Type": "multipart/form-data"}, 415),
        ({"Content-Type": "application/x-www-form-urlencoded"}, 200),  # curl -d
        ({"Host": "behind.a.proxy.example"}, 200),
        ({"Origin": "http://localhost:8000", "Host": "localhost:8000"}, 200),  # a page mounted beside it
    ],
)
def test_web_pages_are_refused_and_programs_are_not(client, headers, status):
    assert client.post(CHAT, content=json.dumps(HELLO), headers=headers).status_code == status


@pytest.mark.parametrize("allowed", [PAGE.upper() + "/", "*"])
def test_an_allowed_page_passes_its_preflight_and_reads_the_answer(tokenizer, allowed):
    preflight = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    with served(tokenizer, api_key="a", allowed_origins=[allowed], allowed_hosts=["testserver"]) as client:

        def statuses(origin, **headers):
            headers |= {"Origin": origin}
            responses = [client.options(CHAT, headers=headers | preflight)]
            responses.append(client.post(CHAT, json=HELLO, headers=headers | {"Authorization": "Bearer a"}))
            return [(each.status_code, "access-control-allow-origin" in each.headers) for each in responses]

        assert statuses(PAGE) == [(200, True)] * 2
        assert statuses(PAGE, Host="page.example")[1][0] == 403
        assert statuses(PAGE + ".org") == (
            [(200, True)] * 2 if allowed == "*" else [(400, False), (403, False)]
        )


@pytest.mark.parametrize("origins", [PAGE, ["page.example"], [PAGE + "/path"]])
def test_an_origin_that_could_never_match_is_refused(origins):
    with pytest.raises(pagedcl.InputError, match="origin"):
        create_app(None, "tiny", allowed_origins=origins)


# Limits


def many(item, count):
    return ",".join([item] * count)


@pytest.mark.parametrize(
    "body",
    [
        pytest.param(lambda: f'{{"messages":[{many("{}", 1_300_000)}]}}', id="empty messages"),
        pytest.param(lambda: f'{{"metadata":[{many("[]", 1_300_000)}]}}', id="arrays"),
        pytest.param(lambda: json.dumps(dict.fromkeys(range(300_000), 0)), id="unknown keys"),
    ],
)
def test_a_body_of_countless_items_is_not_parsed(client, body):
    with mock.patch("json.loads", side_effect=AssertionError):
        response = client.post(CHAT, content=body())
    assert response.status_code == 400 and "over 262,144" in response.text


def test_a_refused_body_is_freed_without_a_collection(client):
    gc.disable()
    tracemalloc.start()
    try:
        for _ in range(4):
            refusal(client, HELLO | {"unknown": [{}] * 20_000})
        kept, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        gc.enable()
    assert kept < 2 * 20_000 * sys.getsizeof({})


def test_brackets_and_quotes_in_text_are_not_items(client):
    answer(client, HELLO | {"metadata": {"a": "\\", "b": '{["\\' * 300_000}})


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        (CHAT, lambda: '{"metadata":' + "[" * 200_000, "not valid JSON"),
        (CHAT, lambda: {"messages": HELLO["messages"] * 40_000}, "at most 32,768"),
        (CHAT, lambda: HELLO | {"stop": ["a"] * 1025}, "at most 1024"),
        (CHAT, lambda: HELLO | {"stop": "a" * 300_000}, "at most 262,144"),
        (CHAT, lambda: HELLO | {"stop_token_ids": [1] * 257}, "at most 256"),
        (CHAT, lambda: HELLO | {"n": 10**4000}, "n must be"),
        (CHAT, lambda: HELLO | {"x" * 10**6: 1}, "is not supported"),
        (CHAT, lambda: HELLO | {"\ud800": 1}, "is not supported"),
        (COMPLETIONS, lambda: {"prompt": ["a"] * 200_000}, "at most 1024"),
        (COMPLETIONS, lambda: {"prompt": [1] * 10**6}, "1,000,000 tokens"),
        (COMPLETIONS, lambda: {"prompt": HELLO["messages"]}, "/v1/chat/completions"),
    ],
)
def test_a_refusal_is_short_and_names_the_limit(client, path, body, cause):
    assert cause in refusal(client, body(), path)["message"]


def test_a_long_name_is_not_quoted_whole(client):
    assert refusal(client, HELLO | {"model": "x" * 10**6}, status=404)["code"] == "model_not_found"


@pytest.mark.parametrize(
    "fields", [{"messages": [{}] * 1000}, {"stop": [0] * 1000}, dict.fromkeys(map(str, range(1000)), 0)]
)
def test_checking_ends_at_the_first_fault(fields):
    with pytest.raises(ApiError) as refused:
        ChatBody.parse(json.dumps(HELLO | fields).encode())
    assert refused.value.__cause__.error_count() <= 2


@pytest.mark.parametrize("chat", [False, True])
def test_little_of_a_prompt_that_cannot_fit_is_tokenized(client, tokenizer, chat):
    text = "word " * 400_000
    body = {"messages": [{"role": "user", "content": text}]} if chat else {"prompt": text}
    with mock.patch.object(tokenizer, "encode", wraps=tokenizer.encode) as encode:
        assert refusal(client, body, CHAT if chat else COMPLETIONS)["code"] == "context_length_exceeded"
    assert 0 < sum(len(call.args[0]) for call in encode.call_args_list) < 100_000


def test_samples_times_prompt_tokens_are_limited(tokenizer):
    with served(tokenizer, limits=Limits(max_queue_tokens=100)) as client:
        answer(client, {"prompt": [40] * 10, "n": 10, "max_tokens": 1}, COMPLETIONS)
        assert "at most 100" in refusal(client, {"prompt": [40] * 10, "n": 11}, COMPLETIONS)["message"]


def test_large_requests_wait_for_each_other_and_small_ones_pass(tokenizer):
    """The first large one is held up until the others have filled the room for them."""
    large, go_on = (
        HELLO | {"messages": [{"role": "user", "content": "x"}], "user": "x" * 99_000},
        threading.Event(),
    )
    with served(tokenizer, limits=Limits(max_body_bytes=100_000)) as client, ThreadPoolExecutor(70) as pool:
        prepare = client.llm.prepare
        client.llm.prepare = lambda p, **chat: (
            (p != large["messages"] or go_on.wait(60)) and prepare(p, **chat)
        )
        posts = [pool.submit(client.post, CHAT, json=large) for _ in range(70)]
        try:
            assert next(as_completed(posts, 30)).result().status_code == 429
            answer(client, HELLO)
            assert client.get("/health").status_code == 200
        finally:
            go_on.set()
        assert sum(post.result().status_code == 200 for post in posts) >= 64


def test_under_any_asgi_server_a_stream_that_nobody_reads_is_cancelled(tokenizer):
    body = json.dumps({"prompt": "x", "max_tokens": 4000, "ignore_eos": True, "stream": True}).encode()
    scope = {"type": "http", "method": "POST", "path": COMPLETIONS, "headers": [], "query_string": b""}

    async def post(app):
        messages = asyncio.Queue()
        messages.put_nowait({"type": "http.request", "body": body})
        await asyncio.wait_for(app(scope, messages.get, lambda _: asyncio.Event().wait()), 30)

    with served(tokenizer, limits=Limits(max_queue=1, client_timeout=0.05)) as client:
        asyncio.run(post(client.app))
        answer(client, HELLO)
        assert client.llm.stats()["running"] == 0


# Bugs


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("method", ["encode", "submit", "step"])
def test_the_server_outlives_an_unexpected_exception(client, method, stream):
    working = getattr(client.llm, method)

    def fail_once(*_, **__):
        setattr(client.llm, method, working)
        raise KeyError("another client's prompt")

    setattr(client.llm, method, fail_once)
    response = client.post(CHAT, json=HELLO | {"stream": stream})
    assert "server_error" in response.text and "KeyError" in response.text and "prompt" not in response.text
    answer(client, HELLO)
    assert client.get("/health").status_code == 200
