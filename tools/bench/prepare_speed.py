"""Times `prepare` beside the tokenizer alone, and beside `datasets.map` with a TFRecord writer.

    python -m tools.bench.prepare_speed [--megabytes=60] [--words_per_line=100]

All of them run in this process on the same lines, after their imports.
"""

import argparse
import itertools
import tempfile
import time
from pathlib import Path

import tpukit
from tools.bench import generated
from tpukit.devices import startup


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=60)
    parser.add_argument("--words_per_line", type=int, default=100)
    options = parser.parse_args()

    startup.load_tensorflow()
    import datasets
    import tensorflow as tf
    import transformers

    datasets.disable_progress_bars()
    tokenizer = transformers.AutoTokenizer.from_pretrained(generated.MODEL)
    number = int(options.megabytes * 1e6 / 7 / options.words_per_line)
    lines = list(itertools.islice(generated.lines(options.words_per_line), number))
    batches = [lines[start : start + 1024] for start in range(0, number, 1024)]

    with tempfile.TemporaryDirectory() as folder:
        corpus = Path(folder, "corpus.txt")
        corpus.write_text("\n".join(lines))
        tokenizer.save_pretrained(folder)  # so that nobody waits for the Hub
        transformers.AutoConfig.from_pretrained(generated.MODEL).save_pretrained(folder)
        tpukit.prepare(model=folder, data={"text": lines[:9]}, output_dir=f"{folder}/warm")

        def prepare() -> None:
            tpukit.prepare(model=folder, input_files=corpus, output_dir=f"{folder}/out")

        def batch_call() -> None:
            for batch in batches:
                tokenizer(batch, truncation=True)

        def rust_only() -> None:
            for batch in batches:
                tokenizer.backend_tokenizer.encode_batch_fast(batch)

        def map_and_write() -> None:
            data = datasets.Dataset.from_text(str(corpus), cache_dir=f"{folder}/cache")
            data = data.map(
                lambda x: tokenizer(x["text"], truncation=True), batched=True, remove_columns="text"
            )
            with tf.io.TFRecordWriter(f"{folder}/plain.tfrecord") as writer:
                for row in data:
                    lists = {k: tf.train.Int64List(value=values) for k, values in row.items()}
                    features = {k: tf.train.Feature(int64_list=each) for k, each in lists.items()}
                    example = tf.train.Example(features=tf.train.Features(feature=features))
                    writer.write(example.SerializeToString())

        seconds = {}
        for name, run in {
            "tpukit prepare": prepare,
            "tokenizer(batch)": batch_call,
            "its Rust core, ids unread": rust_only,
            "datasets.map and a writer": map_and_write,
        }.items():
            started = time.perf_counter()
            run()
            seconds[name] = time.perf_counter() - started
            speed, ratio = (
                corpus.stat().st_size / seconds[name],
                seconds[name] / seconds["tpukit prepare"],
            )
            print(f"{name:28}{speed / 1e6:6.2f} MB/s   prepare is {ratio:.2f}x", flush=True)


if __name__ == "__main__":
    main()
