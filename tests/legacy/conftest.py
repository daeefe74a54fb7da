"""These tests need tf_keras and transformers 4. `make test-legacy` installs them and runs these."""

import pytest


@pytest.fixture(scope="session")
def tf_bert(tmp_path_factory):
    """A small BERT classifier without dropout. As on the Hub, PyTorch's file is beside TF's."""
    import numpy as np
    import safetensors.numpy
    import transformers

    from tests import tiny

    model = transformers.TFBertForSequenceClassification(tiny.config())
    model.build_in_name_scope()
    folder = tmp_path_factory.mktemp("bert")
    model.save_pretrained(folder)
    tensors = {"classifier.bias": np.zeros(2, "float32")}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return str(folder)
