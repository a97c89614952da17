import copy
import itertools
import json
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch import nn

import normkit
from normkit.cli import main
from normkit.lab.bench.cases import SETS, Case
from normkit.lab.bench.layers import bench_layers
from normkit.lab.explain import shared_cells
from tests.lab.test_folders import write_images
from tests.models import MODELS

FACTORY = "tests.lab.test_commands:network"


def network():
    return nn.Sequential(nn.Conv2d(3, 4, 1, bias=False), nn.BatchNorm2d(4), nn.ReLU())


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Runs the command in an empty folder, and gives its status, output and errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("normkit.lab.bench.layers.pin_allocator", lambda: None)

    def command(line):
        try:
            status = main(line.split())
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return command


def test_explain_walks_through_the_example(run):
    status, output, _ = run("explain")
    positions = [output.index(value) for value in ("1.625000", "3.984375", "-0.814091", "-1.128181", "3.881607")]
    assert status == 0 and positions == sorted(positions)


@pytest.mark.parametrize("method, dims", [("batch", (0, 2)), ("layer", (1, 2)), ("instance", (2,))])
def test_explain_an_array(run, method, dims):
    x = np.random.default_rng(0).normal(size=(2, 4, 3))
    np.save("x.npy", x)
    output = run(f"explain {method} x.npy")[1]
    standardized = (x - x.mean(dims, keepdims=True)) / np.sqrt(x.var(dims, keepdims=True) + 1e-5)
    assert all(f"{value:.6f}" in output for value in (*x.var(dims).flat, *standardized.flat))


def test_cubes(run, tmp_path):
    extents = {
        method: (shared_cells(method).nonzero().amax(0) + 1).tolist()
        for method in ("batch", "layer", "instance", "group")
    }
    assert extents == {"batch": [6, 1, 6], "layer": [1, 6, 6], "instance": [1, 1, 6], "group": [1, 3, 6]}
    assert run("explain --figure cubes.png")[0] == 0 and (tmp_path / "cubes.png").exists()


@pytest.mark.heavy
def test_every_benchmark_case_agrees_with_its_peer(run):
    names = {case.name for case in itertools.chain(*SETS.values())}
    cases = [Case.parse(name, (3, 64, 5, 8)) for name in sorted(names)]
    assert all(
        timing.agrees for timing in bench_layers({"all": cases}, [torch.float32], compiled=False, seconds=0).timings
    )


def test_bench_writes_json(run, tmp_path):
    status, output, errors = run("bench --layer rms+residual --shape 4,33 --dtype float32 --seconds 0 --json out.json")
    timings = json.loads((tmp_path / "out.json").read_text())["timings"]
    assert status == 0 and "the better peer" in output and "[2/2]" in errors
    assert [set(timing["seconds"]) for timing in timings] == [{"normkit", "eager", "compile", "floor"}] * 2


def test_a_bench_that_fails_keeps_what_it_has_measured(run, tmp_path, monkeypatch):
    outcomes = Mock(side_effect=[{"normkit": 1.0, "eager": 2.0, "floor": 1.0}, RuntimeError("the device was lost")])
    monkeypatch.setattr("normkit.lab.bench.layers.median_times", outcomes)
    status, _, errors = run("bench --layer rms+residual --shape 4,33 --dtype float32 --no-compile --json out.json")
    (timing,) = json.loads((tmp_path / "out.json").read_text())["timings"]
    assert status == 2 and "the device was lost" in errors and timing["seconds"]["eager"] == 2


def test_bench_a_model(run):
    (timing,) = json.loads(run(f"bench --model {FACTORY} --shape 2,3,8,8 --seconds 0 --no-compile --json")[1])[
        "timings"
    ]
    memory = timing["activation_bytes"]
    assert timing["norms"] == 1 and memory["backend"] <= memory["after"] < memory["before"]
    assert set(timing["seconds"]["inference"]) == {"before", "after", "backend"}


