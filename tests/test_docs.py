"""The manual and the recipes say what the code does."""

import re
import shlex
from pathlib import Path

import pytest

from tools import flags_page
from tpukit.cli import flags
from tpukit.cli.main import main

ROOT = Path(__file__).parents[1]
RECIPES = sorted(ROOT.glob("configs/*.flags"))
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


@pytest.fixture(autouse=True)
def in_checkout(monkeypatch):
    monkeypatch.chdir(ROOT)


def commands(path):
    text = re.sub(r"\\\n#?", " ", path.read_text())
    lines = re.findall(r"^(?:#   |\$ )?tpukit (\w+ +--.*)", text, re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def test_the_flags_page_is_current():
    assert (ROOT / "docs/flags.md").read_text() == flags_page.page()


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.stem)
def test_a_recipe_parses_and_fits_the_device_that_it_names(recipe):
    headed = commands(recipe)
    assert any(f"--flagfile=configs/{recipe.name}" in command for command in headed)
    for name, *arguments in headed:
        assert flags.parse(name, arguments).model.model
        if name == "plan":
            automatic = ["--precision=auto", "--micro_batch_size=auto", "--recompute=auto"]
            assert main([name, *arguments]) == main([name, *arguments, *automatic]) == 0


def test_the_commands_in_the_manual_parse():
    found = [command for page in PAGES for command in commands(page)]
    assert len(found) > 10
    for name, *arguments in found:
        flags.parse(name, [each for each in arguments if each != "--flagfile=job.flags"])


def test_the_readme_shows_what_plan_prints(capsys):
    command, shown = re.search(
        r"\$ tpukit (plan .*)\n([^`]*)```", Path("README.md").read_text()
    ).groups()
    assert main(shlex.split(command)) == 0
    assert capsys.readouterr().out == shown


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.stem)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
