"""The project as a newcomer meets it: the docs' examples, the example programs, and installing."""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in path.read_text()]

# A package may import only those before it.
ORDER = ["errors", "extras", "table", "state", "reference", "kernels", "ops", "functional", "layers", "weights"]
ORDER += ["surgery", "diagnosis", "lab", "cli", "__main__", "__init__"]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_in_the_docs_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(block, namespace)
    assert "normkit" in namespace


def test_the_docs_links_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


def test_imports_point_one_way():
    package = ROOT / "src/normkit"
    for path in package.rglob("*.py"):
        own = ORDER.index(path.relative_to(package).parts[0].removesuffix(".py"))
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("normkit"):
                imported = node.module.split(".")[1] if "." in node.module else node.names[0].name
                assert ORDER.index(imported) <= own, f"{path.name} imports {imported}"


def test_the_main_example_gives_both_the_same_loss():
    theirs, ours = run(sys.executable, ROOT / "examples/train_digits.py", "--epochs", "1").splitlines()[-2:]
    assert float(ours.split()[1]) == pytest.approx(float(theirs.split()[1]), rel=0.02)


@pytest.mark.heavy
def test_the_distributed_example():
    launcher = sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1", "--nproc-per-node", "2"
    assert "for each layer" in run(*launcher, ROOT / "examples/train_distributed.py")


@pytest.mark.heavy
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs(source, tmp_path):
    if source == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT)
    requirement = next(tmp_path.glob("*.whl")) if source == "wheel" else f"git+{ROOT.as_uri()}"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path / "site", requirement)
    code = "import normkit, torch; print(normkit.__file__, normkit.RMSNorm(2)(torch.ones(2)).tolist())"
    file, *values = run(
        sys.executable, "-c", code, cwd=tmp_path, env={**os.environ, "PYTHONPATH": str(tmp_path / "site")}
    ).split()
    assert Path(file).is_relative_to(tmp_path) and (Path(file).parent / "py.typed").exists() and len(values) == 2
