import os
import subprocess
import sys
from pathlib import Path


def test_ddp_fsdp_sync_batch_norm_and_collectives(tmp_path):
    script, environment = Path(__file__).with_name("ranks.py"), {**os.environ, "OMP_NUM_THREADS": "1"}
    if sys.platform == "linux":
        environment["GLOO_SOCKET_IFNAME"] = "lo"
    ranks = [
        subprocess.Popen([sys.executable, script, rank, tmp_path / "store"], env=environment, stderr=subprocess.PIPE)
        for rank in "01"
    ]
    try:
        for rank in ranks:
            errors = rank.communicate(timeout=300)[1].decode()
            assert rank.returncode == 0, errors
    finally:
        for rank in ranks:
            rank.kill()
