"""Every tool, and every pair of them, with every habit, on small real models. CI runs a seeded sample."""

import contextlib
import random

import diffusers
import pytest
import timm
import torch
import torchvision
import transformers

import normkit
from tests.cross.habits import HABITS, TOLERANCES, Setting, state_dict_into_the_original
from tests.cross.tools import ROWS, TOOLS, no_block
from tests.models import TEXT, with_random_statistics

SAMPLE = 200


def small_resnet():
    model = torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1, 1, 1, 1], num_classes=10)
    model.layer3, model.layer4, model.fc = torch.nn.Sequential(), torch.nn.Sequential(), torch.nn.Linear(128, 10)
    return model


MODELS = {
    "resnet": small_resnet,
    "mobilenet": lambda: timm.create_model("test_efficientnet", num_classes=10),
    "pretrained resnet": lambda: transformers.ResNetModel(
        transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic")
    ),
    "bert": lambda: transformers.BertModel(transformers.BertConfig(**TEXT)),
    "vae": lambda: diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=2),
}
INPUTS = {
    "mobilenet": lambda: torch.randn(4, 3, 64, 64),  # so that its last norms see more than four values
    "bert": lambda: torch.randint(99, (4, 9)),
    "vae": lambda: torch.randn(4, 3, 8, 8),
}

# The cells that may raise, and what they must say: the tools in order, the habits if not all, and the message.
REFUSALS = [
    (["backend", "save_memory"], None, "compiled"),
    *[([tool, "to_torch"], ["pretrained"], "given to to_torch") for tool in ("fold", "swap")],
    *[([tool], ["scripted"], "to_torch") for tool in ("layers", "swap", "sync", "freeze", "save_memory")],
    (["swap"], ["state_dict_into_the_original", "pretrained"], "mismatch"),
]


def cells():
    for row in ROWS:
        # A plain copy of a rewritten model is another architecture, as if its layers had been changed by hand.
        is_another = row[-1] == "to_torch" and row[0] in ("fold", "swap", "sync")
        for habit, models in HABITS.items():
            if is_another and habit is state_dict_into_the_original:
                continue
            for model in models or MODELS:
                if all(model in TOOLS[name].models for name in row):
                    yield row, habit, model


def parameters():
    every, chance = list(cells()), random.Random(0)
    singles, pairs = [[cell for cell in every if len(cell[0]) == size] for size in (1, 2)]
    sample = {*chance.sample(singles, SAMPLE // 2), *chance.sample(pairs, SAMPLE // 2)}
    for row, habit, model in every:
        marks = [] if (row, habit, model) in sample else [pytest.mark.heavy]
        yield pytest.param(row, habit, model, id=f"{'+'.join(row)}-{habit.__name__}-{model}", marks=marks)


def setting(name, changes, blocks):
    def build_plain(seed=1):
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            return with_random_statistics(MODELS[name]()).eval()

    def build():
        model = build_plain(0)
        for change in changes:
            model = change(model, x) or model
        return model

    @contextlib.contextmanager
    def block(model, x):
        with contextlib.ExitStack() as stack:
            for each in blocks:
                stack.enter_context(each(model, x))
            yield

    torch.manual_seed(0)
    x = INPUTS.get(name, lambda: torch.randn(4, 3, 32, 32))()
    return Setting(build, build_plain, block, x)


def refusal_of(row, habit):
    for tools, habits, message in REFUSALS:
        if [name for name in row if name in tools] == tools and (habits is None or habit.__name__ in habits):
            return message
    return None


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")
@pytest.mark.parametrize("row, habit, model", list(parameters()))
def test_cell(row, habit, model):
    torch.compiler.reset()
    tools = [TOOLS[name] for name in row]
    try:
        found = habit(setting(model, [tool.apply for tool in tools], [tool.block for tool in tools]))
    except (normkit.ArgumentError, RuntimeError, KeyError) as error:
        if (message := refusal_of(row, habit)) is None or message not in str(error):
            raise
        return
    plain = setting(model, [tool.formula for tool in tools], [no_block])
    # A formula is made of hooks, which most habits would lose. So it is only run.
    expected = (habit if "swap" not in row or habit.__name__ in KEEP_HOOKS else lambda s: s.run(s.build()))(plain)
    assert (found - expected).norm() <= TOLERANCES.get(habit, 1e-4) * expected.norm()


KEEP_HOOKS = "checkpointed", "other_shapes", "two_threads"
