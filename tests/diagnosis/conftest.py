import pytest

import normkit


@pytest.fixture(autouse=True)
def _without_kernels():
    """The rules are the same on every backend, and each kind of kernel takes seconds to compile."""
    with normkit.backend("reference"):
        yield
