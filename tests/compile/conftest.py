import pytest

import normkit


@pytest.fixture(params=["reference", pytest.param("auto", marks=pytest.mark.heavy)])
def either_backend(request):
    """The graph is rewritten alike for both. The kernels for so many kinds of call take minutes to compile."""
    with normkit.backend(request.param):
        yield request.param
