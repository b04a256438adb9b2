"""The examples in the README and the docs, with a tiny model in the place of a real one."""

import ast
import json
import os
import re
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import openai
import openvino as ov
import openvino.opset13 as ops
import pytest

import pagedcl
from pagedcl.cl_kernels.checks.cases import SELFTEST
from pagedcl.cl_kernels.device.program_cache import default_cache_dir
from pagedcl.lowering.nodes import RULES
from tests.exports import model_path, unpack
from tests.models.claims import claims_in
from tests.models.examples import (
    BASH,
    PAGES,
    ROOT,
    RUN_BY_CI,
    activated,
    blocks_of,
    example,
    execute,
    find,
    has_run,
    link_checkout,
    shell,
)
from tests.models.folders import (
    SMOLLM2,
    config_of,
    tensors_of,
    write_chat_model,
    write_checkpoint,
    write_json,
)
from tests.oracle import count_nodes, decoder_inputs, on_cpu, on_device, relative_error

TESTS = [*ROOT.glob("tests/**/test_*.py"), *ROOT.glob("extension/test_*.py")]
CLAIMS = {claim for path in TESTS for claims in claims_in(path).values() for claim in claims}
NOT_PROGRAMS = [("architecture.md", "flowchart"), ("attention.md", "score = softcap")]
TINY = {SMOLLM2: "MODEL"}
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
STARTS = ["The capital of Japan is", "One, two, three,"]


def test_something_runs_every_block():
    claimed = {find(*claim) for claim in [*CLAIMS, *RUN_BY_CI, *NOT_PROGRAMS] if len(claim) == 2}
    assert [block for page in PAGES for block in blocks_of(page) if block not in claimed] == []


def test_something_runs_every_sample():
    """Those in C++ are run by the examples of extension.md."""
    assert [path.name for path in (ROOT / "samples").glob("*.py") if (path.name,) not in CLAIMS] == []


def test_a_test_that_only_names_its_example_fails(pytester):
    pytester.makeconftest((ROOT / "conftest.py").read_text(encoding="utf-8"))
    pytester.makepyfile("""
        from tests.models.examples import example, execute
        def test_names():
            assert example("README.md", "import pagedcl")
        def test_runs():
            execute(example("architecture.md", "@lowers"), {})
    """)
    result = pytester.runpytest_subprocess("-o", f"pythonpath={ROOT}")
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["FAILED *test_names*"])


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page].read_text("utf-8")):
        path = PAGES[page].parent / (target or page)
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]


@pytest.mark.parametrize("page", PAGES)
def test_the_files_that_a_page_names_exist(page):
    folders = [ROOT, *ROOT.glob("cl_kernels/**"), *ROOT.glob("plugin/**"), *ROOT.glob("transformations/**")]
    folders.append(ROOT / "tests" / "exports")
    names = re.findall(r"`([a-z_/]+\.(?:py|cl|cpp|sh))`", PAGES[page].read_text(encoding="utf-8"))
    assert [name for name in names if not any((folder / name).exists() for folder in folders)] == []


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = write_chat_model(tmp_path_factory.mktemp("model"))
    write_json(folder / "config.json", config_of("llama") | {"max_position_embeddings": 2048})
    return folder


@pytest.fixture(scope="module")
def llm(model):
    return pagedcl.LLM(model, prefix_caching=False)


@pytest.fixture
def here(model, tmp_path, monkeypatch):
    """A working folder with the checkout's programs, an IR, and a model that is called MODEL."""
    (tmp_path / "MODEL").symlink_to(model)
    for path in model.glob("openvino_model.*"):
        shutil.copy(path, tmp_path)
    monkeypatch.chdir(link_checkout(tmp_path))
    return tmp_path


def test_the_readmes_program(here, llm, capsys):
    execute(example("README.md", "import pagedcl", TINY), {})
    assert capsys.readouterr().out == "".join(f"{done.text}\n" for done in llm.generate(STARTS, 8))


def test_speculation(here, llm, capsys):
    names = {"pagedcl": pagedcl}
    execute(example("generation.md", "prompt_lookup=True", TINY), names)
    [plain] = llm.generate("One, two, three, four. One, two, three, four. One, two,", 24)
    assert names["done"] == plain
    assert capsys.readouterr().out.startswith(plain.text)


