import json

import pytest

import tpukit
from tests import tiny
from tpukit.cli.main import main

LARGE = {"hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16}
CONFIGS = {
    "base": {"model_type": "bert"},
    "large": {"model_type": "bert", **LARGE, "intermediate_size": 4096},
    "distil": {"model_type": "distilbert"},
}
PLAIN = {"precision": "float32", "micro_batch_size": 9999, "packing": False, "recompute": "none"}


@pytest.fixture
def model(tmp_path):
    """A folder with a config and nothing else, which is all that a plan needs."""

    def model(name):
        (tmp_path / name).mkdir(exist_ok=True)
        (tmp_path / name / "config.json").write_text(json.dumps(CONFIGS[name]))
        return tmp_path / name

    return model


@pytest.mark.parametrize(
    ("name", "batch_size", "length", "device", "fits"),
    [
        ("large", 128, 512, {"accelerator": "v3-8"}, False),
        ("distil", 256, 128, {"device_memory_gib": 20.5}, True),
        ("base", 256, 128, {"device_memory_gib": 20.5}, False),
        *(
            (name, size, length, {"device_memory_gib": 12 * 0.9}, True)
            for name, sizes in (("base", (64, 32, 16, 12, 6)), ("large", (12, 6, 2)))
            for size, length in zip(sizes, (64, 128, 256, 384, 512), strict=False)
        ),
    ],
)
def test_the_plain_step_fits_where_people_saw_it_fit(model, name, batch_size, length, device, fits):
    flags = {"batch_size": batch_size, "max_seq_length": length, **device, **PLAIN}
    assert tpukit.plan(model=model(name), **flags)["fits"] == fits


def test_over_budget_proposes_settings_that_pass_the_same_check(model, capsys):
    job = [f"--model={model('large')}", "--accelerator=v2-8", "--batch_size=512"]
    assert main(["plan", *job, "--micro_batch_size=64", "--json"]) == 1
    plan = json.loads(capsys.readouterr().out)
    assert plan["needed_gib"] > plan["available_gib"] == 7.48
    nearest = [f"--{k}={plan['nearest_fit'][k]}" for k in ("micro_batch_size", "recompute")]
    assert main(["plan", *job, *nearest]) == 0
    shown = capsys.readouterr().out
    for text in ("512 x 512", "Fits", "gradient sums", "headroom", "Modelled time", "Host memory"):
        assert text in shown


def test_when_nothing_fits_it_says_what_would(model):
    plan = tpukit.plan(model=model("large"), accelerator="rtx2060")
    assert (plan["fits"], plan["nearest_fit"], plan["precision"]) == (False, None, "float16")
    assert "--lora_rank=8" in plan["advice"] and "t4" in plan["advice"]
    assert tpukit.plan(model=model("large"), accelerator="rtx2060", lora_rank=8)["fits"]


def test_examples_change_the_time_and_not_the_memory(model):
    job = {
        "model": model("base"),
        "accelerator": "a100-40",
        "batch_size": 64,
        "max_seq_length": 256,
    }
    few, many = (tpukit.plan(**job, num_examples=n) for n in (6400, 3_200_000))
    assert many["needed_gib"] == few["needed_gib"]
    assert many["seconds"] == pytest.approx(500 * few["seconds"])


def test_more_passes_are_preferred_to_recompute_until_they_cost_more(model):
    roomy = tpukit.plan(model=model("large"), accelerator="v3-8", batch_size=128)
    assert (roomy["recompute"], roomy["relative_flops"]) == ("none", 1)
    assert roomy["micro_batch_size"] * roomy["accumulation_steps"] == 16
    others = [each["relative_time"] for each in roomy["alternatives"] if each["fits"]]
    assert min(others) >= roomy["relative_time"]
    tight = tpukit.plan(
        model=model("large"), accelerator="v6e-8", device_memory_gib=7, batch_size=128
    )
    assert tight["fits"] and tight["recompute"] != "none"


def test_real_lengths_show_the_gain_from_packing_and_what_is_cut(tiny_model):
    data = {"text": ["w1 " * 6] * 90 + ["w1 " * 60] * 10}
    flags = {"accelerator": "cpu", "max_seq_length": 32, "batch_size": 100}
    found = tpukit.plan(model=tiny_model(), train_data=data, **flags)["data"]
    assert (found["truncated_share"], found["longest"], found["complete"]) == (0.1, 32, True)
    assert found["packing_gain"] == pytest.approx(100 / (10 + 90 / 4), rel=0.05)


def test_a_task_that_reads_in_windows_is_not_said_to_cut(tiny_model, tmp_path, capsys):
    data = {"text": ["w1 " * 300, "w2"], "label": [0, 1]}
    job = [f"--model={tiny_model(max_position_embeddings=128)}", "--accelerator=cpu"]
    job += [f"--train_files={tiny.write_tsv(tmp_path / 'long.tsv', data)}"]
    assert main(["plan", *job]) == 0
    assert "cuts 50.0%; 64 would cut 50.0%" in capsys.readouterr().out
    assert main(["plan", *job, "--doc_stride=8"]) == 0
    shown = capsys.readouterr().out
    assert "read whole, in windows of --max_seq_length=128." in shown
    assert "would cut" not in shown
