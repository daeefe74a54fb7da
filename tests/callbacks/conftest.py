from tests.keras_fit.conftest import no_distribution_is_left  # noqa: F401
