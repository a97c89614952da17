"""`measure` and `pinned`. The oracle is the same model, in float64, on the whole image."""

import copy

import pytest
import torch
from torch import nn

import normkit
from tests.support import assert_near, operators_in

NORMS = {
    "group": lambda: nn.GroupNorm(2, 4),
    "instance": lambda: nn.InstanceNorm2d(4, affine=True),
    "ours": lambda: normkit.Sequential(normkit.GroupNorm(2, 4), nn.SiLU()),
}


def deep(norm):
    return nn.Sequential(*[layer for _ in range(3) for layer in (nn.Conv2d(4, 4, 1), norm(), nn.Tanh())])


def image(samples=2):
    return torch.randn(samples, 4, 6, 20) + torch.linspace(-3, 3, 20) * torch.randn(samples, 4, 1, 1)


@pytest.mark.parametrize("norm", NORMS.values(), ids=NORMS)
def test_tiles_of_any_size_give_the_whole_image(norm):
    model, x = deep(norm), image()
    tiles = x.split([3, 8, 5, 4], dim=3)
    with normkit.pinned(model, normkit.measure(model, lambda: [model(tile) for tile in tiles])):
        y = torch.cat([model(tile) for tile in tiles], dim=3)
        assert not any("norm" in name for name in operators_in(lambda: model(x)))
    assert_near(y, copy.deepcopy(model).double()(x.double()), floor=20)


def test_rows_that_are_tiles_of_one_sample():
    model, x = deep(NORMS["group"]), image(1)
    batches = torch.cat(x.chunk(5, dim=3)).split(3)
    with pytest.raises(normkit.ArgumentError, match="one_sample=True"):
        normkit.measure(model, lambda: [model(batch) for batch in batches])
    statistics = normkit.measure(model, lambda: [model(batch) for batch in batches], one_sample=True)
    with normkit.pinned(model, statistics):
        y = torch.cat(torch.cat([model(batch) for batch in batches]).split(1), dim=3)
    assert_near(y, model.double()(x.double()), floor=20)


def test_measuring_moves_no_running_statistics():
    model = nn.Sequential(nn.BatchNorm2d(4), nn.GroupNorm(2, 4))
    normkit.measure(model, lambda: model(image()))
    assert model[0].num_batches_tracked == 0


def test_mistakes():
    model, other = nn.Sequential(nn.GroupNorm(2, 4)), nn.Sequential(normkit.GlobalResponseNorm(4))
    statistics = normkit.measure(model, lambda: model(image()))
    for arguments, message in [
        ((model, lambda: None), "called no"),
        ((model, lambda: model(image() / 0)), "not finite"),
        ((other, lambda: other(image())), "cannot be pinned"),
    ]:
        with pytest.raises(normkit.ArgumentError, match=message):
            normkit.measure(*arguments)
    with pytest.raises(normkit.ArgumentError, match="3 samples"), normkit.pinned(model, statistics):
        model(image(3))
    with pytest.raises(normkit.ArgumentError, match="another model"), normkit.pinned(model[0], statistics):
        pytest.fail("the block ran")
