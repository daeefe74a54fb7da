import importlib.util

import pytest

from tests import runs, tiny
from tests.hosts import ended, two_hosts


@pytest.mark.skipif(not importlib.util.find_spec("tf_keras"), reason="not the oldest JAX")
def test_a_signal_to_one_of_two_hosts_saves_and_stops_both(tmp_path):
    tiny.config(num_hidden_layers=1).save_pretrained(tmp_path / "base")
    tiny.tokenizer().save_pretrained(tmp_path / "base")
    flags = {"model": tmp_path / "base", "from_scratch": True, "output_dir": tmp_path / "run"}
    flags.update(train_files=tiny.write_tsv(tmp_path / "train.tsv", tiny.reviews(64)))
    flags.update(max_steps=10**6, logging_steps=1, packing=False, shard_optimizer="true")
    with two_hosts(flags) as hosts:
        assert any(line.startswith("step ") for line in hosts[1].stderr)
        hosts[1].terminate()
        ended(hosts, status=143)
    assert len(runs.checkpoints(flags["output_dir"])) == 1
