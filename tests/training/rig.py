"""The parts of a training run, put together by the product's own code, for a test to drive."""

import dataclasses

import numpy as np
import tensorflow as tf

from tpukit import engines
from tpukit.config import Config
from tpukit.data import pipeline
from tpukit.data.preparing import Request
from tpukit.hub import weights
from tpukit.jobs.job import Job
from tpukit.models.mode import Mode
from tpukit.training.inference import Inference
from tpukit.training.updater import Updater


class Rig:
    """`kind="gpu"` takes the code path of a GPU, with static shapes and XLA, on the CPU."""

    def __init__(self, data=None, engine=None, kind=None, steps=20, layout=None, **flags):
        config = Config.from_options(**{"precision": "float32", "device": "cpu", **flags})
        self.engine = engine or engines.connect(config.mechanics)
        if kind:
            accelerator = dataclasses.replace(self.engine.accelerator, kind=kind)
            self.engine = dataclasses.replace(self.engine, accelerator=accelerator)
        job = Job(config)
        self.records = job.records(job.find("train_files", data), Request(False, labelled=True))
        self.task = job.task = job.task.settled(self.records.manifest)
        self.tokenizer = job.tokenizer
        self.planner = job.planner(self.records.manifest, self.engine.accelerator)
        self.layout = dataclasses.replace(self.planner.choose().layout, **layout or {})
        self.updater = Updater(self.engine, self.task, self.records, self.planner, steps)
        self.network, self.optimizer = self.updater.network, self.updater.optimizer
        self.updater.start(
            self.planner.assess(self.layout),
            lambda: weights.load(self.network, job.source, self.task.keep_head, config.maths.seed),
        )
        self.step = self.updater.step

    def updates(self):
        """What the engine is fed, from the optimizer's step on."""
        return iter(self.updater.updates())

    def packed(self, replica=0):
        """One replica's arrays in each update, from the first."""
        feed = pipeline.Feed(self.records, self.layout, self.task.targets(self.records.manifest))
        for update in feed.training(self.optimizer.maths.seed, 0).as_numpy_iterator():
            yield {name: x[replica] for name, x in update.items()}

    def train(self, updates):
        """The report of each update."""
        return [self.updater.run(1) for _ in range(updates)]

    def gradients(self):
        """The mean loss of the first update, and its unclipped gradient by name.

        It is read from Adam's first mean, after an update with a rate of zero that is then undone.
        """
        optimizer, maths = self.optimizer, self.optimizer.maths
        optimizer.learning_rate = 0
        report = self.step.run(self.updates(), 1)
        clipping = min(1, (maths.max_grad_norm or np.inf) / (report["grad_norm"] + 1e-6))
        share = float(1 - np.float32(maths.adam_beta1)) * clipping
        found = {k: optimizer.state()[f"mean/{k}"].numpy() / share for k in optimizer.weights}
        optimizer.reset()
        norm = np.sqrt(sum(np.square(x, dtype=np.float64).sum() for x in found.values()))
        np.testing.assert_allclose(report["grad_norm"], norm, rtol=1e-4)
        return report["loss"] / report["weight"], found

    def logits(self, packed):
        """At the slots in use, computed by the engine's compiler."""
        builder = self.step.builder

        def compute(rows):
            inputs = {name: x for name, x in rows.items() if name not in ("rows", "labels")}
            return {"logits": self.network(inputs, mode=Mode(builder.compiler))}

        (given,) = self.engine.feed(
            lambda: tf.data.Dataset.from_tensors({k: x[None] for k, x in packed.items()})
        )
        found = builder.on_replicas(compute, self.network.weights)(given)
        return found["logits"][packed["slot_examples"] > 0]

    def weights(self):
        return {name: weight.numpy() for name, weight in self.network.named_weights().items()}

    def inference(self):
        layout = self.planner.for_inference()
        return Inference(self.engine, self.network, self.task, layout, self.records)


def relative_error(found, expected):
    """Over all arrays of two dicts, taken as one vector."""
    assert found.keys() == expected.keys()
    found, expected = (
        np.concatenate([each[name].ravel() for name in expected]).astype(np.float64)
        for each in (found, expected)
    )
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)
