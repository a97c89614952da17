"""The `normkit` command."""

import argparse
import contextlib
import json
import os
import re
import sys
import textwrap
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from stat import S_ISREG
from typing import Any, NoReturn

import torch

import normkit
from normkit.errors import ArgumentError
from normkit.extras import require
from normkit.info import info
from normkit.lab import limits
from normkit.lab.bench.cases import SETS, Case
from normkit.lab.bench.layers import bench_layers
from normkit.lab.bench.models import bench_models
from normkit.lab.compare.folders import LAYOUTS
from normkit.lab.compare.results import METHODS, OUT_FOLDER, PLOT_FILE, RESULTS_FILE
from normkit.lab.doctor import Checkpoint, examine_file, examine_model
from normkit.lab.explain import POOLED_OVER, cubes
from normkit.lab.files import json_text, load_tensor
from normkit.lab.files.checkpoints import names_a_checkpoint
from normkit.lab.inputs import Source
from normkit.spec import checks

FOUND_PROBLEMS, FAILED, INTERRUPTED = 1, 2, 130

_PICTURES = (".png", ".svg", ".pdf", ".jpg", ".jpeg")
_SHAPE = re.compile(r"[1-9]\d*([,x×] ?[1-9]\d*)*")


def _one_line(message: str) -> str:
    """Without the C++ stack that torch may append, and short even if it quotes something absurd."""
    message = re.sub(r"(\S{200})\S+", r"\1...", message.split("Exception raised from")[0])
    return textwrap.shorten(message, 800, placeholder=" ...", break_on_hyphens=False)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(FAILED, f"{self.prog}: {_one_line(message)}\n")


def _shape(text: str) -> tuple[int, ...]:
    if not _SHAPE.fullmatch(text):
        raise argparse.ArgumentTypeError(f"expected positive sizes such as 8,3,224,224, got {text!r}")
    return tuple(map(int, re.findall(r"\d+", text)))


def _shape_or_file(text: str) -> Source:
    return Path(text).expanduser() if Path(text).suffix or os.path.exists(text) else _shape(text)


def _output(text: str) -> str:
    """Checked now, so that no work is lost to a mistyped path."""
    if Path(text).is_dir() or not Path(text).parent.is_dir():
        raise argparse.ArgumentTypeError(f"cannot write {text}: it is a folder, or its folder does not exist")
    return text


def _picture(text: str) -> str:
    if Path(text).suffix.lower() not in _PICTURES:
        raise argparse.ArgumentTypeError(f"its name must end in one of {', '.join(_PICTURES)}; got {text!r}")
    return _output(text)


def _add_list(parser: Any, flag: str, kind: Callable[[str], Any], help: str) -> None:
    """Values may be separated by commas or spaces."""

    class Flatten(argparse.Action):
        def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
            try:
                setattr(namespace, self.dest, [kind(item) for value in values for item in value.split(",") if item])
            except ValueError as error:
                parser.error(f"argument {flag}: {error}")

    parser.add_argument(flag, nargs="+", action=Flatten, metavar="A,B", help=help)


def _add_json(parser: Any) -> None:
    parser.add_argument(
        "--json", nargs="?", const="-", type=_output, metavar="FILE", help="write JSON; without FILE, print it"
    )


def _show(result: Any, json_path: str | None, **more_json: Any) -> None:
    data = result.to_dict() | more_json
    print(json.dumps(data, indent=1) if json_path == "-" else result)
    if json_path not in (None, "-"):  # in place, since it may be a link, a pipe or a device
        Path(json_path).write_text(json_text(data), encoding="utf-8")


def _save_draft(json_path: str | None, result: Any) -> None:
    """So that a run which fails or is killed keeps what it has measured. A link or a pipe gets only the whole."""
    if json_path not in (None, "-") and (not os.path.lexists(json_path) or S_ISREG(os.lstat(json_path).st_mode)):
        Path(json_path).write_text(json_text(result.to_dict()), encoding="utf-8")


def _given(options: argparse.Namespace, *names: str) -> dict[str, Any]:
    """Defaults stay with the functions."""
    return {name: getattr(options, name) for name in names if getattr(options, name) is not None}


