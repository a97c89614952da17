"""The kernel cache never stops a layer, and neither does anything that happens during a compilation."""

import errno
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import normkit
from normkit.backends.cpu.call import cache
from tests.support import run_python

PRELUDE = """
import os, signal, sys, threading, time, torch, normkit
from tests import formulas, support

def check(dtype=torch.float32):
    x = torch.randn(9, 50).to(dtype)
    support.assert_near(normkit.functional.rms_norm(x, eps=1e-5), formulas.rms_norm(x.double()))

def wait_for_the_compiler():
    while "numba" not in sys.modules:
        time.sleep(0.001)
"""


@pytest.fixture(scope="module")
def warmed(tmp_path_factory):
    """Two processes have filled it at once, with different variants."""
    folder = tmp_path_factory.mktemp("cache")
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda dtype: run_with(folder, f"check(torch.{dtype})"), ["float32", "bfloat16"]))
    return folder


def run_with(folder, code, **environment):
    return run_python(PRELUDE + code, env=os.environ | {"NUMBA_CACHE_DIR": str(folder), **environment})


def without_kernels(warmed, tmp_path):
    """A copy that keeps only the entry, which takes longest to compile."""
    return shutil.copytree(warmed, tmp_path / "cache", ignore=shutil.ignore_patterns("rowwise*"))


def test_a_warm_cache_needs_no_numba_and_is_not_written(warmed):
    before = {path: path.stat().st_mtime_ns for path in warmed.rglob("*")}
    assert run_with(warmed, "check(); check(torch.bfloat16); print('numba' in sys.modules)") == "False\n"
    assert {path: path.stat().st_mtime_ns for path in warmed.rglob("*")} == before


def test_a_cache_beside_a_read_only_package_is_read(warmed, tmp_path):
    shutil.copytree(Path(normkit.__file__).parent, tmp_path / "normkit", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copytree(warmed / "normkit", tmp_path / ".normkit-cache")
    homeless = dict.fromkeys(("HOME", "XDG_CACHE_HOME"), os.devnull)
    path = os.pathsep.join([str(tmp_path), os.environ["PYTHONPATH"]])
    output = run_with("", "check(); print('numba' in sys.modules, normkit.__file__)", PYTHONPATH=path, **homeless)
    assert output.startswith(f"False {tmp_path}")


@pytest.fixture
def folders(tmp_path, monkeypatch):
    folders = [tmp_path / "first", tmp_path / "second"]
    monkeypatch.setattr(cache, "_folders", lambda: folders)
    return folders


DAMAGE = {
    "empty": lambda data: b"",
    "truncated": lambda data: data[:-1],
    "one bit": lambda data: data[:-1] + bytes([data[-1] ^ 1]),
    "zeros": lambda data: bytes(len(data)),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_file_is_made_again(folders, damage):
    cache.cached("kernel", lambda: b"first")
    (path,) = folders[0].iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert cache.cached("kernel", lambda: b"second") == cache.cached("kernel", pytest.fail) == b"second"


def test_a_file_under_another_name_is_not_used(folders):
    cache.cached("one", lambda: b"one")
    next(folders[0].iterdir()).rename(folders[0] / "other.nbc")
    assert cache.cached("other", lambda: b"other") == b"other"


def test_the_next_folder_serves_where_one_cannot_be_written(folders):
    folders[0].touch()  # a file in its place stops even the superuser
    assert cache.cached("kernel", lambda: b"code") == cache.cached("kernel", pytest.fail) == b"code"


def test_a_full_disk_only_loses_the_caching(folders, monkeypatch):
    def write_part(path, data, write=Path.write_bytes):
        write(path, data[:5])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_part)
    assert cache.cached("kernel", lambda: b"code") == b"code"
    assert not [path for folder in folders for path in folder.iterdir()]


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_a_child_forked_while_another_thread_compiles(warmed, tmp_path):
    code = """
torch.set_num_threads(1)
torch.testing.assert_close(torch.ones(1), torch.ones(1))  # its first call imports, which no fork may interrupt
thread = threading.Thread(target=check)
thread.start()
wait_for_the_compiler()
if (child := os.fork()) == 0:
    signal.alarm(120)
    check(), check(torch.bfloat16)
    os._exit(0)
thread.join()
print(os.waitpid(child, 0)[1])
"""
    assert run_with(without_kernels(warmed, tmp_path), code) == "0\n"


def test_ctrl_c_during_the_first_call(warmed, tmp_path):
    code = """
signal.signal(signal.SIGINT, signal.default_int_handler)
threading.Thread(target=lambda: (wait_for_the_compiler(), os.kill(os.getpid(), signal.SIGINT))).start()
try:
    check()
except KeyboardInterrupt:
    check()
    print("interrupted")
"""
    assert run_with(without_kernels(warmed, tmp_path), code) == "interrupted\n"


def test_without_the_jit_auto_uses_torchs_operators(tmp_path):
    code = """
check()
model = torch.nn.Sequential(torch.nn.BatchNorm1d(3), torch.nn.ReLU(), normkit.SwitchableNorm1d(3))
normkit.accelerate(model)
model(torch.randn(4, 3, 5)).sum().backward()
try:
    with normkit.backend("cpu"):
        check()
except normkit.BackendError as error:
    print(error, "llvmlite" in sys.modules)
"""
    output = run_with(tmp_path, code, NUMBA_DISABLE_JIT="1")
    assert "NUMBA_DISABLE_JIT" in output and output.endswith("False\n")
