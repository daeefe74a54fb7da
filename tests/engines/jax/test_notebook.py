"""The notebook for a TPU, run on the CPU."""

import json
import re
import shlex

from tests.tpu_harness import ROOT
from tpukit.cli.main import main


def code_cells():
    cells = json.loads((ROOT / "examples/tpu_notebook.ipynb").read_text())["cells"]
    return ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]


def test_every_cell_runs(tiny_model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tpukit").symlink_to(ROOT)
    settings, install, *cells = code_cells()
    exec(settings, names := {})
    names["MODEL"] = tiny_model(num_hidden_layers=1)

    extra = re.fullmatch(r'%pip install --quiet "{CHECKOUT}\[(.*)\]"', install)[1]
    assert f'"{extra}": [' in (ROOT / "setup.py").read_text()
    for cell in cells:
        if cell.startswith("!tpukit"):
            assert main(shlex.split(cell.format(**names))[1:]) == 0
        else:
            exec(cell, names)

    assert "Accuracy on 48 test examples" in capsys.readouterr().out
    assert (tmp_path / "run/report.html").exists()
    classes = {"account", "billing", "defect", "delivery"}
    assert [answer["probabilities"].keys() for answer in names["answers"]] == [classes] * 2
