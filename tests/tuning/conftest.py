import pytest

from normkit.ops import backend, verdicts


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(verdicts, "_folder", lambda: tmp_path / "verdicts")
    backend.forget_choices()
    yield
    backend.forget_choices()


@pytest.fixture
def on_triton(monkeypatch):
    """The families of the forward calls that reach Triton."""
    families = []

    class Counting(dict):
        def __getitem__(self, family):
            return lambda *call: families.append(family.name) or launchers[family](*call)

    launchers = backend.FORWARD["triton"]
    monkeypatch.setitem(backend.FORWARD, "triton", Counting())
    return families
