"""The file of scores that `train` and `evaluate` leave."""

import json
from collections.abc import Mapping

from tpukit import storage


def write_scores(folder: str, run_name: str, scores: Mapping[str, float]) -> None:
    path = storage.join(folder, f"{run_name}_eval_res.json")
    storage.write_bytes(path, (json.dumps(scores, indent=2) + "\n").encode())
