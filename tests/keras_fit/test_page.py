import keras
import pytest

from tests.keras_fit.page import run_blocks
from tpukit import storage


@pytest.mark.both_engines
@pytest.mark.slow_on_jax
def test_the_code_on_the_page_runs(tiny_model, bucket, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    try:
        names = run_blocks(False, tiny_model(num_hidden_layers=1), bucket)
    finally:
        keras.mixed_precision.set_global_policy("float32")
    assert names["logits"].shape == (2, 2)
    assert names["checkpoint"].step == 3
    assert storage.exists(f"{bucket.url}/model/config.json")
    assert "val_loss" in (tmp_path / "log.csv").read_text()
