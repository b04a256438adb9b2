"""A real `pagedcl serve` process on loopback, driven by the official client."""

import asyncio
import contextlib
import http.client
import json
import re
import signal
import socket
import subprocess
import sys
import time
from unittest import mock
from urllib.parse import urlsplit

import openai
import pytest

import pagedcl
from pagedcl.cli import main
from tests.models.folders import write_chat_model

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's view of /v1/completions

KEY = "not a secret"
QUEUE = 80
HELLO = [{"role": "user", "content": "hello"}]
ENDLESS = {"model": "tiny", "max_tokens": 100_000, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("served"))


@pytest.fixture(scope="module")
def llm(folder):
    return pagedcl.LLM(folder, config={"INFERENCE_PRECISION_HINT": "f32"}, max_batched_tokens=16)


@contextlib.contextmanager
def serving(folder, *flags):
    command = [
        sys.executable,
        "-m",
        "pagedcl",
        "serve",
        str(folder),
        "--port=0",
        "--name=tiny",
        "--api-key",
        KEY,
    ]
    command += ["--precision=f32", "--max-batched-tokens=16", "--context-limit=200000", "--num-blocks=8192"]
    command += [f"--max-queue={QUEUE}", "--max-body=1MB", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            lines = []
            while not (address := re.search(r"http://127\.0\.0\.1:\d+/v1", "".join(lines))):
                lines.append(process.stderr.readline())
                assert lines[-1], lines
            yield process, openai.OpenAI(base_url=address[0], api_key=KEY, max_retries=0, timeout=120)
        finally:
            process.kill()
        assert "Traceback" not in process.stderr.read()


@pytest.fixture(scope="module")
def client(folder):
    with serving(folder) as (_, client):
        yield client


def connect(client):
    return http.client.HTTPConnection(urlsplit(str(client.base_url)).netloc, timeout=120)


def fetch(client, path, body=None, **headers):
    with contextlib.closing(connect(client)) as connection:
        headers |= {"Authorization": f"Bearer {KEY}"} if path.startswith("/v1") else {}
        connection.request("GET" if body is None else "POST", path, body, headers)
        response = connection.getresponse()
        return response.status, response.read().decode()


def wait_for(client, condition):
    """The server's metrics, once they satisfy the condition."""
    for _ in range(1200):
        samples = re.findall(r"^pagedcl_(\w+) (.*)$", fetch(client, "/metrics")[1], re.MULTILINE)
        if condition(metrics := {name: float(value) for name, value in samples}):
            return metrics
        time.sleep(0.05)
    raise AssertionError(metrics)


def is_idle(metrics):
    return metrics["running"] == metrics["waiting"] == 0 and metrics["free_blocks"] == metrics["num_blocks"]


def test_models_and_health(client):
    assert [model.id for model in client.models.list()] == [client.models.retrieve("tiny").id] == ["tiny"]
    assert fetch(client, "/health") == (200, '{"status":"ok"}')


def test_completions(client, llm):
    options = {"temperature": 1.5, "seed": 4, "n": 2, "logprobs": 1}
    expected = llm.generate(["one", "and two"], 5, **options)
    request = {"model": "tiny", "prompt": ["one", "and two"], "max_tokens": 5, "echo": False, **options}
    reply = client.completions.create(**request)
    assert [(c.text, c.finish_reason) for c in reply.choices] == [(e.text, e.finish_reason) for e in expected]
    assert reply.choices[3].logprobs.token_logprobs == pytest.approx(
        [each.chosen for each in expected[3].logprobs], abs=1e-4
    )
    assert reply.usage.prompt_tokens == expected[0].prompt_tokens + expected[2].prompt_tokens
    assert reply.usage.completion_tokens == sum(len(done.token_ids) for done in expected)

    texts = [""] * 4
    for chunk in client.completions.create(**request, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [done.text for done in expected]


def test_chat(client, llm):
    [expected] = llm.generate(HELLO, 8, logprobs=2)
    reply = client.chat.completions.create(
        model="tiny", messages=HELLO, max_tokens=8, logprobs=True, top_logprobs=2
    )
    [choice] = reply.choices
    assert (choice.message.role, choice.message.content) == ("assistant", expected.text)
    assert [top.logprob for top in choice.logprobs.content[0].top_logprobs] == pytest.approx(
        list(expected.logprobs[0].top.values()), abs=1e-4
    )

    parts = [{"role": "user", "content": [{"type": "text", "text": "hello"}]}]
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = client.chat.completions.create(
        model="tiny", messages=parts, max_completion_tokens=8, **streaming
    )
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected.text
    assert chunks[-1].choices[0].finish_reason == "length"
    assert last.usage.total_tokens == reply.usage.total_tokens == expected.prompt_tokens + 8
    assert last.usage.prompt_tokens_details.cached_tokens == 16


def test_many_clients_get_their_own_answers_while_some_leave(client, llm):
    prompts = [f"client {number}" for number in range(64)]
    expected = [done.text for done in llm.generate(prompts, 8)]

    async def ask(client, number):
        if number % 4 == 3:
            async with await client.completions.create(
                prompt=prompts[number], stream=True, **ENDLESS
            ) as stream:
                return expected[number].startswith((await anext(stream)).choices[0].text)
        reply = await client.completions.create(model="tiny", prompt=prompts[number], max_tokens=8)
        return reply.choices[0].text == expected[number]

    async def ask_all():
        async with openai.AsyncOpenAI(base_url=client.base_url, api_key=KEY, max_retries=0) as concurrent:
            return await asyncio.gather(*(ask(concurrent, number) for number in range(64)))

    assert len(set(expected)) > 16
    assert asyncio.run(ask_all()) == [True] * 64
    assert wait_for(client, is_idle)["generated_tokens_total"] < ENDLESS["max_tokens"]


def test_a_full_queue_refuses_until_a_client_that_has_had_no_reply_leaves(client):
    body = {"prompt": "x", "n": QUEUE, "max_tokens": 100_000, "ignore_eos": True}
    with contextlib.closing(connect(client)) as connection:
        connection.request("POST", "/v1/completions", json.dumps(body), {"Authorization": f"Bearer {KEY}"})
        wait_for(client, lambda metrics: metrics["running"] > 0)
        with pytest.raises(openai.RateLimitError):
            client.completions.create(model="tiny", prompt="x")
    wait_for(client, is_idle)
    assert client.completions.create(model="tiny", prompt="x", max_tokens=1).usage.completion_tokens == 1


@pytest.mark.parametrize(
    ("changes", "status", "cause"),
    [
        ({"model": "other"}, 404, "model_not_found"),
        ({"extra_headers": {"Authorization": "Bearer wrong"}}, 401, "invalid_api_key"),
        ({"messages": [{"role": "user", "content": "x" * 140_000}]}, 400, "context_length_exceeded"),
        ({"messages": [{"role": "user", "content": "x" * 1_000_001}]}, 413, "larger than 1,000,000"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "messages.0.content"),
        ({"messages": []}, 400, "messages"),
        ({"tools": [{"type": "function"}]}, 400, "a tool's name"),
        ({"logit_bias": {"1": 500}, "stream": True}, 400, "a value in logit_bias"),
        ({"temperature": -1, "stream": True}, 400, "temperature must be"),
        ({"max_tokens": "5"}, 400, "max_tokens"),
        ({"n": QUEUE + 1}, 400, f"at most {QUEUE}"),
    ],
)
def test_refusals(client, changes, status, cause):
    with pytest.raises(openai.APIStatusError) as refusal:
        client.chat.completions.create(**{"model": "tiny", "messages": HELLO, **changes})
    assert refusal.value.status_code == status and cause in str(refusal.value.body)
    assert set(refusal.value.body) == {"message", "type", "param", "code"}


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("/v1/completions", b"{", 400),
        ("/v1/completions", b"[]", 400),
        ("/v1/completions", b'{"prompt": "\\ud800"}', 400),
        ("/v1/completions", b'{"prompt": [128]}', 400),
        ("/v1/completions", b'{"prompt": "x", "top_p": NaN}', 400),
        ("/v1/completions", None, 405),
        ("/v1/embeddings", b"{}", 404),
    ],
)
def test_malformed_requests(client, path, body, status):
    answered, text = fetch(client, path, body)
    assert answered == status and json.loads(text)["error"]["message"]