def test_generating(here, llm, capsys):
    names = {}
    execute(example("generation.md", "llm.stream(", TINY), names)
    lines = [f"{done.text} {done.finish_reason}\n" for done in llm.generate(STARTS, 8)]
    assert capsys.readouterr().out == "".join(lines) + llm.generate(QUESTION)[0].text

    execute(example("generation.md", "llm.fork("), names)
    first, second = names["first"].completion, names["second"].completion
    assert (first.finish_reason, second.finish_reason) == ("cancelled", "length")
    assert first.token_ids and second.token_ids[: len(first.token_ids)] == first.token_ids
    assert second.text in capsys.readouterr().out


def test_structured_output_and_a_required_call(here, llm, capsys):
    names = {"pagedcl": SimpleNamespace(LLM=lambda model: llm)}
    execute(example("tools.md", "json_schema=place", {"import pagedcl\n": "", "200": "200, 1, 0"}), names)
    place, call = map(ast.literal_eval, capsys.readouterr().out.splitlines())
    assert call["name"] == "weather" and list(place) == list(call["arguments"]) == ["city"]


@pytest.mark.hub
def test_embedding():
    names = {}
    execute(example("models.md", "pagedcl.Embedder"), names)
    museum, cats = (names["question"] @ answer for answer in names["answers"])
    assert museum > cats + 0.3


def test_the_commands_that_generate(here, llm):
    def answer(prompt):
        return llm.generate([prompt], 512)[0].text

    (here / "questions.txt").write_text(QUESTION[0]["content"], encoding="utf-8")
    printed = shell(example("commands.md", "pagedcl chat"), here, stdin=QUESTION[0]["content"])
    system = [{"role": "system", "content": "Answer in one sentence."}]
    answers = "".join(f"{answer(each)}\n" for each in (QUESTION, "Once upon a time", system + QUESTION))
    assert printed.startswith(answers)
    assert re.search(r"\ndecode +[\d,.]+ tokens/s \(batch 8, 512 tokens", printed.removeprefix(answers))
    assert json.loads((here / "answers.jsonl").read_text(encoding="utf-8"))["text"] == answer(QUESTION)


@contextmanager
def serving(script, stdin=""):
    """Runs a script that ends in `pagedcl serve`. Gives the address, and what was printed until then."""
    *earlier, serve = script.splitlines()
    printed = shell("\n".join(earlier), ".", stdin)
    command = [*BASH, f"exec {serve}"]
    with subprocess.Popen(command, env=activated(), stderr=subprocess.PIPE, text=True) as server:
        try:
            yield next(line for line in server.stderr if line.startswith("Serving at")).split()[-1], printed
        finally:
            server.kill()
    has_run(script)


def test_the_server_and_its_client(here, llm, capsys):
    names = {}
    with serving(example("serving.md", "pagedcl serve", TINY | {"8000": 0})) as (address, _):
        execute(example("serving.md", "import openai", {"http://127.0.0.1:8000/v1": address}), names)
        assert capsys.readouterr().out == llm.generate(QUESTION, 32)[0].text

        place = {"type": "object", "properties": {"city": {"const": "Paris"}}, "required": ["city"]}
        names["weather"] = {"type": "function", "function": {"name": "weather", "parameters": place}}
        execute(example("tools.md", "client.chat"), names)
    name, arguments = capsys.readouterr().out.split(" ", 1)
    assert (name, json.loads(arguments)) == ("weather", {"city": "Paris"})


def test_the_readmes_chat_and_server(here, llm):
    script = example("README.md", "pagedcl chat", {"qwen3-int4": "MODEL", "8000": 0})
    with serving(script, stdin=QUESTION[0]["content"]) as (address, printed):
        assert [model.id for model in openai.OpenAI(base_url=address, api_key="-").models.list()] == ["MODEL"]
    assert "* OCL." in printed and printed.endswith(f"{llm.generate(QUESTION, 512)[0].text}\n")