def _bench(options: argparse.Namespace) -> int:
    is_on_cpu = limits.usable_device(options.device).type == "cpu"
    if options.shape is not None:
        limits.check_shape("--shape", options.shape, limits.INPUT_VALUES if is_on_cpu else limits.GPU_INPUT_VALUES)
    if options.seconds is not None:
        checks.number("--seconds", options.seconds, 0, limits.SECONDS)
    if options.threads is not None:
        limits.check_count("threads", options.threads, limits.THREADS)
        torch.set_num_threads(options.threads)
    settings = {"so_far": partial(_save_draft, options.json), **_given(options, "seconds")}
    if options.model:
        settings["inductor"] = not options.no_compile
        _show(bench_models(options.model, options.shape, options.device, **settings), options.json)
        return 0
    if (options.layer is None) != (options.shape is None):
        raise ArgumentError("--layer and --shape go together, as in: --layer batch+relu --shape 16,64,56,56")
    names = options.set or (["gpu"] if options.device.startswith("cuda") else ["large", "small"])
    for name, known in ((names, SETS), (options.dtype or [], ("float32", "bfloat16", "float16"))):
        if unknown := set(name) - set(known):
            raise ArgumentError(f"unknown choice {unknown.pop()!r}; choose from {', '.join(known)}")
    sets = (
        {"all": [Case.parse(options.layer, options.shape)]} if options.layer else {name: SETS[name] for name in names}
    )
    dtypes = [getattr(torch, name) for name in options.dtype or ("float32", "bfloat16")]
    result = bench_layers(sets, dtypes, options.device, not options.no_compile, **settings)
    _show(result, options.json)
    return 0 if all(timing.agrees for timing in result.timings) else FOUND_PROBLEMS


def _checkpoints(options: argparse.Namespace) -> dict[str, Checkpoint]:
    if options.weights_key is not None and not options.weights:
        raise ArgumentError("--weights-key needs --weights")
    if options.other_weights_key is not None and not (options.other_weights or options.weights):
        raise ArgumentError("--other-weights-key needs --other-weights, or --weights to choose from that file")
    other = options.other_weights or (options.other_weights_key is not None and options.weights)
    given = {"weights": (options.weights, options.weights_key), "other_weights": (other, options.other_weights_key)}
    return {name: Checkpoint(path, key) for name, (path, key) in given.items() if path}


def _doctor(options: argparse.Namespace) -> int:
    if options.model is not None and not options.weights and names_a_checkpoint(options.model):
        options.model, options.weights = None, options.model
    checkpoints = _checkpoints(options)
    if options.model is None:
        if not options.weights:
            raise ArgumentError("give a model, or a checkpoint to judge without one")
        for name in _given(options, "input", "tokens", "other_input", "other_weights", "other_weights_key", "plot"):
            raise ArgumentError(f"--{name.replace('_', '-')} needs a model; give its name, and the file as --weights")
        report, states = examine_file(checkpoints["weights"])
    else:
        if options.plot:
            require("matplotlib")
        sources = {"--input": options.input, "--other-input": options.other_input}
        with contextlib.redirect_stdout(sys.stderr):  # what the model prints would spoil the JSON
            report, states = examine_model(options.model, sources, checkpoints, options.tokens, options.eval)
    for name, state in states.items():
        if state.source != str(Path(checkpoints[name].path)):  # there was a choice to make
            print(f"Took the {name.replace('_', ' ')} from {state.source}.", file=sys.stderr)
    _show(report, options.json, **{name: {"file": str(state.file), "key": state.key} for name, state in states.items()})
    if options.plot:
        report.plot(options.plot)
    return FOUND_PROBLEMS if report.errors else 0


def _compare(options: argparse.Namespace) -> int:
    require("matplotlib")
    names = "methods", "batch_sizes", "learning_rates", "init_scales", "seeds", "epochs", "train_size", "device"
    results = options.out / RESULTS_FILE
    result = normkit.compare(options.data, layout=options.layout, results=results, **_given(options, *names))
    _show(result, options.json)
    result.plot(options.out / PLOT_FILE)
    print(f"Results and plot are in {options.out}.", file=sys.stderr)
    return 0


def _explain(options: argparse.Namespace) -> int:
    if options.figure:
        cubes(options.figure)
        print(f"Wrote {options.figure}.")
        return 0
    is_file = isinstance(options.input, Path)
    source = load_tensor(options.input, limits.EXPLAINED_VALUES) if is_file else options.input
    try:
        print(normkit.explain(options.method, source, **_given(options, "groups")))
    except ArgumentError as error:
        raise ArgumentError(f"{options.input}: {error}" if is_file else str(error)) from error
    return 0


def _tune(options: argparse.Namespace) -> int:
    given = _given(options, "kinds", "dtypes", "device", "sizes", "seconds")
    _show(normkit.tune(again=options.again, **given), options.json)
    return 0