@pytest.mark.parametrize(
    ("host", "status"),
    [
        *(
            (host, 200)
            for host in ("localhost:1", "LOCALHOST.", "[::1]:1", "0.0.0.0", "host.docker.internal")
        ),
        *((host, 403) for host in ("page.example:1", "localhost.page.example", "127.0.0.1.page.example")),
    ],
)
def test_on_loopback_a_foreign_host_is_refused(client, host, status):
    assert fetch(client, "/v1/models", Host=host)[0] == fetch(client, "/metrics", Host=host)[0] == status


@pytest.mark.parametrize(
    ("flags", "hosts"),
    [(["--host=0.0.0.0"], None), (["--host=0.0.0.0", "--allow-host=a.example"], ["0.0.0.0", "a.example"])],
)
def test_on_a_network_any_host_is_served_unless_some_are_named(flags, hosts):
    with (
        mock.patch("pagedcl.cli.serve._bound") as bound,
        mock.patch("pagedcl.cli.llm_arguments.open_llm"),
        mock.patch("pagedcl.server.app.create_app") as create_app,
        mock.patch("pagedcl.server.connections.serve"),
    ):
        bound().__enter__().getsockname.return_value = ("0.0.0.0", 8000)
        assert main(["serve", "model", *flags]) == 0
    assert create_app.call_args.kwargs["allowed_hosts"] == hosts


