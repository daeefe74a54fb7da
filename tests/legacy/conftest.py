"""These tests need tf_keras and transformers 4. `make test-legacy` installs them and runs these."""

import pytest


@pytest.fixture(scope="session")
def tf_bert(tmp_path_factory):
    """The folder of a small TF BERT classifier without dropout."""
    import transformers

    from tests import tiny

    model = transformers.TFBertForSequenceClassification(tiny.config())
    model.build_in_name_scope()
    folder = tmp_path_factory.mktemp("bert")
    model.save_pretrained(folder)
    return str(folder)
