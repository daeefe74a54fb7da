"""Measures the step of examples/tf_classifier.py with bert-large, at 16 x 512 on one replica.

    .venv-legacy/bin/python -m tools.bench.dropin_memory [--plain]

The step is compiled by XLA:CPU and never run. `--plain` leaves out the script's tpukit lines.
"""

import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from tools.bench.xla_memory import buffer_bytes
from tpukit.devices import startup
from tpukit.devices.table import GIB

SCRIPT = Path(__file__).parents[2] / "examples" / "tf_classifier.py"
BERT_LARGE = {
    "hidden_size": 1024,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "intermediate_size": 4096,
}


def load_example(without: tuple[str, ...] = ()) -> SimpleNamespace:
    """The script's names, less the added lines that contain any of `without`."""
    lines = [
        line
        for line in SCRIPT.read_text().splitlines()
        if not (line.endswith("# tpukit") and any(word in line for word in without))
    ]
    names: dict[str, Any] = {"__name__": SCRIPT.stem}
    exec(compile("\n".join(lines), SCRIPT, "exec"), names)
    return SimpleNamespace(**names)


def main(plain: bool) -> None:
    startup.load_tensorflow()
    import tensorflow as tf
    import transformers

    def without_download(*_: Any, **__: Any) -> Any:
        model = transformers.TFBertForSequenceClassification(transformers.BertConfig(**BERT_LARGE))
        model.build_in_name_scope()
        return model

    example = load_example(("tpukit",) if plain else ())
    example.TFAutoModelForSequenceClassification.from_pretrained = without_download
    args = SimpleNamespace(strategy=tf.distribute.get_strategy(), learning_rate=1e-5)
    model = example.build(example.Inputs("bert-large", "", ""), args)
    model.optimizer.build(model.trainable_variables)

    tokens = tf.ones([16, 512], tf.int32)
    batch = dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), tokens), tokens[:, 0]
    needed = buffer_bytes(tf.function(model.train_step, jit_compile=True), batch)
    print(f"XLA's buffer assignment: {needed / GIB:.2f} GiB")


if __name__ == "__main__":
    main("--plain" in sys.argv)
