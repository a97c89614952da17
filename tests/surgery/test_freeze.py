import copy
import pickle

import pytest
import torch

import normkit
from tests.surgery.models import (
    network,
)


@pytest.mark.parametrize("accelerated", [False, True])
def test_freeze_survives_train_and_copies(accelerated):
    model = network()
    if accelerated:
        normkit.accelerate(model)
    before = copy.deepcopy(model.state_dict())
    normkit.freeze(model, "1", affine=True)
    model = pickle.loads(pickle.dumps(copy.deepcopy(model))).eval().train()
    model(torch.randn(2, 3, 4, 5))
    assert model.state_dict().keys() == before.keys() and torch.equal(model[1].running_var, before["1.running_var"])
    assert model[5].num_batches_tracked == 1 and not model[1].weight.requires_grad

    assert normkit.unfreeze(model).changed == ["1"]
    model(torch.randn(2, 3, 4, 5))
    assert model[1].num_batches_tracked == 1 and model[1].weight.requires_grad
