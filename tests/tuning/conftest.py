import pytest

from normkit.backends.triton import TRITON, tuned


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(tuned, "_folder", lambda: tmp_path / "verdicts")
    tuned.read_again()
    yield
    tuned.read_again()


@pytest.fixture
def on_triton(monkeypatch):
    """The families of the forward calls that reach Triton."""
    families = []

    class Counting(dict):
        def __getitem__(self, family):
            return lambda *call: families.append(family.name) or launchers[family](*call)

    launchers = TRITON.forward
    monkeypatch.setattr(TRITON, "forward", Counting())
    return families
