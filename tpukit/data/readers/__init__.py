"""Streams examples from files, folders and Python objects, without TensorFlow.

Each format is read as a `Table` of named columns. From there on everything is shared: `columns`
chooses what to read, by the names in `vocabulary`, and `chunking` checks the values and cuts them
into chunks.
"""

from tpukit.data.readers.patterns import patterns_in
from tpukit.data.readers.source import Source, open_source

__all__ = ["Source", "open_source", "patterns_in"]
