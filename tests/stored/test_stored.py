"""What a release saved opens whole, and computes what it did then."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import normkit
from tests.models import operators_in
from tests.stored.models import Network, build, exercise
from tests.stored.write import compare

each_format = pytest.mark.parametrize("folder", sorted(Path(__file__).parent.glob("format_*")), ids=lambda p: p.name)


def assert_as_stored(name, model, inputs, expected):
    torch.testing.assert_close(exercise(model, inputs), expected, msg=lambda text: f"{name}: {text}")


@each_format
def test_state_dicts(folder):
    models = build()
    for name, (state, inputs, expected) in torch.load(folder / "states.pt").items():
        model, _ = models[name]
        if name == "swap of 1 + weight":  # nothing says whether its weights are from before the swap
            with pytest.raises(RuntimeError, match="load_swapped"):
                model.load_state_dict(state)
            normkit.load_swapped(model, state)
        else:
            model.load_state_dict(state)
        assert_as_stored(name, model, inputs, expected)


@each_format
def test_pickled_modules(folder):
    states, fresh = torch.load(folder / "states.pt"), build()
    for name, model in torch.load(folder / "modules.pt", weights_only=False).items():
        assert repr(model) == repr(fresh[name][0]) or name.startswith("fold")  # which left other classes behind
        assert_as_stored(name, model, *states[name][1:])


@each_format
def test_pickled_rewrites_can_be_undone(folder):
    model = torch.load(folder / "modules.pt", weights_only=False)["freeze and accelerate"]
    assert [*map(type, model.stream.modules())] == [*map(type, Network().stream.modules())]
    assert not {"native_batch_norm", "native_layer_norm", "rsqrt", "silu"} & operators_in(
        lambda: model(torch.ones(2, 4, 5, 6))
    )
    assert len(normkit.restore(model).changed) == 5 and len(normkit.unfreeze(model).changed) == 2
    assert [*map(type, model.modules())] == [*map(type, Network().modules())]


@each_format
def test_results_of_compare(folder, tmp_path):
    stored = json.loads((folder / "results.json").read_text())["experiments"][0]["runs"]
    path = shutil.copy(folder / "results.json", tmp_path)
    assert [run.test_error for run in compare(path).runs] == [run["test_error"] for run in stored]
    assert json.loads(Path(path).read_text())["experiments"][0]["runs"] == stored
