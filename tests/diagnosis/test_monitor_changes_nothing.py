"""A run under `monitor` equals the same run without it to the bit, and is still seen."""

import contextlib
import copy
import functools

import lightning
import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils import prune

import normkit
from tests.diagnosis.runs import Transformer, convolutions, steps_of, train
from tests.models import TEXT
from tests.ops.test_distributed import launch


def assert_unchanged(build, run, norm, steps=(0, 2, 4)):
    """`run(model)` gives tensors."""
    results = []
    for block in (contextlib.nullcontext, functools.partial(normkit.monitor, every=2)):
        torch.manual_seed(0)
        torch.compiler.reset()
        with normkit.backend("auto"), block(model := build()) as watch:
            results.append([*run(model), torch.get_rng_state()])
    assert all(torch.equal(old, new) for old, new in zip(*results, strict=True))
    assert not watch.notes and not watch.findings
    assert steps_of(watch, f"input_rms/{norm}") == steps_of(watch, f"gain_gradient/{norm}") == list(steps)
    return watch


def changed(model, *tools):
    for tool in tools:
        tool(model)
    return model


def frozen_encoder():
    layer = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True).eval().requires_grad_(False)
    return nn.Sequential(nn.Identity(), nn.Sequential(Detach(), layer), nn.LayerNorm(16))


class Detach(nn.Module):
    def forward(self, x):
        return x.detach()


CASES = {
    "transformer": (Transformer, "blocks.1.norm"),
    "checkpoints": (lambda: Transformer(reentrant=False), "blocks.1.norm"),
    "reentrant checkpoints": (lambda: Transformer(reentrant=True), "blocks.1.norm"),
    "batch norm": (convolutions, "5"),
    "our layers": (lambda: convolutions(normkit.BatchNorm1d), "1"),
    "our containers": (lambda: convolutions(normkit.BatchNorm1d, normkit.Sequential), "1"),
    "accelerate": (lambda: changed(convolutions(), normkit.accelerate), "1"),
    "save_memory": (lambda: changed(convolutions(), normkit.save_memory), "1"),
    "both": (lambda: changed(Transformer(), normkit.accelerate, normkit.save_memory), "norm"),
    "torch's fast path": (frozen_encoder, "2"),
}


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_eager(case, autocast):
    around = functools.partial(torch.autocast, "cpu", enabled=autocast)
    assert_unchanged(CASES[case][0], functools.partial(train, batches=2, around=around), CASES[case][1])


def in_place(model, backend):
    for block in model.blocks:
        block.compile(backend=backend)
    return model


def around_the_call(model, backend):
    return torch.compile(lambda x: model(x), backend=backend, fullgraph=True)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.heavy)])
@pytest.mark.parametrize(
    "case, compiler",
    [("transformer", how) for how in (torch.compile, in_place, around_the_call)] + [("batch norm", torch.compile)],
)
def test_compiled(case, compiler, backend):
    graphs = []

    def counting(graph, inputs):
        graphs.append(len(graph.graph.nodes))
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    assert_unchanged(
        CASES[case][0], lambda model: train(model, through=compiler(model, backend=counting)), CASES[case][1]
    )
    assert graphs[0] == graphs[1] and len(graphs) == 2


def test_a_hook_that_collects_features_sees_no_repeat():
    def run(model):
        features = []
        prune.random_unstructured(model[4], "weight", 0.5)
        model[4].register_forward_hook(lambda module, args, output: features.append(output.detach()))
        return [*train(model), *features]

    assert_unchanged(CASES["accelerate"][0], run, "5")


def test_a_wrapper_that_has_compiled_already():
    def build():
        train(model := torch.compile(convolutions(), backend="aot_eager"), 1)
        return model

    assert_unchanged(build, train, "1")


def test_trainer(tmp_path):
    def run(model):
        data = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(99, (64, 12))]
        options = {"gradient_accumulation_steps": 2, "gradient_checkpointing": True, "bf16": True, "use_cpu": True}
        arguments = transformers.TrainingArguments(tmp_path, max_steps=5, save_steps=2, report_to=[], **options)
        transformers.Trainer(model, arguments, train_dataset=data).train()
        return model.state_dict().values()

    config = transformers.LlamaConfig(**TEXT, attention_dropout=0.1)
    watch = assert_unchanged(lambda: transformers.LlamaForCausalLM(copy.deepcopy(config)), run, "model.norm")
    assert steps_of(watch, "attention_logit/model.layers.0.self_attn") == [0, 2, 4]


class CallsItsPart(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = convolutions()

    def training_step(self, x):
        return self.net(x).cos().mean()

    def validation_step(self, x):
        self.net(x * 1e9)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


@pytest.mark.filterwarnings("ignore")
def test_lightning(tmp_path):
    def run(model):
        loader = torch.utils.data.DataLoader(torch.randn(32, 8, 16), 8)
        trainer = lightning.Trainer(
            accelerator="cpu", max_steps=5, accumulate_grad_batches=2, default_root_dir=tmp_path
        )
        trainer.fit(model, loader, loader)
        return model.state_dict().values()

    assert_unchanged(CallsItsPart, run, "net.1", steps=(1, 2, 4))


def test_ddp_and_fsdp_with_a_monitor_on_one_rank(tmp_path):
    launch(2, "monitoring", tmp_path)
