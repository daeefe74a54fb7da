"""The usual script: a transformers 4 TensorFlow model, padded, in float32, under `model.fit`."""

import os
import time

import numpy as np
import safetensors.numpy
import tf_keras
import transformers
from transformers.modeling_tf_pytorch_utils import load_pytorch_state_dict_in_tf2_model

from tools.bench.race.job import Job, Result, serve


def train(job: Job) -> Result:
    rows = job.rows()
    texts = [[row[name] for row in rows] for name in ("text", "text_pair") if name in rows[0]]
    inputs = transformers.AutoTokenizer.from_pretrained(job.model)(
        *texts,
        padding="max_length",
        truncation=True,
        max_length=job.length,
        return_token_type_ids=False,
        return_tensors="np",
    )
    # In transformers 4.57, `from_pretrained` fails on PyTorch's safetensors files.
    config = transformers.AutoConfig.from_pretrained(job.model)
    model = transformers.TFAutoModelForSequenceClassification.from_config(config)
    weights = safetensors.numpy.load_file(os.path.join(job.model, "model.safetensors"))
    load_pytorch_state_dict_in_tf2_model(model, weights)
    model.compile(tf_keras.optimizers.Adam(job.learning_rate, epsilon=1e-8, global_clipnorm=1.0))

    ends: list[float] = []
    clock = tf_keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: ends.append(time.perf_counter())
    )
    labels = np.array([row["label"] for row in rows])
    history = model.fit(dict(inputs), labels, job.batch_size, job.epochs, 0, [clock]).history
    return Result((inputs["attention_mask"].sum() / np.diff(ends)).tolist(), history["loss"])


if __name__ == "__main__":
    serve(train)