def _info(options: argparse.Namespace) -> int:
    _show(info(), options.json)
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="normkit", description="Benchmark, compare, diagnose, explain and tune normalization.")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(run: Callable[[argparse.Namespace], int], summary: str) -> Any:
        added = commands.add_parser(run.__name__.lstrip("_"), help=summary, description=summary)
        added.set_defaults(run=run)
        return added

    bench = command(_bench, "time layers or whole models against eager and torch.compile")
    _add_list(bench, "--set", str, f"cases to run: {', '.join(SETS)} (default: large,small)")
    bench.add_argument(
        "--layer", help="a method and what is fused with it: layer, rms+residual, batch+skip+relu, group32+silu+mask"
    )
    bench.add_argument("--shape", type=_shape, help="the input of --layer or --model, such as 16,64,56,56")
    _add_list(bench, "--model", str, "a timm name, hf:NAME or package.module:factory")
    _add_list(bench, "--dtype", str, "default: float32,bfloat16")
    bench.add_argument("--device", default="cpu")
    bench.add_argument("--threads", type=int)
    bench.add_argument("--seconds", type=float, help="time to spend on each measurement")
    bench.add_argument(
        "--no-compile", action="store_true", help="leave out torch.compile's Inductor, which takes most of the time"
    )
    _add_json(bench)

    compare = command(_compare, "train one network with each method, and say which to use")
    compare.add_argument(
        "--data", default="digits", help="digits (default), fashion-mnist, an .npz, or a folder of class folders"
    )
    compare.add_argument(
        "--layout", choices=LAYOUTS, help="what the folders at the top of --data are, if their names leave it open"
    )
    _add_list(compare, "--methods", str, f"default: {','.join(METHODS)}")
    _add_list(compare, "--batch-sizes", int, "default: 32,8")
    _add_list(compare, "--learning-rates", float, "at batch size 32, and scaled with it (default: 0.05)")
    _add_list(compare, "--init-scales", float, "factors on the initial weights (default: 1)")
    compare.add_argument("--seeds", type=int, help="how many (default: 3)")
    compare.add_argument("--epochs", type=int, help="default: 3")
    compare.add_argument("--train-size", type=int, help="use only this many training images")
    compare.add_argument("--device")
    compare.add_argument(
        "--out", type=Path, default=Path(OUT_FOLDER), help="the folder for results; a run resumes from it"
    )
    _add_json(compare)

    doctor = command(_doctor, "find what is wrong with a model's normalization; exits with 1 on errors")
    doctor.add_argument(
        "model",
        nargs="?",
        metavar="MODEL|CHECKPOINT",
        help="a timm name, hf:NAME or package.module:factory; or a checkpoint, to judge it without a model",
    )
    data = {"type": _shape_or_file, "action": "append", "metavar": "SHAPE|FILE.npy"}
    doctor.add_argument("--input", help="one for each argument; only real data can reveal stale statistics", **data)
    doctor.add_argument("--tokens", type=int, metavar="N", help="generate whole numbers below N, for a language model")
    doctor.add_argument("--weights", help="a state dict, a training checkpoint or a Hugging Face folder")
    doctor.add_argument("--weights-key", metavar="KEY", help="which copy in it, such as ema (default: the live one)")
    doctor.add_argument("--eval", action="store_true", help="examine the model in eval mode")
    doctor.add_argument("--other-input", help="a second batch, to show how each layer's input shifts", **data)
    doctor.add_argument("--other-weights", help="a second checkpoint, likewise")
    doctor.add_argument("--other-weights-key", metavar="KEY", help="which copy in it, or else in --weights")
    doctor.add_argument("--plot", nargs="?", const="normkit-doctor.png", type=_picture, metavar="FILE")
    _add_json(doctor)

    explain = command(_explain, "work through a norm step by step")
    explain.add_argument("method", nargs="?", default="batch", choices=POOLED_OVER)
    explain.add_argument("input", nargs="?", type=_shape_or_file, metavar="SHAPE|FILE.npy", help="default: a 4×4 image")
    explain.add_argument("--groups", type=int, help="for group (default: 2)")
    explain.add_argument(
        "--figure",
        nargs="?",
        const="normkit-cubes.png",
        type=_picture,
        metavar="FILE",
        help="draw what each method pools",
    )

    tune = command(_tune, "check and time the GPU kernels, and turn on those that are right and faster than torch")
    _add_list(tune, "--kinds", str, "such as layer+residual,batch+skip+relu (default: the usual ones)")
    _add_list(tune, "--dtypes", str, "default: bfloat16,float32,float16")
    _add_list(tune, "--sizes", int, "the numbers of input values to time (default: 1024 to 67108864)")
    tune.add_argument("--device", help="default: cuda")
    tune.add_argument(
        "--seconds", type=float, help="stop before this, and leave the rest to the next run (default: 270)"
    )
    tune.add_argument("--again", action="store_true", help="also judge the kinds that have a verdict")
    _add_json(tune)

    _add_json(command(_info, "show the versions, the processor, and each backend with the reason if it is off"))
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="replace")
    options = _parser().parse_args(arguments)
    try:
        return options.run(options)
    except KeyboardInterrupt:
        resumes = options.command in ("compare", "tune") and not getattr(options, "again", False)
        print("normkit: interrupted" + "; the same command resumes" * resumes, file=sys.stderr)
        return INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except Exception as error:  # the user's own model may raise anything
        if sys.flags.dev_mode:
            raise
        kind = "" if isinstance(error, (ArgumentError, ImportError, OSError)) else f"{type(error).__name__}: "
        print(f"normkit: {kind}{_one_line(str(error))}", file=sys.stderr)
        return FAILED
