"""Checkpoints as training frameworks save them."""

import argparse
import collections
import copy
import datetime
import enum
import functools
import json
import os
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from normkit import ArgumentError
from normkit.lab.files import load_state


def network(fill=None):
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.Sequential(nn.Linear(4, 2)))
    for tensor in model.state_dict().values() if fill else ():
        tensor.fill_(fill)
    return model


LIVE, EMA = network(1).state_dict(), network(2).state_dict()


def under(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def without(unwanted, state):
    return {key: value for key, value in state.items() if key != unwanted}


@pytest.fixture
def load(tmp_path):
    def saved_and_loaded(checkpoint, key=None, expected=None, **options):
        torch.save(checkpoint, tmp_path / "last.ckpt", **options)
        return load_state(tmp_path / "last.ckpt", expected or network().state_dict(), key)

    return saved_and_loaded


def assert_is(state, wanted):
    torch.testing.assert_close(dict(state), dict(wanted), rtol=0, atol=0, check_dtype=False)


@pytest.mark.parametrize(
    "checkpoint, live, other",
    [
        ({"state_dict": under("ema.", EMA) | under("model.", LIVE)}, "state_dict.model", "ema"),
        ({"state_dict": under("emaModel.module.", EMA) | LIVE}, "state_dict", "emaModel"),
        ({"state_dict_ema": EMA, "state_dict": under("module.", LIVE)}, "state_dict.module", "state_dict_ema"),
        ({"params_ema": EMA, "params": LIVE}, "params", "params_ema"),
        ({"g_ema": EMA, "g": LIVE}, "g", "g_ema"),
        ({"teacher": under("backbone.", EMA), "student": under("module.backbone.", LIVE) | {"head.w": torch.ones(1)}},
         "student.module.backbone", "teacher"),
        (under("encoder_k.", EMA) | under("encoder_q.", LIVE), "encoder_q", "encoder_k"),
        ({"best_model": EMA, "model": under("_orig_mod.module.", LIVE)}, "model._orig_mod.module", "best_model"),
        ({"state_dict": EMA, "current_model_state": LIVE}, "current_model_state", "state_dict"),
        ({"meta": {}, "state_dict": EMA, "ema_state_dict": under("module.", LIVE) | {"steps": torch.tensor(9)}},
         "ema_state_dict.module", "state_dict"),
        ({"ema": network(2).half(), "model": network(1).half()}, "model", "ema"),
        ({"callbacks": {"EMA": {"weights": EMA}}, "state": {"models": [LIVE]}}, "state.models.0", "EMA"),
    ],
)  # fmt: skip
def test_the_live_weights_are_taken_unless_others_are_chosen(load, checkpoint, live, other):
    taken = load(checkpoint)
    assert_is(taken, LIVE)
    assert taken.key == live and other in taken.source
    assert_is(load(checkpoint, other), EMA)


def test_an_average_serves_only_where_there_are_no_live_weights(load):
    assert "seems to be a moving average" in load({"model": None, "ema": network(2)}).source
    with pytest.raises(ArgumentError, match=r"'model' in .* lacks '0\.bias'; --weights-key ema"):
        load({"model": without("0.bias", LIVE), "ema": EMA})


def test_two_models_that_fit_are_not_guessed_between(load):
    with pytest.raises(ArgumentError, match="choose from 'G_A', 'G_B'"):
        load({"G_A": LIVE, "G_B": EMA})
    with pytest.raises(ArgumentError, match="under 'ema'; choose from 'G_A', 'G_B'"):
        load({"G_A": LIVE, "G_B": EMA}, "ema")
    assert_is(load({"G_A": LIVE, "G_B": copy.deepcopy(LIVE)}), LIVE)


@pytest.mark.parametrize("key", [key for key in LIVE if "num_batches" not in key])
def test_a_mismatch_names_the_key_that_is_missing(load, key):
    with pytest.raises(ArgumentError, match=f"it lacks '{key}'$"):
        load({"epoch": 1, "state_dict": under("model.module.", without(key, LIVE))})


@pytest.mark.parametrize(
    "state, cause",
    [
        (LIVE | {"3.weight": torch.ones(1)}, "the model lacks '3.weight'"),
        (LIVE | {"0.bias": torch.ones(5)}, r"'0.bias' has shape \(5,\) there, and \(4,\) in the model"),
        ({"fc.kernel": torch.ones(1)}, "lacks '0.weight' and 8 more, and has 'fc.kernel' instead"),
        ({"epoch": 3}, "holds no tensor"),
    ],
)
def test_other_mismatches(load, state, cause):
    with pytest.raises(ArgumentError, match=cause):
        load(state)


class Settings(dict):
    pass


class Stage(enum.Enum):
    FIT = 1


USUAL = {
    "version": torch.__version__,
    "numpy": [np.ones(3), np.bool_(True), np.float16(1), np.array(["a"]), np.random.get_state()],
    "history": collections.defaultdict(list, loss=[np.float64(1)]),
    "args": argparse.Namespace(folder=Path("runs")),
}


def test_a_class_that_a_library_has_declared_safe(load):
    with torch.serialization.safe_globals([collections.defaultdict]):
        assert_is(load({"model": collections.defaultdict(None, LIVE)}), LIVE)
        assert collections.defaultdict in torch.serialization.get_safe_globals()


def test_whatever_is_saved_beside_the_weights(load):
    settings = Settings(lr=0.1)
    settings["parent"] = settings.root = settings
    extras = {
        "settings": settings,
        "by_stage": {Stage.FIT: collections.deque([1.0], 5), Path("a"): {2}},
        "date": datetime.datetime(2020, 1, 1),
        "generators": [random.Random(0), np.random.default_rng(0), torch.Generator(), range(3)],
        "factory": functools.partial(torch.optim.SGD, lr=0.1),
        "optimizer": torch.optim.Adam(network().parameters()),
    }
    assert_is(load(Settings(USUAL | extras, model=collections.defaultdict(None, LIVE))), LIVE)
    assert_is(load(USUAL | LIVE, _use_new_zipfile_serialization=False), LIVE)


class Call:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


def test_no_code_runs(load, tmp_path):
    marker = tmp_path / "ran"
    assert_is(load({"model": LIVE, "extra": Call(open, (str(marker), "w"))}), LIVE)
    for options in ({}, {"_use_new_zipfile_serialization": False}):
        with pytest.raises(ArgumentError, match="unsafe to load"):
            load({"model": LIVE, "extra": Call(os.mkdir, (str(marker),))}, **options)
    with pytest.raises(ArgumentError, match="unsafe to load"):
        load({"_extra_state": {"stage": Stage.FIT}} | LIVE, expected={"_extra_state": {}} | LIVE)
    assert not marker.exists()


def test_wrappers_on_either_side(load):
    inner = {key.replace("2.0.", "2.module._checkpoint_wrapped_module.0."): value for key, value in LIVE.items()}
    assert_is(load(inner), LIVE)
    assert_is(load(LIVE, expected=under("module._orig_mod.", EMA)), under("module._orig_mod.", LIVE))
    assert_is(load(nn.DataParallel(network(1))), LIVE)
    assert_is(load(torch.compile(network(1), backend="eager")), LIVE)
    own_part = {"module.weight": torch.ones(1), "weight": torch.zeros(1)}
    assert_is(load(under("module.", own_part), expected=own_part), own_part)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_what_torch_itself_would_load(load):
    old = nn.Sequential(nn.utils.weight_norm(nn.Linear(3, 2)), nn.BatchNorm1d(2))
    new = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(3, 2)), nn.LazyBatchNorm1d())
    new.load_state_dict(load(old.state_dict(), expected=new.state_dict()))
    torch.testing.assert_close(new[0].weight, old[0].weight)


