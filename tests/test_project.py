"""The project as a newcomer meets it: the docs' examples, the example programs, and installing."""

import ast
import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import normkit

ROOT = Path(__file__).parents[1]
PAGES = [
    pytest.param(path, id=path.name, marks=[pytest.mark.heavy] if path.name == "recipes.md" else [])  # it downloads
    for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in path.read_text()
]

# A package may import only those before it.
ORDER = re.findall(
    r"\w+",
    """
    errors docstrings release private stand_ins internals fallback recomputation extras table state spec reference
    backends ops functional layers extend methods registry weights analysis memory acceleration compile rewrites
    statistics diagnosis lab tuning info reports stored cli __main__ __init__
    """,
)
PACKAGE = ROOT / "src/normkit"


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_in_the_docs_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        if "ultralytics" not in block or importlib.util.find_spec("ultralytics"):  # its licence keeps it out of `dev`
            exec(block, namespace)
    assert "normkit" in namespace


def test_the_docs_links_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


def imported_parts(source, package="normkit"):
    """The top-level parts of normkit that the source imports. A public name counts as the part that defines it."""
    for node in ast.walk(ast.parse(source)):
        modules = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        if isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            modules = [f"{module}.{alias.name}" for alias in node.names]
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "normkit":
            modules = [f"normkit.{node.attr}"]
        for part in [module.split(".")[1] for module in modules if module.startswith("normkit.")]:
            yield part if part in ORDER else getattr(normkit, part).__module__.split(".")[1]


@pytest.mark.parametrize(
    "source",
    [
        "import normkit.lab.explain",
        "from normkit import errors, lab",
        "from normkit import errors, compare",
        "import normkit; normkit.compare()",
        "from ..lab import explain",
    ],
)
def test_every_form_of_import_is_seen(source):
    assert "lab" in imported_parts(source, "normkit.ops")


def test_imports_point_one_way():
    for path in PACKAGE.rglob("*.py"):
        parts = path.relative_to(PACKAGE).with_suffix("").parts
        for imported in imported_parts(path.read_text(), ".".join(["normkit", *parts[:-1]])):
            assert ORDER.index(imported) <= ORDER.index(parts[0]), f"{path} imports {imported}"


def test_what_is_printed_survives_a_pipe_on_windows():
    """There a redirected stdout is cp1252."""
    for path in PACKAGE.rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        texts = [node.value for node in nodes if isinstance(node, ast.Constant) and node not in docstrings]
        for text in (text for text in texts if isinstance(text, str)):
            assert text.encode("cp1252", "replace").decode("cp1252") == text, path


def test_the_added_methods_use_the_public_interface_alone():
    assert {part for path in PACKAGE.glob("methods/*.py") for part in imported_parts(path.read_text())} == {"extend"}


def test_the_main_example_gives_both_the_same_loss():
    theirs, ours = run(sys.executable, ROOT / "examples/train_digits.py", "--epochs", "1").splitlines()[-2:]
    assert float(ours.split()[1]) == pytest.approx(float(theirs.split()[1]), rel=0.02)


@pytest.mark.heavy
def test_the_monitor_finds_fault_only_with_the_run_that_diverges():
    _, healthy, diverging = run(sys.executable, ROOT / "examples/monitor_divergence.py").split("With a peak")
    assert "no findings" in healthy and "saturated-attention" in diverging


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
    assert not list(Path(file).parent.rglob("*.nbc")), (
        "pip would leave these behind, and with them an importable folder"
    )
    assert Path(file).is_relative_to(tmp_path) and (Path(file).parent / "py.typed").exists() and len(values) == 2
