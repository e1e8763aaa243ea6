"""The examples in the README and the docs work, and print what the pages say."""

import json
import re

import pytest

from ggmlops.checking.cases import from_record
from op_pages import pages
from support import PAGES, ROOT, need_device, need_module, python

PYTHON = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.MULTILINE | re.DOTALL)
SESSION = re.compile(r"^```console\n\$ ggmlops (.*?)\n(.*?)^```", re.MULTILINE | re.DOTALL)
END_OF_BLOCK = "\f"


def words(output):
    """Each line's words, without the rules under tables' heads."""
    return [line.split() for line in output.splitlines() if line.strip("─ ")]


@pytest.mark.parametrize("page", [name for name, text in PAGES.items() if PYTHON.search(text)])
def test_python_blocks(page, tmp_path):
    """A page is one program, in a process of its own: it may register ops."""
    need_device("opencl")
    blocks = PYTHON.findall(PAGES[page])
    program = tmp_path / "page.py"
    program.write_text("".join(f"{code}print({END_OF_BLOCK!r})\n" for code, _ in blocks), "utf-8")
    done = python(program, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    for (code, shown), printed in zip(blocks, done.stdout.split(END_OF_BLOCK)[:-1], strict=True):
        assert not shown or words(printed) == words(shown), code


@pytest.mark.parametrize(
    ("command", "shown"), [pytest.param(*each, id=each[0]) for each in SESSION.findall(PAGES["cli.md"])]
)
def test_commands(cli, monkeypatch, command, shown):
    need_module("PIL")
    monkeypatch.chdir(ROOT)
    assert words(cli(command).out) == words(shown)


def test_the_example_of_a_case():
    (line,) = re.findall(r"```json\n(.*)", PAGES["cases.md"])
    assert from_record(json.loads(line)).node.params.circular


def test_the_generated_pages_are_current():
    for name, text in pages().items():
        assert PAGES[name] == text, f"docs/{name} is stale: run `make docs`"
