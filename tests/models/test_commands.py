"""The commands that run a model, on a tiny one."""

import io
import json
import re
import shutil
import sys

import pytest

import pagedcl
from pagedcl.cl_kernels.tuning.search import Finding
from pagedcl.cli import main
from pagedcl.cli.prompt_file import read_prompts
from pagedcl.cli.terminal import print_answer
from pagedcl.engine import Completion
from tests.models.folders import CHAT_TEMPLATE, write_chat_model, write_json

SMALL = ["--precision", "f32", "--max-batched-tokens", "16"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(write_chat_model(tmp_path_factory.mktemp("chat model")))


@pytest.fixture(scope="module")
def answer(folder):
    llm = pagedcl.LLM(folder, config={"INFERENCE_PRECISION_HINT": "f32"}, max_batched_tokens=16)
    return lambda prompt, **options: llm.generate([prompt], 6, **options)[0].text


@pytest.fixture
def run(folder, capsys, monkeypatch):
    def run(command, *arguments, stdin=""):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin.encode()), "utf-8"))
        assert main([command, folder, *arguments, *SMALL, "--max-new-tokens=6"]) == 0
        return capsys.readouterr()

    return run


def said(*texts):
    return [{"role": ["user", "assistant"][turn % 2], "content": text} for turn, text in enumerate(texts)]


def test_generate(run, answer):
    output = run("generate", "--system", "be brief", "hello")
    assert output.out == answer([{"role": "system", "content": "be brief"}, *said("hello")]) + "\n"
    assert re.fullmatch(r"\[\d+ prompt tokens in .* s; 6 new, [\d.]+ tokens/s; cut off.*\]\n", output.err)
    output = run("generate", "-", "--raw", "--temperature=2", "--seed=5", stdin="a\r\nb\r\n")
    assert output.out == answer("a\nb", temperature=2, seed=5) + "\n"


def test_generate_with_drafts(run, answer, folder, monkeypatch):
    made = []
    monkeypatch.setattr(
        "pagedcl.cli.llm_arguments.LLM", lambda *a, **k: made.append(pagedcl.LLM(*a, **k)) or made[0]
    )
    output = run("generate", "hello", "--ignore-eos", "--prompt-lookup", "--draft-model", folder)
    assert output.out == answer(said("hello"), ignore_eos=True) + "\n"
    assert len(made[0]._pipeline.speculator.drafters) == 2 and made[0].stats()["accepted_tokens"]


def test_a_draft_model_with_another_tokenizer_is_refused(folder, tmp_path, capsys):
    other = shutil.copytree(folder, tmp_path / "other")
    tokenizer = json.loads((other / "tokenizer.json").read_text(encoding="utf-8"))
    vocabulary = tokenizer["model"]["vocab"]
    names = list(vocabulary)[-20:]
    vocabulary.update(zip(names, [vocabulary[name] for name in reversed(names)], strict=True))
    write_json(other / "tokenizer.json", tokenizer)
    assert main(["generate", folder, "hello", "--draft-model", str(other)]) == 1
    assert "same tokenizer" in capsys.readouterr().err


def test_generate_from_a_file(run, answer, tmp_path):
    prompts = ["one", said("two", "2", "three"), [5, 6]]
    lines = [prompts[0], {"messages": prompts[1]}, {"prompt": prompts[2], "id": 3}]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    records = [
        json.loads(line) for line in run("generate", "-f", str(tmp_path / "in.jsonl")).out.splitlines()
    ]
    assert [record["prompt"] for record in records] == prompts
    assert [record["text"] for record in records] == [answer(each) for each in (said("one"), *prompts[1:])]


def test_every_field_of_a_line_and_every_flag_is_used(run, answer):
    brief = {"role": "system", "content": "be brief"}
    lines = [
        {"messages": said("one"), "id": "a\x9b"},
        {"prompt": "one", "max_tokens": 2.0, "temperature": None},
        {"prompt": "one", "temperature": 2, "seed": 5},
    ]
    printed = run("generate", "-f", "-", "--system", "be brief", stdin="\n".join(map(json.dumps, lines))).out
    whole, short, sampled = map(json.loads, printed.splitlines())
    assert whole["id"] == "a\x9b" and "\x9b" not in printed
    assert whole["text"] == answer([brief, *said("one")]) != answer(said("one"))
    assert short["text"] != whole["text"] and whole["text"].startswith(short["text"])
    assert sampled["text"] == answer([brief, *said("one")], temperature=2, seed=5) != whole["text"]


