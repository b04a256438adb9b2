"""The code blocks of the README and the docs. Tests and .ci/run take what they run from here.

`python -m tests.models.examples PAGE PHRASE` runs the shell block that has the phrase.
"""

import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
BASH = ["bash", "-e", "-o", "pipefail", "-c"]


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
    return text


def examples_of(page):
    """All the Python on a page."""
    return "".join(block.text for block in blocks_of(page) if block.language == "python")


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
    return done.stdout


def link_checkout(folder):
    """Lets commands that are meant for the checkout run in the folder, and write there."""
    for name in "CMakeLists.txt", "benchmarks", "extension", "samples", "tests":
        (folder / name).symlink_to(ROOT / name)
    return folder


if __name__ == "__main__":
    sys.exit(subprocess.call([*BASH, example(*sys.argv[1:])]))
