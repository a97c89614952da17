"""Draws docs/figures. Training runs are kept in normkit-compare/, and take about 20 minutes if none are there.

mkdir -p normkit-compare && normkit bench --json normkit-compare/speed.json && python benchmarks/figures.py
"""

import json
import statistics
from collections import defaultdict
from pathlib import Path

import torch
from torch import nn

import normkit
from normkit.extras import new_figure
from normkit.lab.explain import cubes

FOLDER = Path(__file__).parents[1] / "docs/figures"
RESULTS = Path(__file__).parents[1] / "normkit-compare"


def speed():
    ratios = defaultdict(lambda: defaultdict(list))
    for timing in json.loads((RESULTS / "speed.json").read_text())["timings"]:
        for name in ("eager", "compile", "normkit") if timing["set"] == "large" else ():
            ratios[timing["layer"]][name].append(timing["seconds"][name] / timing["seconds"]["floor"])
    figure = new_figure(8, 4.6)
    panel = figure.subplots()
    for offset, (name, label, colour) in enumerate(
        [("eager", "torch eager", "0.7"), ("compile", "torch.compile", "0.4"), ("normkit", "normkit", "C0")]
    ):
        means = [statistics.geometric_mean(row[name]) for row in ratios.values()]
        bars = panel.barh(
            [index + (offset - 1) * 0.27 for index in range(len(means))], means, 0.27, label=label, color=colour
        )
        panel.bar_label(bars, fmt="%.1f", padding=2, fontsize=8)
    panel.axvline(1, color="black", linewidth=0.8)
    panel.set_yticks(range(len(ratios)), ratios)
    panel.set_xlabel("time as a multiple of the floor (shorter is better)")
    panel.invert_yaxis()
    panel.legend()
    figure.savefig(FOLDER / "speed.png")


def experiments():
    methods, sizes = ("batch", "batch-renorm", "group"), (32, 16, 8, 4, 2)
    options = {"methods": methods, "batch_sizes": sizes, "train_size": 10000, "epochs": 2}
    normkit.compare("fashion-mnist", results=RESULTS / "fashion-mnist.json", **options).plot(FOLDER / "batch-size.png")
    options = {"batch_sizes": [32], "results": RESULTS / "digits.json"}
    rates = normkit.compare(learning_rates=(0.005, 0.05, 0.5, 5), **options)
    scales = normkit.compare(init_scales=(0.1, 0.3, 1, 3, 10), **options)
    for name, comparison in (("learning-rate", rates), ("initialization", scales)):
        comparison.plot(FOLDER / f"{name}.png")


def linear_layers(model, x):
    torch.manual_seed(1)
    return [depth for depth in normkit.doctor(model, (x,)).depths if depth.layer.endswith("last")]


def depth_figure(runs):
    """One line for each model."""
    figure = new_figure(12, 3.4)
    titles = {"mean": "activation mean", "variance": "activation variance", "gradient_norm": "gradient norm"}
    for panel, (field, title) in zip(figure.subplots(1, 3), titles.items(), strict=True):
        for label, depths in runs.items():
            values = [getattr(depth, field) for depth in depths]
            panel.plot(range(1, len(values) + 1), values, ".-", linewidth=1, markersize=4, label=label)
        panel.set(title=title, xlabel="layer, in the order of running", yscale="linear" if field == "mean" else "log")
        panel.grid(alpha=0.3)
    figure.axes[0].legend()
    return figure


def depth():
    def named(**layers):
        module = nn.Sequential()
        for name, layer in layers.items():
            module.add_module(name, layer)
        return module

    def feed_forward():
        return named(first=nn.Linear(128, 512), act=nn.ReLU(), last=nn.Linear(512, 128))

    torch.manual_seed(0)
    x = torch.randn(256, 128)
    norms = {"no norm": nn.Identity, "BatchNorm": normkit.BatchNorm1d, "LayerNorm": normkit.LayerNorm}
    stacks = {
        label: nn.Sequential(
            *[named(last=nn.Linear(128, 128, bias=False), norm=norm(128), act=nn.ReLU()) for _ in range(30)]
        )
        for label, norm in norms.items()
    }
    depth_figure({label: linear_layers(model, x) for label, model in stacks.items()}).savefig(FOLDER / "depth.png")

    runs = {}
    for label, placement in (("Pre-LN", normkit.PreNorm), ("Post-LN", normkit.PostNorm)):
        blocks = [placement(normkit.LayerNorm(128), feed_forward()) for _ in range(48)]
        for layer in nn.Sequential(*blocks).modules():
            if isinstance(layer, nn.Linear):
                nn.init.xavier_normal_(layer.weight)
        runs[label] = linear_layers(nn.Sequential(*blocks, normkit.LayerNorm(128)), x)
    depth_figure(runs).savefig(FOLDER / "placement.png")


def doctor():
    import transformers

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    texts = ["The mean and the variance of each channel are estimated from the batch.", "It rained, so we stayed in."]
    inputs = transformers.AutoTokenizer.from_pretrained(name)(texts, return_tensors="pt", padding=True)
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32)
    normkit.doctor(model, inputs).plot(FOLDER / "doctor.png")


if __name__ == "__main__":
    cubes(FOLDER / "cubes.png")
    depth()
    doctor()
    speed()
    experiments()
