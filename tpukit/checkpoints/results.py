"""The file of scores that `train` and `evaluate` leave."""

import json
from collections.abc import Mapping

from tpukit import storage


def scores_path(folder: str, run_name: str) -> str:
    return storage.join(folder, f"{run_name}_eval_res.json")


def write_scores(folder: str, run_name: str, scores: Mapping[str, float]) -> None:
    content = json.dumps(scores, indent=2) + "\n"
    storage.write_bytes(scores_path(folder, run_name), content.encode())
