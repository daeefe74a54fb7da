"""The fused attention and its check. XLA's form of the same JAX call stands in for cuDNN's."""

import jax
import pytest

from tests import samples
from tests.training.rig import Rig, relative_error
from tools.bench.jax_program import update_program
from tpukit.engines.jax import cudnn


@pytest.fixture(autouse=True)
def unchecked():
    cudnn.is_sound.cache_clear()
    yield
    cudnn.is_sound.cache_clear()


def is_sound():
    return cudnn.is_sound(jax.devices()[0], 2, 16, 24, 8, "bfloat16")


def test_it_steps_aside_where_it_cannot_run(capsys):
    assert not is_sound()
    assert "not in cuDNN" in capsys.readouterr().err


def test_it_steps_aside_if_it_differs(monkeypatch, capsys):
    real = cudnn.attention
    monkeypatch.setattr(cudnn, "IMPLEMENTATION", "xla")
    monkeypatch.setattr(cudnn, "attention", lambda *x: real(*x[:3], x[3] | True, x[4]))
    assert not is_sound()
    assert "results differ" in capsys.readouterr().err


def test_a_gpu_uses_it_without_dropout_and_gets_the_same_gradient(tiny_model, monkeypatch, capsys):
    real, shapes = cudnn.attention, []
    monkeypatch.setattr(cudnn, "IMPLEMENTATION", "xla")
    monkeypatch.setattr(cudnn, "attention", lambda q, *x: shapes.append(q.shape) or real(q, *x))

    def rig(dropout=0.0, **flags):
        return Rig(
            samples.data("tagging"), model=tiny_model(dropout=dropout), task="tagging", **flags
        )

    dropping = rig(0.1, kind="gpu", precision="bfloat16")
    program, arguments = update_program(dropping.step, next(dropping.packed()))
    program.trace(*arguments)
    assert not shapes

    fused = rig(kind="gpu", precision="bfloat16", micro_batch_size=3, recompute="full")
    found = fused.gradients()[1]
    assert (3, 4, fused.layout.row_length, 8) in shapes
    assert relative_error(found, rig().gradients()[1]) < 0.03
    assert "cuDNN" not in capsys.readouterr().err
