import pytest

from tests import tiny


@pytest.fixture
def job(tiny_model, tmp_path):
    """The flags of a short run on the CPU, with dropout on."""
    return {
        "model": tiny_model(dropout=0.1, num_hidden_layers=1),
        "train_files": tiny.write_tsv(tmp_path / "train.tsv", tiny.reviews(100)),
        "output_dir": str(tmp_path / "run"),
        "batch_size": 16,
        "learning_rate": 5e-3,
        "max_steps": 10,
        "logging_steps": 2,
        "device": "cpu",
        "precision": "float32",
    }


@pytest.fixture
def test_file(tmp_path):
    return tiny.write_tsv(tmp_path / "test.tsv", tiny.reviews(37, seed=1))
