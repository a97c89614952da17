"""The whole command, on Triton's interpreter, with the faults and the clock of `planted/sitecustomize.py`."""

import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock
import pytest
import torch

import normkit
from normkit import cli
from normkit.backends.triton import tuned
from normkit.backends.triton.kinds import kind_of, width_of
from normkit.tuning import checking, children, samples
from normkit.tuning.catalog import kinds_to_judge
from normkit.tuning.timing import faster_boxes

pytest.importorskip("triton", reason="Triton is not installed")

from normkit.tuning import worker

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")

CPU = torch.device("cpu")
COMMAND = ["tune", "--device", "cpu", "--dtypes", "float32", "--sizes", "256,1024", "--seconds", "3000", "--kinds"]


@pytest.fixture(autouse=True)
def _planted(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent / "planted")
    monkeypatch.setattr(children, "PATIENCE", 600.0)


def outcomes():
    return {key.split()[0]: verdict["outcome"] for key, verdict in tuned.read(tuned.setup_of(CPU)).items()}


def test_faulty_kernels_only_stay_off_and_an_interrupted_run_resumes(capsys, monkeypatch, like_a_gpu, on_triton):
    command, send, sent = [*COMMAND, "rms+relu6,rms+gelu,rms+silu,rms+relu,rms"], children.Child.send, []

    def interrupted_once(child, task, kind, sizes):
        sent.append(f"{task} {kind.name}")
        if sent.count("check rms") == 1 and sent[-1] == "check rms":
            raise KeyboardInterrupt
        send(child, task, kind, sizes)

    monkeypatch.setattr(children.Child, "send", interrupted_once)
    norm, small, large = normkit.RMSNorm(128), torch.randn(4, 128), torch.randn(9, 128)
    norm(large)
    assert cli.main(command) == cli.INTERRUPTED and "the same command resumes" in capsys.readouterr().err
    assert outcomes() == {"rms+relu6": "failed", "rms+gelu": "wrong", "rms+silu": "wrong", "rms+relu": "crashed"}

    assert cli.main(command) == 0 and sent[5:] == ["check rms", "time rms"]
    table, progress = capsys.readouterr()
    assert "tune [1/1] rms float32" in progress and "Triton is on for 1 of 5 kinds" in table
    for words in ("no such instruction", "y is off", "gradient of weight is off", "Killed", "1K to 4K, up to 2.0×"):
        assert words in table

    for x, act in ((small, None), (large, "relu6"), (large, "gelu"), (large, "silu"), (large, "relu")):
        norm(x, act=act)
    assert on_triton == []
    norm(large)
    assert on_triton == ["rowwise"]

    assert cli.main([*command, "--json"]) == 0 and len(sent) == 7
    assert json.loads(capsys.readouterr().out)["verdicts"][-1]["speedups"]["training"] == [[0.667, 2]]


def test_a_kernel_that_hangs_stays_off_and_other_ranks_wait_for_the_verdict(monkeypatch):
    started, start = [], subprocess.Popen
    monkeypatch.setattr(children, "PATIENCE", 1.0)
    monkeypatch.setattr(
        subprocess, "Popen", lambda *args, **kwargs: started.append(start(*args, **kwargs)) or started[-1]
    )

    def rank(_):
        return normkit.tune("rms+leaky_relu", torch.float32, device="cpu", seconds=3000, show_progress=False)

    with ThreadPoolExecutor(3) as ranks:
        tables = set(map(str, ranks.map(rank, range(3))))
    assert len(tables) == 1 and "hung" in tables.pop() and outcomes() == {"rms+leaky_relu": "hung"}
    assert [process.poll() for process in started] == [1]

    result = normkit.tune("rms+leaky_relu", "float32", device="cpu", seconds=0, again=True)
    assert "1 kinds to go" in str(result) and outcomes() == {}


def test_a_child_that_cannot_start_is_no_kernels_fault(tmp_path, monkeypatch, capsys):
    (tmp_path / "sitecustomize.py").write_text("raise SystemExit('the GPU is busy')")
    monkeypatch.syspath_prepend(tmp_path)
    assert cli.main([*COMMAND, "rms"]) == cli.FAILED
    assert "cannot start Triton in a process on cpu: " in capsys.readouterr().err and outcomes() == {}


class Scripted:
    """Stands in for a child. `script` gives the outcomes for each request in turn, and then "right"."""

    script, requests, started = {}, [], 0

    def __init__(self, device, replies):
        self.is_ready, self.replies = False, replies
        Scripted.started += 1
        replies.put((self, {"outcome": "ready", "free": 2**40}))

    def send(self, task, kind, sizes):
        self.requests.append(f"{task} {kind.name}")
        outcome, _, detail = (self.script.get(self.requests[-1]) or ["right"]).pop(0).partition(": ")
        if outcome != "silent":
            self.replies.put((self, {"outcome": outcome, "detail": detail}))

    def close(self):
        pass


@pytest.fixture
def script(monkeypatch):
    monkeypatch.setattr(children, "Child", Scripted)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2}, raising=False)
    for name, value in ("script", {}), ("requests", []), ("started", 0):
        monkeypatch.setattr(Scripted, name, value)
    return Scripted.script


def tune_quietly(*kinds, **options):
    return normkit.tune(kinds, "float32", device="cpu", show_progress=False, **options)


