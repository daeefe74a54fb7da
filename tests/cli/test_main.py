import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests import runs, tiny
from tpukit.cli import flags
from tpukit.cli.main import main
from tpukit.config import Config


@pytest.fixture
def base(tiny_model, tmp_path):
    data = tiny.write_tsv(tmp_path / "train.tsv", tiny.reviews(20))
    return [f"--model={tiny_model()}", f"--train_files={data}", f"--output_dir={tmp_path}/run"]


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--per_device_train_batch_size=8", "use --batch_size"),
        ("--gradient_accumulation_steps=2", "use --batch_size"),
        ("--model_name_or_path=x", "use --model"),
        ("--bf16", "--precision=bfloat16"),
        ("--do_train", "`tpukit train`"),
        ("--lerning_rate=1", "Did you mean --learning_rate?"),
        ("--accelerator=v3-8", "flag of `tpukit plan`"),
        ("--batch_size=0", "--batch_size must be a whole number from 1"),
        ("--batch_size=1.5", "--batch_size must be a whole number"),
        ("--learning_rate=nan", "--learning_rate must be a number"),
        ("--device=cuda", "auto, tpu, gpu, cpu, cpu:N"),
        ("--device=tpu", "has no TPU"),
        ("--device=gpu", "pip install '.[gpu]'"),
        ("--device=cpu:9", "before TensorFlow computes anything"),
        ("--max_seq_length=67", "limit of 66"),
        ("--train_files=nowhere/*.tsv", "No file matches nowhere/*.tsv"),
        ("--train_files=", "--train_files is required"),
        ("--model=./nowhere", "is not a folder"),
        ("--output_dir=s3://bucket/run", "gs://BUCKET"),
        ("--label_column=stars", "no column 'stars'"),
        ("--eval_steps=5", "needs --test_files"),
        ("--run_name=../x", "without slashes"),
        ("--flagfile=nowhere.flags", "nowhere.flags"),
        ("train.tsv", "is not a flag"),
    ],
)
def test_a_mistake_gets_status_2_and_a_few_lines(base, capsys, flag, message):
    assert main(["train", *base, flag]) == 2
    said = capsys.readouterr().err
    assert message in said
    assert len(said.splitlines()) <= 3


def test_later_flags_win_and_flags_survive_a_flagfile(tmp_path):
    config = Config.from_options(labels=["a, b", 'say "c"', "#d"], packing=False, run_name="a b=$c")
    path = tmp_path / "job.flags"
    path.write_text("\r\n".join(["# a comment", *config.to_flags()]), encoding="utf-8-sig")
    assert flags.parse("train", ["--seed=1", f"--flagfile={path}"]) == config
    assert flags.parse("predict", [f"--flagfile={path}", "--packing"]).mechanics.packing


def test_each_command_lists_only_its_own_flags(capsys):
    assert main(["predict", "--help"]) == 0
    listed = capsys.readouterr().out
    assert "--input_files" in listed and "--learning_rate" not in listed


def test_help_and_plan_do_not_import_tensorflow(base):
    script = f"""
import sys
from tpukit.cli.main import main
main(["train", "--help"])
assert "numpy" not in sys.modules
assert main(["plan", {base[0]!r}, "--accelerator=v3-8"]) == 0
assert "transformers" not in sys.modules
assert main(["plan", *{base!r}, "--accelerator=v3-8"]) == 0
assert "tensorflow" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_fresh_process_is_quiet_and_prints_only_results_on_stdout(tiny_model, tmp_path):
    Path(tmp_path, "new.txt").write_text("w1\nw2 w3\n")
    model = tiny_model("bert", "ForSequenceClassification")
    command = runs.command("predict", model=model, input_files=tmp_path / "new.txt")
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    said = [line.split()[0] for line in done.stderr.splitlines()]
    assert said == ["Device", "Data", "Columns", "Task"]
    assert [sorted(json.loads(line)) for line in done.stdout.splitlines()] == 2 * [
        ["file", "prediction", "probabilities", "probability", "row"]
    ]
