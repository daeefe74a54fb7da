"""The manual and the recipes say what the code does."""

import importlib.util
import json
import re
import shlex
from pathlib import Path

import pandas as pd
import pytest
from scipy.special import softmax

from tests import tiny
from tools import flags_page, launch
from tpukit import storage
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


class TestRunning:
    """Each page's blocks run in order, on a tiny model and with an emulated bucket."""

    @pytest.fixture(autouse=True)
    def workplace(self, in_checkout, tiny_model, bucket, tmp_path, monkeypatch):
        for name in ("configs", "demo", "tools"):
            (tmp_path / name).symlink_to(ROOT / name)
        monkeypatch.chdir(tmp_path)
        table = Path("demo/test.tsv").read_bytes()
        for name in ("train-0.tsv", "test-0.tsv", "data/train.tsv", "data/dev.tsv"):
            storage.write_bytes(f"{bucket.url}/{name}", table)
        storage.write_bytes("corpus/0.txt", table)
        self.model, self.bucket = f"{bucket.url}/tiny", bucket.url
        for file in Path(tiny_model()).iterdir():
            storage.write_bytes(f"{self.model}/{file.name}", file.read_bytes())

    def blocks(self, page, language):
        for block in re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.S):
            block = re.sub(r"gs://(my-)?bucket", self.bucket, block)
            yield re.sub(r"\b(google-bert|distilbert|FacebookAI)/[\w-]+", self.model, block)

    def run(self, program, *arguments):
        """Returns whether the command is one that can run here."""
        if program == "tpukit" and "--tpu=NAME" not in arguments:
            name = arguments[0]
            smaller = [f"--model={self.model}", "--max_steps=1"] * (name == "train")
            smaller += ["--max_seq_length=16"] * (name in ("train", "plan"))
            assert main([*arguments, *smaller]) == 0
        elif arguments[:1] == ("tools/launch.py",) and "..." not in arguments:
            assert launch.main(["--dry_run", *arguments[1:]]) == 0
        else:
            return False
        return True

    @pytest.mark.parametrize(
        ("page", "runnable"),
        [
            ("README.md", 4),
            ("docs/data.md", 1),
            ("docs/memory.md", 1),
            ("docs/tokenizer.md", 1),
            ("docs/tpu.md", 3),
        ],
    )
    def test_commands(self, page, runnable):
        ran = 0
        for block in self.blocks(page, "sh"):
            if file := re.match(r"cat > (\S+) <<EOF\n(.*)EOF\n", block, re.S):
                Path(file[1]).write_text(file[2])
                block = block[file.end() :]
            lines = block.replace("\\\n", " ").splitlines()
            ran += sum(self.run(*shlex.split(line, comments=True)) for line in lines)
        assert ran == runnable

    def test_one_labelled_file_becomes_a_model_in_use(self, tiny_model):
        self.model = tiny_model(num_hidden_layers=1)
        reviews = tiny.reviews(40)
        table = pd.DataFrame({"text": reviews["text"], "category": reviews["label"]})
        table.loc[3, "text"] += ",\nw1"
        table.to_csv("train.csv", index=False)
        (block,) = self.blocks("docs/serving.md", "sh")
        for line in block.replace("\\\n", " ").splitlines():
            assert self.run(*shlex.split(line))
        assert "validation_f1" in json.loads(Path("runs/tickets/run_eval_res.json").read_text())
        assert "<svg" in Path("runs/tickets/report.html").read_text()
        answers = pd.read_csv("answers.csv")
        assert answers[list(table)].equals(table)

        names = {}
        loading, exported, _ = self.blocks("docs/serving.md", "python")
        exec(loading + exported, names)
        texts = list(table.text)
        assert names["classify"](texts) == list(answers.prediction)
        assert [answer["prediction"] for answer in names["route"](texts)] == list(
            answers.prediction
        )
        inputs = names["tokenizer"](texts, padding=True, truncation=True, return_tensors="np")
        chances = softmax(names["session"].run(None, dict(inputs))[0], -1).max(-1)
        assert list(answers.probability) == pytest.approx(chances, abs=0.01)  # maybe in bfloat16

    @pytest.mark.slow
    def test_the_sweep(self):
        pd.DataFrame(tiny.reviews(40)).to_csv("train.csv", index=False)
        *_, sweep = self.blocks("docs/serving.md", "python")
        exec(sweep, names := {})
        assert len(names["scores"]) == 3
        assert names["best"]("good w1")["prediction"] in ("neg", "pos")

    def test_the_readmes_python(self, tiny_model):
        self.model = tiny_model(num_hidden_layers=1)
        names = {}
        for block in self.blocks("README.md", "python"):
            exec(block, names)
        assert names["answers"][0]["prediction"] in names["model"].labels
        assert int(names["model"].optimizer.iterations) == 352 / 32


def test_the_benchmarks_that_the_manual_names_exist():
    named = {x for page in PAGES for x in re.findall(r"-m (tools\.[\w.]+)", page.read_text())}
    assert len(named) > 5
    assert [name for name in named if not importlib.util.find_spec(name)] == []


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