def test_only_what_crowding_can_cause_is_tried_again_alone(script):
    script |= {"check rms": ["no room"], "check layer": ["hung"], "check l2": ["crashed: Killed"]}
    script |= {"check rms+relu": ["wrong"], "check rms+gelu": ["crashed: an illegal memory access"]}
    script["check rms+silu"] = ["hung", "hung"]
    tune_quietly(*[request.split()[1] for request in script])
    faults = {"rms+relu": "wrong", "rms+gelu": "crashed", "rms+silu": "hung"}
    assert outcomes() == dict.fromkeys(("rms", "layer", "l2"), "right") | faults
    assert Scripted.requests[6:8] == ["check rms", "time rms"]


@pytest.mark.parametrize("task", ["check", "time"])
def test_a_full_gpu_is_no_kernels_fault(script, task):
    script[f"{task} layer"] = ["no room: out of memory"] * 2
    with pytest.raises(OSError, match=r"no room to judge layer .* out of memory"):
        tune_quietly("rms", "layer")
    assert outcomes() == {"rms": "right"} and Scripted.started == 2


@pytest.mark.parametrize(
    "error, outcome",
    [
        (torch.OutOfMemoryError("CUDA out of memory"), "no room"),
        (RuntimeError("Triton Error [CUDA]: out of memory"), "no room"),
        (OSError(122, "Disk quota exceeded"), "no room"),
        (RuntimeError("CUDA driver error: invalid argument"), "failed"),
    ],
)
def test_a_check_that_could_not_run_has_not_passed(error, outcome, monkeypatch):
    def check(sample):
        if sample.operands["x"].numel() == 1024:
            raise error

    monkeypatch.setattr(worker, "check", check)
    monkeypatch.setattr(worker.faulthandler, "dump_traceback_later", lambda *_, **__: None)
    trial = worker.Trial(kinds_to_judge(["rms"], ["float32"])[0], [1024], CPU, 60)
    assert worker._answer("check", trial)["outcome"] == outcome


def test_the_time_limit_ends_work_that_has_begun(script):
    script["time layer"] = ["silent"]
    result = tune_quietly("rms", "layer", seconds=0)
    assert [kind.name for kind in result.pending] == ["layer"] and outcomes() == {"rms": "right"}


def test_with_nothing_to_judge_the_cache_is_only_read(script, monkeypatch):
    first = tune_quietly("rms")
    monkeypatch.delattr(filelock, "FileLock")
    assert tune_quietly("rms") == first and Scripted.started == 1


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["tune"], "tune needs a GPU"),
        ([*COMMAND, "batch+swish"], "unknown kind 'batch+swish'"),
        ([*COMMAND, "batch+residual"], "no kernel computes 'batch+residual'"),
        ([*COMMAND, "rms+relu+gelu"], "no kernel computes"),
        ([*COMMAND, "rms+rounded"], "only in half precision"),
        ([*COMMAND, "rms", "--dtypes", "float64"], "unknown dtype"),
        ([*COMMAND, "rms", "--sizes", "0"], "at least 1"),
    ],
)
def test_a_refusal_is_one_line(arguments, message, capsys):
    assert cli.main(arguments) == cli.FAILED
    (line,) = "".join(capsys.readouterr()).splitlines()
    assert message in line


def test_each_sample_is_of_its_kind_and_width():
    for kind in kinds_to_judge(None, None):
        for variant in (samples.USUAL_VARIANT, *samples.VARIANTS):
            sample = samples.Sample(kind, samples.shape_for(kind, 49, 1), CPU, variant)
            assert kind_of(sample.family, sample.options, sample.operands) == kind
            assert width_of(sample.family, sample.options, sample.operands["x"]) == 49


@pytest.mark.parametrize("name", ["batch+skip+mask+relu", "layer+residual+scale+shift", "rule"])
def test_right_kernels_pass_the_check(name):
    kind = kinds_to_judge([name], ["float16"])[0]
    checking.check(samples.Sample(kind, samples.odd_shape_for(kind, 9), CPU, samples.VARIANTS[1]))


@pytest.mark.parametrize("name, fault", [("batch", "y is off"), ("batch+mask", "off by nan")])
def test_the_data_shows_lost_digits_and_padding_that_leaks(name, fault, monkeypatch):
    def careless(options, operands):
        x, weight, bias = operands["x"], operands["weight"].view(-1, 1, 1), operands["bias"].view(-1, 1, 1)
        mean, mean_square = (values.mean((0, 2, 3), keepdim=True) for values in (x, x * x))
        return {"y": (x - mean) * (mean_square - mean * mean + options.eps).rsqrt() * weight + bias}

    kind = kinds_to_judge([name], ["float32"])[0]
    sample = samples.Sample(kind, samples.odd_shape_for(kind, 9), CPU)
    exact = sample.call
    monkeypatch.setattr(sample, "call", lambda o, t: (exact if t["x"].dtype is torch.float64 else careless)(o, t))
    with pytest.raises(checking.WrongResult, match=fault):
        checking.check(sample)


def test_only_sizes_between_won_measurements_count():
    widths, sizes = [100, 400], [1000, 4000, 16000, 2**26]
    assert faster_boxes(widths, sizes, [[2, 1.01, 2, 2], [0.5, 0.5, 0.5, 2]]) == [
        (25, 100, 250, 1000),
        (25, 100, 16000, 2**30),
        (25, 1600, 2**26, 2**30),
    ]
    assert faster_boxes(widths, sizes, [[1] * 4] * 2) == []
