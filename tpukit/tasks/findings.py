"""What an evaluation finds beside its scores: how each class fares, and the worst errors."""

import dataclasses
import heapq
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

from tpukit.tasks.entities import Entity

MOST_MISTAKES = 200
NOTHING = "(none)"  # what a missed entity was taken for, and what a false one really is


@dataclasses.dataclass(frozen=True)
class Mistake:
    """One input that the model got wrong.

    Attributes:
        index: Its place among the inputs that were scored, from 0.
        severity: The higher, the worse.
        truth, guess: Labels, numbers or positions. A run's folder keeps these, so never text.
        probability: What the model gave its guess, where it gives one.
        quoted: The truth and the guess in the input's own words, for a page that may show them.
    """

    index: int
    severity: float
    truth: str
    guess: str
    probability: float | None = None
    quoted: tuple[str, str] | None = None


class Findings:
    """Filled by `Task.metrics`, one input at a time, in memory that follows only the classes.

    Args:
        unit: What the names are names of.
        classes: Those to list even if they never occur.
    """

    def __init__(self, unit: str = "class", classes: Sequence[str] = ()) -> None:
        self.unit, self._classes = unit, classes
        self.true, self.guessed, self.right = (Counter[str]() for _ in range(3))
        self.confusions: Counter[tuple[str, str]] = Counter()  # by truth and guess
        self.wrong = 0  # inputs
        self._worst: list[tuple[float, int, Mistake]] = []

    def add_class(self, truth: str, guess: str) -> None:
        self.true[truth] += 1
        self.guessed[guess] += 1
        if truth == guess:
            self.right[truth] += 1
        else:
            self.confusions[truth, guess] += 1

    def add_sets(self, truth: Collection[str], guess: Collection[str]) -> None:
        """Only a lone miss beside a lone extra shows what was taken for what."""
        self.true.update(truth)
        self.guessed.update(guess)
        self.right.update({*truth} & {*guess})
        missed, extra = {*truth} - {*guess}, {*guess} - {*truth}
        if len(missed) == len(extra) == 1:
            self.confusions[missed.pop(), extra.pop()] += 1

    def add_entities(
        self, index: int, true: set[Entity], guessed: set[Entity], words: Sequence[str] | None
    ) -> None:
        """One sentence. An entity is taken for another type only if its words are the same."""
        for tally, entities in ((self.true, true), (self.guessed, guessed)):
            tally.update(kind for kind, _, _ in entities)
        self.right.update(kind for kind, _, _ in true & guessed)
        missed, extra = true - guessed, guessed - true
        if not missed and not extra:
            return
        truths, guesses = ({each[1:]: each[0] for each in side} for side in (missed, extra))
        self.confusions.update(
            (truths.get(span, NOTHING), guesses.get(span, NOTHING))
            for span in sorted({*truths, *guesses})
        )
        quoted = (_listed(missed, words), _listed(extra, words)) if words else None
        severity = len(missed) + len(extra)
        self.add_mistake(Mistake(index, severity, _listed(missed), _listed(extra), quoted=quoted))

    def add_mistake(self, mistake: Mistake) -> None:
        self.wrong += 1
        keep = heapq.heappush if len(self._worst) < MOST_MISTAKES else heapq.heappushpop
        keep(self._worst, (mistake.severity, -mistake.index, mistake))

    @property
    def worst(self) -> list[Mistake]:
        return [mistake for _, _, mistake in sorted(self._worst, reverse=True)]

    def by_class(self) -> dict[str, dict[str, Any]]:
        """As scikit-learn has them, where a share of nothing is 0."""
        return {
            name: {
                "precision": self.right[name] / max(self.guessed[name], 1),
                "recall": self.right[name] / max(self.true[name], 1),
                "f1": 2 * self.right[name] / max(self.true[name] + self.guessed[name], 1),
                "support": self.true[name],
                "predicted": self.guessed[name],
            }
            for name in {
                **dict.fromkeys(self._classes),
                **dict.fromkeys(sorted(self.true | self.guessed)),
            }
        }


def _listed(entities: Collection[Entity], words: Sequence[str] | None = None) -> str:
    def describe(kind: str, first: int, last: int) -> str:
        place = f"word {first + 1}" if first == last else f"words {first + 1} to {last + 1}"
        return f"{kind} ({' '.join(words[first : last + 1]) if words else place})"

    return ", ".join(describe(*each) for each in sorted(entities, key=lambda x: x[1:])) or NOTHING
