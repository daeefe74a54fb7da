import keras
import pytest


@pytest.fixture(autouse=True)
def no_distribution_is_left():
    """On JAX, `connect` sets one for the rest of the process."""
    yield
    keras.distribution.set_distribution(None)
