"""Writes the files of one format version. Run it with the release that defines the version, before any class moves:

PYTHONPATH=<that release>/src python -m tests.stored.write tests/stored/format_2
"""

import copy
import sys
from pathlib import Path

import numpy as np
import torch
from torch.nn.utils import parametrize

import normkit
from tests.stored.models import build, exercise


def compare(results):
    labels = np.arange(20) % 2
    images = np.sin(np.arange(20 * 64).reshape(20, 8, 8)) + labels[:, None, None]
    options = {"methods": ["batch", "none"], "batch_sizes": [8], "seeds": 1, "epochs": 1, "show_progress": False}
    return normkit.compare((images, labels), results=results, **options)


def main(folder):
    folder.mkdir()
    torch.manual_seed(0)
    states, pickles = {}, {}
    for name, (model, shapes) in build().items():
        inputs = [torch.randn(shape) * 2 + 1 for shape in shapes]
        for parameter in model.parameters():
            parameter.data.uniform_(0.2, 0.8)
        exercise(model, inputs)
        states[name] = copy.deepcopy(model.state_dict()), inputs, exercise(copy.deepcopy(model), inputs)
        if not parametrize.is_parametrized(model):  # torch refuses to pickle those
            pickles[name] = model
    torch.save(states, folder / "states.pt")
    torch.save(pickles, folder / "modules.pt")
    compare(folder / "results.json")
    (folder / "results.json.lock").unlink(missing_ok=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
