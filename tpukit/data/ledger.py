"""Accounts for every row of an input that is not simply used: counts it, lists it or refuses."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import IO

from tpukit.console import count
from tpukit.data.chunk import Chunk, Fault
from tpukit.errors import UsageError

KINDS = {
    "bad": "skipped as bad",
    "unlabelled": "unlabelled left out",
    "rejected": "rejected by the annotator left out",
    "empty": "with an empty text left out",
    "misplaced": "with no answer at its offset left out",
    "blank": "blank left out",
    "kept_empty": "with an empty text",
    "kept_misplaced": "with no answer at its offset",
    "kept_blank": "blank",
    "surplus": "with fields past the last one used",
    "heading": "passed over as a title, a comment or a repeated header",
    "loose": "outside the folders of the classes left out",
    "sheet": "of the workbook's sheets passed over",
}
_FLAWS = ("empty", "misplaced")  # A few are usual in real data, and many mean a wrong reading.
_KEPT_TO_SCORE = (*_FLAWS, "blank")
_MOST_FLAWED, _FEW_ROWS = 0.1, 100
_SHOWN = 5
_QUOTE = re.compile(r"""(?<!\w)b?(['"])(?:\\.|(?!\1).)*\1?""")  # as `repr` writes a string


class Ledger:
    """Follows one pass over an input.

    Args:
        check: Finds the faults that only a task can see.
        training: Whether to leave out examples that can be scored, but not learned from.
        listing: Where to list the rows that are skipped, as JSON Lines that quote none of them.
    """

    def __init__(
        self,
        check: Callable[[Chunk], Iterable[Fault]] = lambda chunk: (),
        training: bool = False,
        skip_bad_rows: bool = False,
        listing: IO[str] | None = None,
    ) -> None:
        self._check, self._training = check, training
        self._skips, self._listing = skip_bad_rows, listing
        self.counts: Counter[str] = Counter()
        self._bad: list[str] = []
        self._start_file()

    def sift(self, chunk: Chunk) -> Chunk:
        """The examples to use. Once the input is sure to be refused, rows are only counted."""
        faults = list(self._check(chunk)) if chunk else []
        if not self._training:
            self.counts.update(f"kept_{f.kind}" for f in faults if f.kind in _KEPT_TO_SCORE)
            faults = [fault for fault in faults if fault.kind not in _KEPT_TO_SCORE]
        # A row that is left out anyway need not be sound.
        chunk = chunk.without(sorted(faults, key=lambda fault: fault.kind == "bad"))
        self._rows += len(chunk)
        for number, reason, kind in sorted(chunk.remarks):
            self.counts[kind] += 1
            self._rows += kind in ("bad", "unlabelled", "rejected", *_FLAWS)
            self._flawed += kind in _FLAWS
            if kind == "bad" or kind in _FLAWS:
                first = self._bad if kind == "bad" else self._flaws
                if len(first) < _SHOWN:
                    first.append(f"{chunk.name_of(number)}: {reason}.")
                if self._listing:
                    line = {**chunk.place_of(number), "reason": _unquoted(reason, chunk)}
                    print(json.dumps(line), file=self._listing)
        return chunk.take([]) if self._bad and not self._skips else chunk

    def end_file(self, name: str) -> None:
        if self._rows > _FEW_ROWS and self._flawed > _MOST_FLAWED * self._rows and not self._skips:
            heading = f"{self._flawed:,} of the {self._rows:,} rows of {name} would be left out"
            raise _refusal(heading, self._flaws, self._flawed)
        self._start_file()

    def end_input(self, name: str) -> None:
        if self._bad and not self._skips:
            number = self.counts["bad"]
            raise _refusal(f"{name} has {count(number, 'bad row')}", self._bad, number)

    def _start_file(self) -> None:
        self._rows = self._flawed = 0
        self._flaws: list[str] = []


def describe(counts: Mapping[str, int]) -> list[str]:
    return [f"{counts[kind]:,} {phrase}" for kind, phrase in KINDS.items() if counts.get(kind)]


def _unquoted(reason: str, chunk: Chunk) -> str:
    """With only the names of columns left in quotes, as the list may lie in a model's folder."""
    names = set(map(repr, chunk.columns.names))
    return _QUOTE.sub(lambda quote: quote[0] if quote[0] in names else "'...'", reason)


def _refusal(heading: str, first: list[str], number: int) -> UsageError:
    more = [f"... and {number - len(first):,} more."] * (number > len(first))
    return UsageError(
        "\n  ".join([f"{heading}:", *first, *more])
        + "\nCorrect the data, or add --skip_bad_rows to go on without such rows and list them."
    )
