"""The manual's links lead somewhere, and its commands exist."""

import contextlib
import re
from pathlib import Path

import pytest

from doorstep.cli.main import main

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return "".join(page.read_text().split("```")[::2])


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


@each_page
def test_each_link_leads_to_one_place(page):
    for name, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w.-]+))?\)", prose(page)):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchors(target).count(anchor) == 1, f"{name}#{anchor}"


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    assert {page.name for page in PAGES} - set(re.findall(r"\]\(([\w.-]+)", index.read_text())) == {index.name}


@each_page
def test_each_command_and_its_options_exist(page, capsys):
    commands = re.findall(
        r"(?:^(?:\$ )?|`)doorstep ((?:port |password )?[a-z][a-z-]*)\b([^`|#\n]*)", page.read_text(), re.MULTILINE
    )
    for command, rest in commands:
        with contextlib.suppress(SystemExit):
            main([*command.split(), "--help"])
        said = capsys.readouterr().out
        assert f"doorstep {command}" in said
        assert set(re.findall(r"--[a-z-]+", rest)) <= set(re.findall(r"--[a-z-]+", said)), command


@each_page
def test_each_task_of_run_exists(page):
    tasks = re.findall(r"^(\w+)\)$", (ROOT / "run").read_text(), re.MULTILINE)
    assert set(re.findall(r"\./run (\w+)", page.read_text())) <= set(tasks)
