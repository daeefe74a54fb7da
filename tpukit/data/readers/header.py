"""Looks up a table's columns, and names them in messages."""

import shlex
from collections.abc import Sequence

from tpukit.data.readers.vocabulary import Tiers, key_of
from tpukit.errors import UsageError
from tpukit.options import as_flag

_MAX_LISTED = 30


def listed(names: Sequence[str]) -> str:
    shown = ", ".join(repr(name[:40]) for name in names[:_MAX_LISTED])
    return shown + (", ..." if len(names) > _MAX_LISTED else "")


class Header:
    """A table's column names, looked up whatever their case, spacing and punctuation."""

    def __init__(self, source: str, names: Sequence[str]) -> None:
        self.source = source
        self.names = names

    def find(self, name: str | None) -> str | None:
        if name is None:
            return None
        found = [each for each in self.names if each == name]
        found = found or [each for each in self.names if key_of(each) == key_of(name)]
        if len(found) > 1:
            raise UsageError(f"{self.source} has the columns {listed(found)}. Rename all but one.")
        return found[0] if found else None

    def find_all(self, names: Sequence[str]) -> tuple[str, ...]:
        """Returns all of `names`, or none."""
        found = tuple(filter(None, map(self.find, names)))
        return found if len(found) == len(names) else ()

    def require(self, name: str, flag: str) -> str:
        found = self.find(name)
        if found is None and name.isdecimal() and int(name) < len(self.names):
            found = self.find(self.names[int(name)])
        if found is None:
            raise UsageError(
                f"{self.source} has no column {name!r}, which {flag} names. "
                f"Its columns are {listed(self.names)}."
            )
        return found

    def candidates(self, tiers: Tiers) -> list[str]:
        """Returns the columns that are named in the first tier to name any."""
        for tier in tiers:
            keys = " ".join(tier).split()
            if found := [name for name in self.names if key_of(name) in keys]:
                return found
        return []

    def recognise(self, tiers: Tiers) -> tuple[str, ...]:
        """Returns the entry that accounts for every candidate, if there is one."""
        found = self.candidates(tiers)
        for keys in (entry.split() for tier in tiers for entry in tier):
            if sorted(keys) == sorted(map(key_of, found)):
                return tuple(sorted(found, key=lambda name: keys.index(key_of(name))))
        return ()

    def recognise_one(self, tiers: Tiers) -> str | None:
        return next(iter(self.recognise(tiers)), None)


def either(flag: str, names: Sequence[str]) -> str:
    """The flag with each of these columns, a line each, ready to paste."""
    return "".join(f"\n  {shlex.quote(as_flag(flag, name))}" for name in names[:_MAX_LISTED])