def test_compare(run, tmp_path):
    status, output, _ = run(
        "compare --methods batch,none --batch-sizes 16 32 --seeds 2 --epochs 1 --train-size 64 --out here"
    )
    assert status == 0 and "At batch size 16" in output
    assert sorted(path.name for path in (tmp_path / "here").iterdir()) == [
        "errors.png",
        "results.json",
        "results.json.lock",
    ]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: {"epoch": 3, "model": {f"module.{k}": v for k, v in state.items()}},
        lambda state: {"ema": network().state_dict(), "model_state_dict": state},
        lambda state: {"model": state, "accuracy": np.float64(0.9), "step": np.int64(7), "folder": Path("runs")},
        lambda state: {key.replace("0.", "0._orig_mod."): value for key, value in state.items()},
    ],
)
def test_doctor_fails_on_errors(run, wrap):
    torch.save(wrap(network().state_dict() | {"1.running_var": torch.full((4,), torch.nan)}), "weights.pt")
    status, output, _ = run(f"doctor {FACTORY} --input 8,3,4,4 --weights weights.pt --eval --json")
    assert status == 1 and [finding["code"] for finding in json.loads(output)["findings"]] == ["nonfinite-statistics"]
    status, output, _ = run("doctor weights.pt --json")
    assert status == 1 and [finding["code"] for finding in json.loads(output)["findings"]] == ["nonfinite-statistics"]


def test_doctor_takes_a_name_of_timms(run, tmp_path):
    pytest.importorskip("timm")
    status, output, errors = run("doctor test_resnet --input 2,3,32,32 --plot plot.png")
    assert status == 0 and "small-batch" in output and "random weights" in errors and (tmp_path / "plot.png").exists()


@pytest.mark.parametrize("flags", ["", "--input 2,7", "--weights saved", "--input 2,7 --other-input 2,5"])
@pytest.mark.parametrize("name", ["llama", "t5"])
def test_doctor_takes_a_name_of_transformers_with_its_weights(run, name, flags):
    model = MODELS[name]()[0]
    model.config.save_pretrained("bare")
    model.get_input_embeddings().weight.data *= 1e-5
    model.save_pretrained("saved")
    status, output, errors = run(f"doctor hf:{'bare' if 'weights' in flags else 'saved'} {flags}")
    assert status == 0 and "eps-dominates" in output and "random" not in errors
    if not flags:
        _, output, errors = run("doctor hf:bare")
        assert "no findings" in output and "random weights" in errors


def test_doctor_judges_every_copy_in_a_checkpoint_without_a_model(run):
    model = network().append(normkit.spectral_norm(nn.Conv2d(4, 4, 1))).append(nn.utils.spectral_norm(nn.Linear(4, 4)))
    average = copy.deepcopy(model.state_dict())
    for _ in range(30):
        model(torch.randn(8, 3, 4, 4))
    model[1].weight.data.uniform_(0.5, 1.5)
    average |= {name: torch.randn_like(parameter) * 9 for name, parameter in model.named_parameters()}
    average["0.weight"][0] = torch.nan
    torch.save({"model": model.state_dict(), "ema": average, "best_loss": torch.tensor(torch.inf)}, "last.ckpt")

    status, output, _ = run("doctor --weights last.ckpt --json")
    assert status == 1 and [(finding["code"], finding["layer"]) for finding in json.loads(output)["findings"]] == [
        ("nonfinite-parameter", "ema.0"),
        ("never-updated", "ema.1"),
        ("spectral-vectors", "ema.3"),
        ("spectral-vectors", "ema.4"),
    ]
    status, output, _ = run("doctor last.ckpt --weights-key model")
    assert status == 0 and "Examined 1 norm: no findings" in output
    assert "choose from 'model', 'ema'" in run("doctor last.ckpt --weights-key swa")[2]


