"""Changes an object's attributes for the length of a block."""

import contextlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def replaced(owner: Any, **attributes: Any) -> Iterator[None]:
    """Writes to the instance's dict, so Keras's tracking of layers and weights sees nothing."""
    for name in attributes:
        getattr(owner, name)  # one that a new Keras has renamed must fail, not be ignored
    own = vars(owner)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            own.pop(name, None)
        own.update(before)