@pytest.mark.export
@pytest.mark.thorough  # starting the exporter is slow
def test_the_readmes_export(tmp_path):
    write_checkpoint(tmp_path / "tiny", config_of("qwen3"), tensors_of("qwen3"))
    script = example("README.md", "optimum-cli", {"Qwen/Qwen3-4B": "tiny --task text-generation-with-past"})
    shell(script, tmp_path, python=os.environ["PAGEDCL_EXPORT_PYTHON"])
    exported = ov.Core().read_model(tmp_path / "qwen3-int4" / "openvino_model.xml")
    assert any(node.get_output_element_type(0) == ov.Type.u4 for node in exported.get_ops())
    assert pagedcl.transformations.page_attention(exported).paged


def test_the_plugin_and_its_state(here):
    oracle = on_cpu("openvino_model.xml").create_infer_request()
    inputs = decoder_inputs(oracle, [[5, 6, 7]], [[1] * 3])
    names = {"ids": "input_ids", "mask": "attention_mask", "positions": "position_ids", "beams": "beam_idx"}
    names = {name: inputs[key] for name, key in names.items()}
    execute(example("plugin.md", "pagedcl.Core()"), names)
    tolerance = 1e-2 if pagedcl.get_device().caps.is_gpu else 1e-4  # the example leaves the precision open
    assert relative_error(names["logits"], oracle.infer(inputs)[0]) < tolerance

    names["another_request"] = names["compiled"].create_infer_request()
    execute(example("plugin.md", "query_state()"), names)
    inputs = decoder_inputs(oracle, [[8]], [[1] * 4])
    assert relative_error(names["another_request"].infer(inputs)[0], oracle.infer(inputs)[0]) < tolerance


def test_transforming(tmp_path):
    shutil.copytree(unpack("gpt_oss"), tmp_path, dirs_exist_ok=True)
    transcript = example("transformations.md", "$ pagedcl transform")
    command, shown = transcript.removeprefix("$ ").split("\n", 1)
    assert shell(command, tmp_path) == shown
    has_run(transcript)
    assert count_nodes(pagedcl.Core().read_model(tmp_path / "paged.xml"), "PagedAttention") == 2

    names = {"model": ov.Core().read_model(model_path("gpt_oss"))}
    execute(example("transformations.md", "page_attention(model)"), names)
    assert [count_nodes(names[name], "PagedAttention") for name in ("model", "paged")] == [0, 2]
    assert names["rewrite"].paged and names["rewrite"].layers[0].sliding_window == 8


def test_transforming_to_custom_ops(here):
    printed = shell(example("custom-ops.md", "pagedcl transform"), here)
    assert json.loads(printed.split("compile it for GPU with ")[1])["CONFIG_FILE"].endswith("gpu.layers.xml")
    assert {path.name for path in here.glob("gpu.*")} >= {"gpu.xml", "gpu.bin", "gpu.layers.xml"}
    assert len(list(here.glob("*.cl"))) == 4


def test_the_attention_library(device):
    """Every value is 1 or 0, so each result is the share of a row's attention that goes to the ones."""
    names = {}
    execute(example("attention.md", "new_cache(num_blocks=64)"), names)
    np.testing.assert_allclose(names["out"], np.ones((25, 8 * 128)), atol=1e-3)
    guest = dict(names)
    execute(example("attention.md", "get_device(queue)"), guest)
    np.testing.assert_array_equal(guest["out"].get(), names["out"].reshape(25, 8, 128))
    execute(example("attention.md", "return_scores=True"), guest)
    np.testing.assert_allclose(guest["out"][:, 0], [5 / 6, 5 / 7, 5 / 7, 20 / 21], atol=1e-3)
    np.testing.assert_allclose(guest["scores"], [16 / 7] * 6 + [8 / 7] * 2 + [8 / 21] * 21, rtol=1e-3)
    execute(example("attention.md", "merge_states"), names)  # it checks itself

    execute(example("attention.md", "reserve_plan"), names)
    np.testing.assert_allclose(device.download(names["out"].buffer, (1024,), np.float16), 20 / 24, atol=1e-3)
    execute(example("attention.md", "BlockTable("), names)
    zeros = (np.zeros((1, width), np.float16) for width in (1536, 384, 256))
    np.testing.assert_allclose(
        names["attention"].run(names["plan"], *zeros, names["cache"]), 20 / 25, atol=1e-3
    )

    execute(example("attention.md", "latent=True"), names)
    np.testing.assert_allclose(names["out"], np.ones((1, 16 * 512)), atol=1e-3)


