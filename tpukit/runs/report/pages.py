"""Fills the templates. Whatever they are given is escaped, as HTML or as Markdown."""

import functools
import re
import string
from collections.abc import Mapping
from typing import Any

import jinja2

from tpukit.console import count
from tpukit.data import ledger
from tpukit.runs.report import charts
from tpukit.runs.report.summary import Summary

_PIPELINES = {
    "classification": "text-classification",
    "regression": "text-classification",
    "multilabel": "text-classification",
    "tagging": "token-classification",
    "qa": "question-answering",
    "mlm": "fill-mask",
    "embedding": "sentence-similarity",
    "reranking": "text-ranking",
}
_MARKDOWN = re.compile(f"[{re.escape(string.punctuation)}]")
_MOST_CHARACTERS = 1200


def report(summary: Summary) -> str:
    # The first set is the one that steered the run. `evaluate` is given another.
    is_run = summary.training and summary.evaluations
    role = summary.evaluations[0].data.role if is_run else "held-out"
    return _template("report.html").render(vars(summary), curves=charts.curves(summary.lines, role))


def card(summary: Summary) -> str:
    return _template("card.md").render(vars(summary), pipeline=_PIPELINES.get(summary.task))


@functools.cache
def _template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=name.endswith(".html"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.globals.update(charts=charts, count=count, left_out=ledger.describe)
    environment.filters.update(
        number="{:,}".format,
        score=_score,
        clipped=_clipped,
        markdown=_markdown,
        weakest_first=_weakest_first,
    )
    return environment.get_template(f"{name}.jinja")


def _score(value: float) -> str:
    return f"{value:.4f}" if value == 0 or 1e-3 <= abs(value) < 1e4 else f"{value:.4g}"


def _clipped(text: str) -> str:
    more = len(text) - _MOST_CHARACTERS
    return f"{text[:_MOST_CHARACTERS]}… ({count(more, 'more character')})" if more > 0 else text


def _markdown(text: object) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", " ".join(str(text).split()))


def _weakest_first(classes: Mapping[str, Mapping[str, Any]]) -> list[tuple[str, Mapping[str, Any]]]:
    """Those that occur, as truths or as guesses. Among equals, the commonest is first."""
    occurring = [each for each in classes.items() if each[1]["support"] or each[1]["predicted"]]
    return sorted(occurring, key=lambda each: (each[1]["f1"], -each[1]["support"], each[0]))