def test_doctor_judges_statistics_on_real_data_alone(run):
    torch.save(network().state_dict() | {"1.running_mean": torch.full((4,), 9.0)}, "weights.pt")
    np.save("x.npy", np.random.default_rng(0).normal(size=(8, 3, 4, 4)))
    outputs = [run(f"doctor {FACTORY} --weights weights.pt --input {source}")[1] for source in ("8,3,4,4", "x.npy")]
    assert ["stale-statistics" in output for output in outputs] == [False, True]


@pytest.mark.parametrize(
    "line, cause",
    [
        ("bench --layer batch+tanh --shape 2,3", "cannot be fused with 'tanh'"),
        ("bench --layer group5 --shape 2,8,3 --no-compile", "divisible"),
        ("bench --set huge", "unknown choice 'huge'"),
        ("bench --json missing/out.json", "cannot write"),
        ("compare --data nowhere.npz", "does not exist"),
        ("compare --batch-sizes 4,x", "--batch-sizes"),
        ("compare --methods bn", "unknown method 'bn'"),
        ("doctor nowhere:factory --input 1,2", "No module named 'nowhere'"),
        ("doctor", "give a model, or a checkpoint"),
        ("doctor resnet19", "unknown model 'resnet19'"),
        ("doctor lost.pt", "lost.pt does not exist"),
        ("doctor text.txt", "not a state dict"),
        ("doctor text.txt --input 8,3", "--input needs a model"),
        (f"doctor {FACTORY} --input 8,0", "positive sizes"),
        (f"doctor {FACTORY} --input 8,5,4,4", "channels"),
        (f"doctor {FACTORY} --input 8,3,4,4 --weights text.txt", "not a state dict"),
        (f"doctor {FACTORY} --input 8,3,4,4 --plot depth.xyz", "must end in one of .png"),
        ("explain batch text.txt", "not an .npy"),
        ("explain batch 99999999999999999999,2,2", "the limit is 50,000,000"),
        ("explain batch 9999,9999", "99,980,001, and the limit is 50,000,000"),
        ("explain batch " + "9" * 5000, "argument SHAPE"),
        ("explain batch " + ",".join("1" * 70), "axes"),
        ("explain group 2,4,3 --groups 99999999999999999999", "limit"),
        ("explain batch huge.npy", "too many values in huge.npy"),
        ("bench --layer layer --shape 100000,100000", "the limit is 150,000,000"),
        ("bench --model resnet18 --shape 8,3,99999,99999", "the limit is 150,000,000"),
        ("bench --threads 99999999999", "the limit is 1,024"),
        ("bench --threads 0", "at least 1"),
        ("bench --seconds inf", "--seconds"),
        ("bench --device gpu", "cannot use the device 'gpu'"),
        ("compare --seeds 99999999999999999999", "the limit is 1,000"),
        ("compare --epochs 1000000000", "the limit is 10,000"),
        ("compare --seeds 1000 --learning-rates 1,2,3,4,5,6", "too many runs: 156,000"),
        ("compare --batch-sizes 99999999999999999999", "exceeds"),
        ("compare --device cuda:99", "no such GPU"),
        (f"doctor {FACTORY} --input 8,3,99999,99999", "the limit is 150,000,000"),
        (f"doctor {FACTORY} --input 8,3,4,4 --other-input 99999999999999999999", "--other-input"),
        (f"doctor {FACTORY} --input 8,3 --tokens 99999999999999999999", "too many tokens"),
        (f"doctor {FACTORY} --input huge.npy", "too many values in huge.npy"),
        (f"doctor {FACTORY} --input 8,3,4,4 --weights-key ema", "needs --weights"),
        ("explain group 2,5,3", "5 channels"),
        ("explain group 2,4,3 --groups 8", "8 groups"),
    ],
)
def test_a_mistake_gets_one_line(run, tmp_path, line, cause):
    (tmp_path / "text.txt").write_text("no data")
    with open("huge.npy", "wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (10**6, 10**6)})
    status, output, errors = run(line)
    (message,) = [text for text in errors.splitlines() if not text.startswith("bench [")]
    assert (status, output) == (2, "") and cause in message and len(message) < 300


@pytest.mark.parametrize(
    "array, cause",
    [
        (np.zeros((8, 4, 4, 3), "f4"), "(float32, shape (8, 4, 4, 3))"),
        (np.zeros((8, 3, 4, 4), "u1"), "uint8"),
        (np.zeros((0, 3, 4, 4)), "no values"),
        (np.float32(1), "shape ()"),
        (np.zeros((8, 3, 4, 4), "c8"), "real numbers"),
        (np.array([{}]), "plain arrays"),
    ],
)
@pytest.mark.parametrize("flags", ["--input bad.npy --other-input good.npz", "--input good.npz --other-input bad.npy"])
def test_an_unsuitable_input_is_named(run, array, cause, flags):
    np.savez("good.npz", np.ones((8, 3, 4, 4), np.longdouble))
    np.save("bad.npy", array)
    status, _, errors = run(f"doctor {FACTORY} {flags}")
    assert status == 2 and "bad.npy" in errors and cause in errors and "good" not in errors


def test_doctor_says_which_weights_it_took_and_takes_another(run):
    broken = network().state_dict() | {"1.running_var": torch.full((4,), torch.nan)}
    torch.save({"params_ema": broken, "params": network().state_dict()}, "last.pt")
    command = f"doctor {FACTORY} --input 8,3,4,4 --weights last.pt --json"
    status, output, errors = run(command)
    assert status == 0 and json.loads(output)["weights"] == {"file": "last.pt", "key": "params"}
    assert "from 'params' in last.pt; --weights-key can choose 'params_ema'" in errors
    assert run(f"{command} --weights-key params_ema")[0] == 1
    assert json.loads(run(f"{command} --other-weights-key params_ema")[1])["other_weights"]["key"] == "params_ema"


@pytest.mark.parametrize("out", ["normkit-compare", ".", "cat"])
def test_compare_never_reads_its_own_output(run, tmp_path, out):
    for name in ("cat", "dog"):
        write_images(tmp_path / name, 5)
    command = f"compare --data . --methods none --batch-sizes 4 --seeds 1 --epochs 1 --out {out} --json"
    first, second = (json.loads(run(command)[1]) for _ in range(2))
    assert first["experiment"] == second["experiment"] and first["runs"] == second["runs"]
    assert "plotted by compare" in second["notes"][0]


def test_a_missing_extra_names_the_install_command(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert 'pip install ".[lab]"' in run("explain --figure")[2]


def test_the_public_names_exist():
    assert all(callable(getattr(normkit, name)) for name in normkit.__all__ if name not in ("extend", "functional"))


def test_json_is_written_through_a_link(run, tmp_path):
    (tmp_path / "link.json").symlink_to("target.json")
    run(f"doctor {FACTORY} --input 8,3,4,4 --json link.json")
    assert (tmp_path / "link.json").is_symlink() and json.loads((tmp_path / "target.json").read_text())["norms"] == 1


def talkative():
    print("building")
    return network()


def test_what_a_model_prints_stays_out_of_the_json(run):
    _, output, errors = run("doctor tests.lab.test_commands:talkative --input 8,3,4,4 --json")
    assert json.loads(output)["norms"] == 1 and "building" in errors


def tied():
    model = nn.Sequential(nn.Embedding(9, 4), nn.LayerNorm(4), nn.Linear(4, 9, bias=False))
    model[2].weight = model[0].weight
    return model


def test_doctor_reads_a_language_models_files(run):
    pytest.importorskip("safetensors.torch").save_model(tied(), "weights.safetensors")
    np.save("tokens.npy", np.arange(8, dtype=np.uint16).reshape(2, 4))
    status, _, errors = run("doctor tests.lab.test_commands:tied --input tokens.npy --weights weights.safetensors")
    assert (status, errors) == (0, "")