def test_a_port_in_use_is_refused(folder, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", str(folder), f"--port={taken.getsockname()[1]}"]) == 1
    assert "cannot listen" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform == "win32", reason="SIGTERM cannot be caught there")
def test_shutdown_drains(folder):
    with serving(folder) as (process, client):
        stream = client.completions.create(prompt="x", stream=True, **ENDLESS | {"max_tokens": 1000})
        next(stream)
        process.send_signal(signal.SIGTERM)
        assert len(list(stream)) == 999
        assert process.wait(60) == -signal.SIGTERM


@pytest.mark.skipif(sys.platform == "win32", reason="SIGINT cannot be sent there")
def test_ctrl_c_while_draining_stops_at_once(folder):
    with serving(folder) as (process, client):
        stream = client.completions.create(prompt="x", stream=True, **ENDLESS)
        next(stream)
        while process.poll() is None:
            process.send_signal(signal.SIGINT)
            time.sleep(0.2)
        assert process.returncode == 130


def posted(**body):
    content = json.dumps(body).encode()
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {KEY}\r\n"
    return f"{head}Content-Length: {len(content)}\r\n\r\n".encode() + content


UNREAD = posted(prompt="x", n=8, max_tokens=100_000, ignore_eos=True, logprobs=20, stream=True)
HALF_A_BODY = posted(prompt="x")[:-5]
HALF_A_HEADER = b"GET /health HTTP/1.1\r\nHo"


@pytest.fixture
def stall():
    """Opens a connection that sends some bytes, and then does nothing."""
    with contextlib.ExitStack() as stack:

        def stall(client, data):
            connection = stack.enter_context(
                socket.create_connection(("127.0.0.1", client.base_url.port), 60)
            )
            connection.sendall(data)
            return connection

        yield stall


def read_until_closed(connection):
    received = b""
    with contextlib.suppress(ConnectionResetError):
        while part := connection.recv(2**16):
            received += part
    return received


def test_clients_that_stall_lose_their_connections_and_their_slots(folder, stall):
    with serving(folder, "--client-timeout=1") as (_, client):
        unread = stall(client, UNREAD)
        silent, half_a_header, half_a_body = (
            stall(client, data) for data in (b"", HALF_A_HEADER, HALF_A_BODY)
        )
        second_request = stall(client, HALF_A_HEADER + b"st: localhost\r\n\r\n" + HALF_A_HEADER)
        assert read_until_closed(silent) == read_until_closed(half_a_header) == b""
        assert read_until_closed(half_a_body).startswith(b"HTTP/1.1 408")
        assert read_until_closed(second_request).endswith(b'{"status":"ok"}')
        wait_for(client, lambda metrics: metrics["generated_tokens_total"] > 8 and is_idle(metrics))
        assert b"[DONE]" not in read_until_closed(unread)
        assert (
            len(client.completions.create(model="tiny", prompt="x", n=QUEUE, max_tokens=1).choices) == QUEUE
        )


@pytest.mark.skipif(sys.platform == "win32", reason="SIGTERM cannot be caught there")
def test_clients_that_stall_keep_out_neither_others_nor_the_end(folder, stall):
    flags = ["--client-timeout=1000", "--shutdown-timeout=0.2", "--max-connections=8"]
    with serving(folder, *flags) as (process, client):
        stream = client.completions.create(prompt="x", stream=True, **ENDLESS)
        next(stream)
        idle = [stall(client, HALF_A_HEADER) for _ in range(8)]
        assert read_until_closed(idle[0]) == b""  # it made room; the stream is older, but is being answered
        stall(client, UNREAD), stall(client, HALF_A_BODY)
        wait_for(client, lambda metrics: metrics["running"] == 9 and metrics["generated_tokens_total"] > 800)
        process.send_signal(signal.SIGTERM)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert process.wait(60) == -signal.SIGTERM
