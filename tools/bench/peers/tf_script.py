"""The usual script: a transformers 4 TensorFlow model, padded, in float32, under `model.fit`."""

import json
import sys
import time
from typing import Any

import numpy as np
import safetensors.numpy
import tf_keras
import transformers
from huggingface_hub import hf_hub_download
from transformers.modeling_tf_pytorch_utils import load_pytorch_state_dict_in_tf2_model


def main(job: dict[str, Any]) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["model"])
    inputs = tokenizer(
        *job["texts"], padding="max_length", truncation=True, max_length=job["length"],
        return_tensors="np",
    )  # fmt: skip
    # In transformers 4.57, `from_pretrained` fails on PyTorch's safetensors files.
    config = transformers.AutoConfig.from_pretrained(job["model"])
    model = transformers.TFAutoModelForSequenceClassification.from_config(config)
    weights = safetensors.numpy.load_file(hf_hub_download(job["model"], "model.safetensors"))
    load_pytorch_state_dict_in_tf2_model(model, weights, allow_missing_keys=True)
    model.compile(tf_keras.optimizers.Adam(job["learning_rate"]))
    ends: list[float] = []
    clock = tf_keras.callbacks.LambdaCallback(
        on_batch_end=lambda *_, **__: ends.append(time.time())
    )
    labels, size, warmup = np.array(job["labels"]), job["batch_size"], job["warmup"]
    model.fit(dict(inputs), labels, size, shuffle=False, verbose=0, callbacks=[clock])
    tokens = inputs["attention_mask"][warmup * size :].sum()
    print(json.dumps({"tokens_per_second": tokens / (ends[-1] - ends[warmup - 1])}))


if __name__ == "__main__":
    main(json.load(sys.stdin))
