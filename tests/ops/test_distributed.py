"""Real processes on the loopback interface. Each scenario is in `ranks.py`."""

import os
import subprocess
import sys

import pytest
import torch

import normkit


def launch(world, scenario, tmp_path):
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    if sys.platform == "linux":
        environment["GLOO_SOCKET_IFNAME"] = "lo"
    command = [sys.executable, "-m", "tests.ops.ranks", scenario, str(tmp_path / "store"), str(world)]
    ranks = [
        subprocess.Popen(
            [*command, str(rank)], env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        for rank in range(world)
    ]
    try:
        outputs = [process.communicate(timeout=400)[0] for process in ranks]
    finally:
        for process in ranks:
            process.kill()
    assert [process.returncode for process in ranks] == [0] * world, "\n".join(outputs)


@pytest.mark.parametrize("world", [pytest.param(2, marks=pytest.mark.heavy), 3])
@pytest.mark.parametrize("scenario", ["synchronization", "training"])
def test_ranks_agree_with_one_process(world, scenario, tmp_path):
    launch(world, scenario, tmp_path)


@pytest.mark.parametrize("scenario", ["death", "absence"])
def test_a_lost_rank_raises_and_leaves_the_statistics(scenario, tmp_path):
    launch(2, scenario, tmp_path)


def test_recalibrate_and_the_doctor_across_ranks(tmp_path):
    launch(2, "whole_models", tmp_path)


def test_without_a_process_group_it_is_batch_norm():
    synced, plain, x = normkit.SyncBatchNorm(3), normkit.BatchNorm2d(3), torch.randn(4, 3, 5, 5)
    assert torch.equal(synced(x, act="relu"), plain(x, act="relu"))
    torch.nn.SyncBatchNorm(3).load_state_dict(synced.state_dict())
    torch.testing.assert_close(synced.state_dict(), plain.state_dict())
