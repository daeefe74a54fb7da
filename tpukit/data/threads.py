"""Keeps the tokenizer's cores busy while Python handles what it has already returned."""

import collections
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

_AHEAD = 2  # while one call holds the interpreter's lock, the other has work queued in Rust
Item = TypeVar("Item")
Result = TypeVar("Result")


def map_ahead(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """`map`, computed in threads. Unlike `Executor.map`, it reads only a few items ahead."""
    pending: collections.deque[Future[Result]] = collections.deque()
    with ThreadPoolExecutor(_AHEAD) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > _AHEAD:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
