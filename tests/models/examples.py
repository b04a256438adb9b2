"""The code blocks of the README and the docs, and the samples: what tests and .ci/run take from them.

What `example` or `sample` hands out counts as run once `shell`, `execute` or `has_run` has seen it succeed.
`python -m tests.models.examples LOG PAGE PHRASE` runs the shell block that has the phrase, and logs it.
With the log alone, it fails unless that has all of RUN_BY_CI.
"""

import os
import runpy
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
BASH = ["bash", "-e", "-o", "pipefail", "-c"]
RUN_BY_CI = [("intel.md", "pip install"), ("README.md", "pagedcl generate"), ("README.md", "pytest")]
RAN = set()  # as the arguments of `example` and `sample`
_handed_out = {}


class Block(NamedTuple):
    page: str
    line: int
    language: str
    text: str


def blocks_of(page):
    """Fenced or indented, in a list or not."""
    tokens = MarkdownIt().parse(PAGES[page].read_text(encoding="utf-8"))
    code = (token for token in tokens if token.type in ("fence", "code_block"))
    return [Block(page, token.map[0] + 1, token.info, token.content) for token in code]


def find(page, phrase):
    found = [block for block in blocks_of(page) if phrase in block.text]
    assert len(found) == 1, f"{len(found)} blocks of {page} have {phrase!r}"
    return found[0]


def example(page, phrase, changes=None):
    """The text of the one block that has the phrase, with each key of `changes` replaced by its value."""
    text = find(page, phrase).text
    for old, new in (changes or {}).items():
        assert old in text, f"{old!r} is not in\n{text}"
        text = text.replace(old, str(new))
    _handed_out[text.strip()] = page, phrase
    return text


def sample(name):
    """A sample's path."""
    path = str(ROOT / "samples" / name)
    _handed_out[path] = (name,)
    return path


def has_run(*texts):
    """Records the examples within these programs, or the samples among these arguments."""
    RAN.update(key for part, key in _handed_out.items() if any(part in str(text) for text in texts))


def execute(program, names):
    exec(program, names)
    has_run(program)


def run_sample(path):
    names = runpy.run_path(path)
    has_run(path)
    return names


def activated(python=sys.executable, **variables):
    """The environment of a shell in which this Python's virtual environment is active."""
    return os.environ | {"PATH": f"{Path(python).parent}{os.pathsep}{os.environ['PATH']}"} | variables


def shell(script, folder, stdin="", **variables):
    """What the script prints. Every command in it must succeed."""
    done = subprocess.run(
        [*BASH, script],
        cwd=folder,
        env=activated(**variables),
        input=stdin,
        capture_output=True,
        encoding="utf-8",
        timeout=900,
    )
    assert done.returncode == 0, script + done.stdout + done.stderr
    has_run(script)
    return done.stdout


def link_checkout(folder):
    """Lets commands that are meant for the checkout run in the folder, and write there."""
    for name in "CMakeLists.txt", "benchmarks", "extension", "samples", "tests":
        (folder / name).symlink_to(ROOT / name)
    return folder


if __name__ == "__main__":
    log, name = Path(sys.argv[1]), sys.argv[2:]
    if not name:
        assert log.read_text(encoding="utf-8").splitlines() == list(map(" ".join, RUN_BY_CI))
    elif status := subprocess.call([*BASH, example(*name)]):
        sys.exit(status)
    else:
        with log.open("a", encoding="utf-8") as file:
            print(*name, file=file)