@pytest.mark.parametrize(
    ("name", "content", "prompts"),
    [
        ("in.txt", '"one"\n{"id": 1, "prompt": "two"}', ["one", {"id": 1, "prompt": "two"}]),
        ("pipe", '"one"\n[1, 2]', ["one", [1, 2]]),
        ("pipe", '"one" or two?\n{x}\n12', ['"one" or two?', "{x}", "12"]),
        ("in.txt", '"one"', ['"one"']),
    ],
)
def test_json_lines_are_known_by_their_content(tmp_path, name, content, prompts):
    (tmp_path / name).write_text(content)
    assert list(read_prompts(str(tmp_path / name)).values()) == prompts


@pytest.mark.parametrize("terminal", [True, False])
def test_escapes_in_an_answer_reach_a_file_but_not_a_terminal(capsys, monkeypatch, terminal):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: terminal)
    texts = ["a\x1b", "]0;title\x07\x9b2J\r", "\n\té"]
    assert print_answer(Completion(0, text=text) for text in texts) == "".join(texts)
    shown = "a\\x1b]0;title\\x07\\x9b2J\n\té" if terminal else "".join(texts)
    assert capsys.readouterr().out == shown + "\n"


def test_escapes_in_errors_and_file_names_are_spelled_out(folder, capsys, tmp_path, monkeypatch):
    assert main(["generate", folder, "-f", "\x1b[2J.txt"]) == 1
    with pytest.raises(SystemExit):
        main(["generate", folder, "hi", "\x1b[2J.txt"])
    copy = shutil.copytree(folder, tmp_path / "\x1b[2J")
    write_json(copy / "adapter_config.json", {})
    (copy / "chat_template.jinja").write_text("{{ raise_exception('\x1b[2J') }}")
    assert main(["chat", str(copy), *SMALL]) == 1
    printed = capsys.readouterr().err
    assert "\x1b" not in printed and printed.count("\\x1b[2J") == 4 and "pagedcl: warning: " in printed


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("", "chat template is empty"),
        (CHAT_TEMPLATE.replace("messages", "messages[-1:]"), "leaves out message 1, whose role is system"),
    ],
)
def test_a_template_that_would_lose_the_chat_is_refused(folder, capsys, tmp_path, template, cause):
    copy = shutil.copytree(folder, tmp_path / "copy")
    (copy / "chat_template.jinja").write_text(template)
    assert main(["generate", str(copy), "hi", *(["--system=be brief"] if template else []), *SMALL]) == 1
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_prompt_files_as_people_save_them(tmp_path, encoding, newline):
    (tmp_path / "in.txt").write_text('Où?  \n\n"two"\u2028too\n', encoding, newline=newline)
    assert read_prompts(str(tmp_path / "in.txt")) == {1: "Où?", 3: '"two"\u2028too'}


def test_chat_remembers_until_it_is_reset(run, answer):
    first = answer(said("hi"))
    expected = [first, answer(said("hi", first, "more")), answer(said("more"))]
    assert expected[1] != expected[2]
    assert run("chat", stdin="hi\n\nmore\n/reset\nmore\n/exit\nunread\n").out == "\n".join(expected) + "\n"


def test_chat_forgets_the_oldest_turns_and_survives_a_question_that_is_too_long(run, answer):
    output = run("chat", "--context-limit=40", stdin=f"hi\n{'x' * 50}\nmore\n")
    assert output.out == f"{answer(said('hi'))}\n{answer(said('more'))}\n"
    assert "context is 40" in output.err and "oldest turns are forgotten" in output.err


def test_bench(folder, capsys):
    assert main(["bench", folder, *SMALL, "--prompt-tokens=16", "--new-tokens=2", "--repeats=1"]) == 0
    assert re.search(r"prefill +[\d,.]+ tokens/s.*\ndecode +[\d,.]+ tokens/s", capsys.readouterr().out)


def test_bench_names_the_flags_that_pass_the_context(folder, capsys):
    assert main(["bench", folder, *SMALL]) == 1
    assert "--new-tokens add up to 544; the model's context is 512" in capsys.readouterr().err


