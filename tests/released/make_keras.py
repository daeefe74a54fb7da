"""Adds what scripts with `fit` store to the folder that `make.py` wrote. Run it in the same way."""

import json
import os
import shutil
import tempfile
from pathlib import Path

import keras
import numpy as np

import tpukit
from tests import tiny

SHAPE = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8}
MODELS = {
    "classification": ("bert", SHAPE, {"labels": ["no", "yes"], "lora_rank": 2}),
    "tagging": ("roberta", SHAPE, {"labels": ["O", "B-x", "I-x"]}),
    "qa": ("distilbert", {"dim": 8, "n_heads": 2, "hidden_dim": 8}, {}),
    "mlm": ("bert", SHAPE, {}),
}
IDS, LABELS = np.array([[2, 5, 12, 3], [2, 6, 20, 3]]), np.array([1, 0])


def logits(model):
    return keras.tree.map_structure(lambda x: x.numpy().tolist(), model(IDS))


def fit(model, epochs, *callbacks):
    model.fit(IDS, LABELS, 1, epochs, shuffle=False, verbose=0, callbacks=list(callbacks))
    return model


def compiled(model):
    model.compile(keras.optimizers.Adam(0.02, epsilon=1e-3), run_eagerly=True)
    return model


os.chdir(Path(__file__).with_name("0.1.0"))
shutil.rmtree("keras", ignore_errors=True)
os.mkdir("keras")
expected = {"ids": IDS.tolist(), "labels": LABELS.tolist(), "models": {}}
for task, (family, shape, options) in MODELS.items():
    with tempfile.TemporaryDirectory() as base:
        head = "ForMaskedLM" * (task == "mlm")
        model = tpukit.from_pretrained(
            tiny.save_model(base, family, head, **shape), task, **options
        )
    if task == "classification":
        fit(compiled(model), 2)
    model.save(f"keras/{task}.keras")
    expected["models"][task] = {"logits": logits(model), "labels": options.get("labels")}
    if task == "classification":
        expected["after_another_epoch"] = logits(fit(model, 1))

fit(compiled(tpukit.from_pretrained("model")), 1, tpukit.callbacks.Checkpoint("keras/checkpoints"))
expected["after_three_epochs"] = logits(fit(compiled(tpukit.from_pretrained("model")), 3))
Path("keras/expected.json").write_text(json.dumps(expected))
