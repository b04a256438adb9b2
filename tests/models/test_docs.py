"""The examples in the README and the docs, with a tiny model in the place of a real one."""

import io
import re
import shlex
from pathlib import Path

import numpy as np
import openvino as ov
import pytest

import pagedcl
from pagedcl import cli
from tests.models.folders import SMOLLM2, examples_of, write_chat_model

ROOT = Path(__file__).parents[2]
PAGES = ["../README.md", *sorted(path.name for path in (ROOT / "docs").glob("*.md"))]
# These pages' Python needs a server or OpenVINO's GPU plugin, or has a check of its output, in other tests.
RUN_ELSEWHERE = {"generation.md", "serving.md", "custom-ops.md"}
# These run for minutes or for ever. Their own tests run them; here only their flags are checked.
LONG_COMMANDS = {"serve", "selftest", "tune", "bench"}


def text_of(page):
    return (ROOT / "docs" / page).read_text(encoding="utf-8")


@pytest.fixture
def in_model_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(write_chat_model(tmp_path))


@pytest.mark.parametrize("page", [page for page in PAGES if examples_of(page) and page not in RUN_ELSEWHERE])
def test_python_examples(page, in_model_folder):
    ids = np.array([[5, 6, 7]])
    given = {"ids": ids, "mask": np.ones_like(ids), "positions": ids - 5, "beams": np.zeros(1, np.int32)}
    given["model"] = ov.Core().read_model("openvino_model.xml")
    if "another_request" in text_of(page):
        given["another_request"] = pagedcl.Core().compile_model(given["model"], "OCL").create_infer_request()
    exec(examples_of(page).replace(SMOLLM2, "."), given)


def commands():
    for page in PAGES:
        for block in re.findall(r"^```(?:sh|console)\n(.*?)^```", text_of(page), re.DOTALL | re.MULTILINE):
            yield from re.findall(r"(?:^|\$ |bin/)pagedcl ([^#>&\n]+)", block, re.MULTILINE)


@pytest.mark.parametrize("command", sorted({command.strip() for command in commands()}))
def test_commands(command, in_model_folder, monkeypatch):
    words = ["." if word in ("MODEL", SMOLLM2) else word for word in shlex.split(command)]
    if words[0] in LONG_COMMANDS:
        assert cli._parse(words).run
        return
    Path("questions.txt").write_text("Why?\n", encoding="utf-8")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"Why?\n"), "utf-8"))
    assert cli.main(words + ["--max-new-tokens=2"] * (words[0] in ("generate", "chat"))) == 0


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text_of(page)):
        path = (ROOT / "docs" / page).parent / (target or Path(page).name)
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]