def test_tune_without_a_model_follows_the_config(capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("PAGEDCL_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("pagedcl.cli.tune.tune", lambda *_: Finding({}, 1, 0, 0))
    assert main(["tune", "--precision=f16", "--config=KV_CACHE_PRECISION=u4"]) == 0
    assert capsys.readouterr().out.count("64/64, f16 over u4") == 2
    assert main(["tune", "--config=KV_PRECISION=u4"]) == 1


def test_transform_refuses_a_file_of_weights(folder, capfd):
    assert main(["transform", f"{folder}/openvino_model.bin"]) == 1
    [line] = capfd.readouterr().err.splitlines()
    assert "name an IR's .xml file" in line


def test_serve_names_its_extra(folder, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert main(["serve", folder]) == 1
    assert "pip install '.[serve]'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("", "hold a conversation"),
        ("generate model What is it?", "is it?; put text that has spaces in quotes"),
        ("generate model hi --max-tokens 3", "--max-tokens 3; see --help"),
    ],
)
def test_a_wrong_command_line_gets_advice(capsys, words, advice):
    with pytest.raises(SystemExit, match="2"):
        main(words.split())
    assert advice in capsys.readouterr().err


def test_devices(device, capsys):
    assert main(["devices"]) == 0
    assert f"* {device.id}  {device.caps.name}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "content", "cause"),
    [
        ([], b"", "either a PROMPT or --prompts"),
        ([" "], b"", "the prompt is empty"),
        (["hi", "--top-p", "2"], b"", "top_p must be"),
        (["hi", "--device", "no such thing"], b"", "no OpenCL device"),
        (["hi", "--config", "CACHE_DIR"], b"", "KEY=VALUE"),
        (["hi", "--cache-size", "9000TiB"], b"", "too little for"),
        (["-f", "missing.txt"], b"", "error: missing.txt: No such file"),
        (["-f", "in.txt"], b"\n \n", "no prompts"),
        (["-f", "in.txt"], b"fine\ncaf\xe9\n", "line 2: this is not UTF-8"),
        (["-f", "in.txt"], "wide".encode("utf-16-le"), "NUL"),
        (["-f", "in.txt", "--num-blocks=2"], b"fine\n\n" + b"x" * 40, "line 3: the prompt has"),
        (["-f", "in.jsonl"], b'"fine"\n{"prompt": ', "line 2: not valid JSON"),
        (["-f", "in.jsonl"], b'{"question": "?"}', "line 1: expected"),
        (["-f", "in.jsonl"], b'{"prompt": "a", "tools": []}', "line 1: 'tools' would not be used"),
        (["-f", "in.jsonl"], b'{"prompt": "a", "messages": "b"}', "not both"),
        (["-f", "in.jsonl"], b'{"prompt": "a", "prompt": "b"}', "'prompt' is given twice"),
        (["-f", "in.jsonl"], b'{"prompt": "a", "top_p": 2}', "line 1: top_p must be"),
        (
            ["-f", "in.jsonl"],
            b'[{"role": "user", "content": "", "images": ["a.png"]}]',
            "no use for a message's",
        ),
        (["-f", "in.jsonl", "--system=a"], b'[{"role": "system", "content": "b"}]', "of its own"),
        (["-f", "in.jsonl"], b'[{"role": "user", "content": "", "age": 3}]', "a message's 'age'"),
        (["-f", "in.jsonl", "--raw"], b'[{"role": "user", "content": "b"}]', "--raw turns off"),
        (["-f", "in.jsonl", "--system=a"], b"[5, 6]", "--system needs"),
        (["-f", "-"], b'[\n {\n  "prompt": "a"\n }\n]', "line 1: not valid JSON"),
        (["-"], b'{"prompt": "a"}\n{"prompt": "b"}\n', "--prompts -"),
    ],
)
def test_a_mistake_is_one_line(folder, capsys, tmp_path, monkeypatch, arguments, content, cause):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content)))
    for name in "in.txt", "in.jsonl":
        (tmp_path / name).write_bytes(content)
    assert main(["generate", folder, *arguments, *SMALL]) == 1
    output = capsys.readouterr()
    assert output.out == "" and output.err.count("\n") == 1 and cause in output.err
