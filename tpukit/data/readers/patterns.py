"""Splits the value of a flag such as --train_files."""

import os
import re

from tpukit.data.readers import tfds

_NAMED_ARRAY = re.compile(r"(\w+)\s*=\s*(.+\.npy(?:\.gz)?)")


def patterns_in(files: str) -> list[str]:
    """Each path or glob that `files` names. A `tfds:` data set has none."""
    return [pattern for _, pattern in named_patterns(files)]


def named_patterns(files: str) -> list[tuple[str | None, str]]:
    """Each path or glob, after the name that stands before it in `input_ids=a.npy`."""
    if "," in files and os.path.exists(os.path.expanduser(files)):  # "Survey, May.csv"
        return [(None, files)]
    parts = [] if files.startswith(tfds.PREFIX) else map(str.strip, files.split(","))
    return [
        (match[1], match[2]) if (match := _NAMED_ARRAY.fullmatch(part)) else (None, part)
        for part in parts
        if part
    ]