def write_shards(folder, name, save):
    stem, suffix = name.split(".")
    shards = {key: f"{stem}-0000{1 + index % 2}-of-00002.{suffix}" for index, key in enumerate(LIVE)}
    for shard in set(shards.values()):
        save({key: LIVE[key] for key in LIVE if shards[key] == shard}, folder / shard)
    (folder / f"{name}.index.json").write_text(json.dumps({"weight_map": shards}))
    return folder / shards["0.weight"]


@pytest.mark.parametrize("name, save", [("model.safetensors", save_file), ("pytorch_model.bin", torch.save)])
def test_a_sharded_folder(tmp_path, name, save):
    shard = write_shards(tmp_path, name, save)
    for other in ("optimizer.pt", "training_args.bin", "pytorch_model.fp16.bin"):
        torch.save(EMA, tmp_path / other)
    assert_is(load_state(tmp_path, EMA), LIVE)
    with pytest.raises(ArgumentError, match="one shard"):
        load_state(shard, EMA)
    shard.unlink()
    with pytest.raises(ArgumentError, match=f"{shard.name}, which does not exist"):
        load_state(tmp_path, EMA)


def test_a_diffusers_pipeline(tmp_path):
    (tmp_path / "unet").mkdir()
    save_file(EMA, tmp_path / "unet/diffusion_pytorch_model.safetensors")
    torch.save(LIVE, tmp_path / "unet/diffusion_pytorch_model.non_ema.bin")
    assert_is(load_state(tmp_path / "unet", EMA), LIVE)
    with pytest.raises(ArgumentError, match="give one of: unet"):
        load_state(tmp_path, EMA)


def test_names_that_transformers_changes_as_it_loads(tmp_path):
    transformers = pytest.importorskip("transformers")

    def bert(layers):
        sizes = {"hidden_size": 4, "num_attention_heads": 1, "intermediate_size": 4, "vocab_size": 9}
        return transformers.BertModel(transformers.BertConfig(num_hidden_layers=layers, **sizes))

    def load_into(model):
        return load_state(tmp_path, model.state_dict(), model=model)

    state = bert(2).state_dict()
    published = {"bert." + key.replace("Norm.weight", "Norm.gamma"): value for key, value in state.items()}
    save_file(published | {"cls.predictions.bias": torch.ones(9)}, tmp_path / "model.safetensors")
    assert_is(load_into(bert(2)), state)
    with pytest.raises(ArgumentError, match=r"it lacks 'encoder\.layer\.2"):
        load_into(bert(3))
    with pytest.raises(ArgumentError, match=r"the model lacks '.*layer\.1"):
        load_into(bert(1))


@pytest.mark.parametrize("name, save", [("model.safetensors", save_file), ("model.pt", torch.save)])
def test_files_that_are_not_whole(tmp_path, name, save):
    save(LIVE, tmp_path / name)
    cut, pointer = (tmp_path / name).read_bytes()[:-30], b"version https://git-lfs.github.com/spec/v1\n"
    for content, cause in ((cut, "cut short"), (b"", "cut short"), (pointer, "Git LFS")):
        (tmp_path / name).write_bytes(content)
        with pytest.raises(ArgumentError, match=cause):
            load_state(tmp_path, EMA)
