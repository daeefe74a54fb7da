"""The files of scores that `train` and `evaluate` leave."""

import json
from collections.abc import Mapping

from tpukit import storage
from tpukit.data.run_files import CLASS_SCORES_SUFFIX, SCORES_SUFFIX

LOWER_IS_BETTER = ("loss", "perplexity", "rmse", "mae")


def scores_name(run_name: str) -> str:
    return run_name + SCORES_SUFFIX


def class_scores_name(run_name: str) -> str:
    return run_name + CLASS_SCORES_SUFFIX


def write_scores(folder: str, run_name: str, scores: Mapping[str, float]) -> None:
    content = json.dumps(scores, indent=2) + "\n"
    storage.write_bytes(storage.join(folder, scores_name(run_name)), content.encode())
