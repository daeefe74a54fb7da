"""How well some numbers follow the true ones."""

import math
import warnings
from collections.abc import Sized


def correlations(truth: Sized, guess: Sized) -> dict[str, float]:
    """Each is 0 where it is undefined, as when every answer is the same."""
    from scipy import stats

    scores = {}
    for name, measure in (("pearson", stats.pearsonr), ("spearman", stats.spearmanr)):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            score = float(measure(truth, guess).statistic) if len(truth) > 1 else math.nan
        scores[name] = 0.0 if math.isnan(score) else score
    return scores
