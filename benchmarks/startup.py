"""What the first call costs, on an empty kernel cache and on a full one. Run: python benchmarks/startup.py"""

import os
import subprocess
import sys
import tempfile

from normkit.table import Table

TIMED = "import time, torch; {setup}; start = time.perf_counter(); {call}; print(time.perf_counter() - start)"
NETWORK = (
    "import normkit, timm; model = timm.create_model('efficientnet_b0').to(memory_format=torch.channels_last); "
    "x = torch.randn(8, 3, 224, 224).contiguous(memory_format=torch.channels_last)"
)
CASES = {
    "import normkit": ("pass", "import normkit"),
    "LayerNorm": ("import normkit", "normkit.LayerNorm(64)(torch.ones(8, 64))"),
    "BatchNorm2d + ReLU": ("import normkit", "normkit.BatchNorm2d(8)(torch.randn(8, 8, 8, 8), act='relu')"),
    "efficientnet_b0 step": (NETWORK, "model(x).sum().backward()"),
    "the same, accelerated": (NETWORK, "normkit.accelerate(model); model(x).sum().backward()"),
}


def seconds(setup, call, cache):
    command = [sys.executable, "-c", TIMED.format(setup=setup, call=call)]
    return float(subprocess.check_output(command, env={**os.environ, "NUMBA_CACHE_DIR": cache}))


def main():
    rows = []
    for name, case in CASES.items():
        with tempfile.TemporaryDirectory() as cache:
            rows.append([name, *[f"{seconds(*case, cache):.2f} s" for _ in ("cold", "warm")]])
    print(Table(["first", "cold cache", "warm cache"], rows))


if __name__ == "__main__":
    main()
