"""Fine-tunes one of transformers 4's TensorFlow models on TFRecords, in the usual way.

The four lines marked "tpukit" add bfloat16, gradient accumulation and recompute. Without them this
is an ordinary script. It needs `pip install tf-keras==2.19.0 transformers==4.57.6`.

    python examples/tf_classifier.py --model=google-bert/bert-large-uncased --output_dir=run \\
        --train_files='data/train-*' --test_files='data/test-*' --per_device_train_batch_size=16
"""

import dataclasses

import tensorflow as tf
import tf_keras as keras
from transformers import (
    HfArgumentParser,
    TFAutoModelForSequenceClassification,
    TFTrainingArguments,
)

import tpukit  # tpukit


@dataclasses.dataclass
class Inputs:
    model: str
    train_files: str
    test_files: str
    max_seq_length: int = 512
    num_labels: int = 2


def read(pattern: str, length: int) -> tf.data.Dataset:
    tokens = tf.io.FixedLenFeature([length], tf.int64)
    schema = {"input_ids": tokens, "attention_mask": tokens, "token_type_ids": tokens}
    schema["label"] = tf.io.FixedLenFeature([], tf.int64)

    def parse(record: tf.Tensor) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
        parsed = tf.io.parse_single_example(record, schema)
        features = {name: tf.cast(x, tf.int32) for name, x in parsed.items()}
        return features, features.pop("label")

    return tf.data.TFRecordDataset(sorted(tf.io.gfile.glob(pattern))).map(parse)


def build(inputs: Inputs, args: TFTrainingArguments) -> keras.Model:
    keras.mixed_precision.set_global_policy("mixed_bfloat16")  # tpukit
    with args.strategy.scope():
        # transformers 4.57 fails on PyTorch's safetensors, so this asks for tf_model.h5.
        model = TFAutoModelForSequenceClassification.from_pretrained(
            inputs.model, num_labels=inputs.num_labels, use_safetensors=False
        )
        model.compile(
            optimizer=keras.optimizers.Adam(args.learning_rate),
            loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
            metrics=["accuracy"],
        )
    tpukit.accumulate(model, micro_batch_size=4)  # tpukit
    tpukit.recompute(model, policy="full")  # tpukit
    return model


def main(argv: list[str] | None = None) -> tuple[keras.Model, dict[str, float]]:
    inputs, args = HfArgumentParser([Inputs, TFTrainingArguments]).parse_args_into_dataclasses(argv)
    keras.utils.set_random_seed(args.seed)
    model = build(inputs, args)

    train = read(inputs.train_files, inputs.max_seq_length).shuffle(10_000, seed=args.seed)
    test = read(inputs.test_files, inputs.max_seq_length)
    model.fit(
        train.batch(args.train_batch_size, drop_remainder=True), epochs=int(args.num_train_epochs)
    )
    scores = model.evaluate(test.batch(args.eval_batch_size), return_dict=True)
    model.save_pretrained(args.output_dir)
    return model, scores


if __name__ == "__main__":
    print(main()[1])