def test_adding_an_op(monkeypatch):
    x, values = ops.parameter([9], np.float32), np.linspace(-2, 2, 9, dtype=np.float32)
    model = ov.Model([ops.selu(x, np.float32([1.5]), np.float32([2]))], [x])
    with pytest.raises(pagedcl.ModelError, match="Selu"):
        on_device(model)
    with monkeypatch.context() as patch:
        patch.setitem(RULES, "Selu", None)  # so that the example's rule is removed again
        execute(example("architecture.md", "@lowers"), {})
        np.testing.assert_allclose(on_device(model)(values)[0], on_cpu(model)(values)[0], atol=1e-5)


def test_adding_a_pass():
    x = ops.parameter([3], np.float32)
    model = ov.Model([ops.negative(ops.negative(ops.negative(ops.relu(x))))], [x])
    execute(example("architecture.md", "NodePass"), {"model": model})
    assert count_nodes(model, "Negative") == 1
    assert on_cpu(model)(np.float32([-1, 0, 2]))[0].tolist() == [0, 0, -2]


def test_from_an_intel_driver_to_a_sample(here, llm):
    """On whichever device there is: the commands are the same."""
    printed = shell(example("intel.md", "pagedcl selftest", TINY), here)
    assert len(re.findall(r" ok +error", printed)) == len(SELFTEST)
    assert f"all passed\n{llm.generate(QUESTION, 512)[0].text}\n" in printed
    assert float(printed.split("largest difference:")[1]) < 5e-3


def test_tuning_and_measuring(here):
    cache = here / "cache"  # other tests must not meet what is tuned here, but the programs can be shared
    cache.mkdir()
    (default_cache_dir() / "programs").mkdir(parents=True, exist_ok=True)
    (cache / "programs").symlink_to(default_cache_dir() / "programs")
    script = example("intel.md", "pagedcl tune", TINY | {"pagedcl tune": "pagedcl tune --seconds 0"})
    printed = shell(script, here, PAGEDCL_CACHE_DIR=str(cache))
    assert re.search(r"attention, .* tried\)\n(.*\n)+prefill .*\ndecode +[\d,.]+ tokens/s", printed)
    assert Path(re.search("stored in (.*)", printed)[1]).is_file()


@pytest.mark.ocloc
def test_reading_intels_assembly(tmp_path):
    shell(example("intel.md", "ocloc compile"), tmp_path)
    assembly = "".join(path.read_text() for path in tmp_path.glob("dump/*.asm"))
    assert "dpas" in assembly and "numGRF=256" in assembly


def test_the_attention_benchmark(here):
    script = example("performance.md", "benchmarks.attention").strip() + " --only 'decode, 8 x' --shrink 256"
    assert shell(script, here).strip() == (here / "build/attention/attention.md").read_text("utf-8").strip()


def beside_a_peer(script, folder):
    """The benchmark's figures, from the environment that has the peers. It fails if its tokens are wrong."""
    script = f"{script.strip()} --new-tokens 8 --repeats 1 --json out.json"
    shell(script, folder, python=os.environ["PAGEDCL_EXPORT_PYTHON"])
    results = json.loads((folder / "out.json").read_text(encoding="utf-8"))["results"]
    assert results[0]["peer"]["decode tokens/s"] > 0
    assert all(result["checks"].keys() >= {"decode", "prefill"} for result in results)
    return results[0]["peer"]


@pytest.mark.export
def test_the_model_benchmark_beside_transformers(here):
    smaller = {"8b": "tiny", "128": 16, "8 64": 2, "256": 3}
    script = example("performance.md", "benchmarks.model 8b", smaller).strip()
    peer = beside_a_peer(f"{script} --cached 16 --prefill 16", here)
    assert peer["log-probability difference"] < 0.01


@pytest.mark.export
def test_the_model_benchmark_beside_genai(here):
    folder = Path(os.environ["PAGEDCL_EXPORTS"], "smollm2-fp16")
    script = example("performance.md", "benchmarks.model FOLDER", {"FOLDER": folder, "128": 16})
    assert beside_a_peer(script, here)["worst gap to the reference"] < 1
