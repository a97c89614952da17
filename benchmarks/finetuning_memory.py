"""The peak and the time of a training step of transformers under autocast, with `save_memory` and with checkpointing.

The weights are random. SmolLM2 has the size of the published 135M, and Qwen3 and Gemma its width and ten layers.

Run: python benchmarks/finetuning_memory.py [part of a name ...]
"""

import copy
import sys
import warnings

import diffusers
import peft
import torch
import transformers

import normkit
from normkit.lab.bench.timing import median_times
from normkit.memory.peak import peak_bytes
from normkit.table import Table

CPU = torch.device("cpu")
SMOL = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "head_dim": 64,
}


def language_model(family, layers=10, lora=False):
    sizes = {"num_hidden_layers": layers, "vocab_size": 49152, "tie_word_embeddings": True, **SMOL}
    config = getattr(transformers, f"{family}Config")(**sizes, use_cache=False)
    model, tokens = transformers.AutoModelForCausalLM.from_config(config), torch.randint(49152, (1, 256))
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, lora_dropout=0.05, target_modules="all-linear"))
    return model, lambda model: model(input_ids=tokens, labels=tokens).loss


def diffusion_transformer():
    model = diffusers.DiTTransformer2DModel(num_attention_heads=6, attention_head_dim=64, num_layers=6, sample_size=32)
    latents, steps = torch.randn(4, 4, 32, 32), torch.arange(4)
    return model, lambda model: model(latents, steps, class_labels=steps).sample.float().square().mean()


CASES = {
    "SmolLM2": lambda: language_model("Llama", 30),
    "SmolLM2, LoRA": lambda: language_model("Llama", 30, lora=True),
    "Qwen3, LoRA": lambda: language_model("Qwen3", lora=True),
    "Gemma": lambda: language_model("Gemma"),
    "DiT": diffusion_transformer,
}


def checkpoint(model):
    if hasattr(model, "enable_gradient_checkpointing"):
        model.enable_gradient_checkpointing()
    else:
        model.gradient_checkpointing_enable({"use_reentrant": False})


CONTESTANTS = {
    "torch": (),
    "save_memory": (normkit.save_memory,),
    "checkpointing": (checkpoint,),
    "both": (checkpoint, normkit.save_memory),
}


def step_of(model, loss, changes):
    model = copy.deepcopy(model).train()
    for change in changes:
        change(model)

    def step():
        model.zero_grad(set_to_none=False)
        with torch.autocast("cpu"):
            value = loss(model)
        value.backward()

    return step


def main(patterns):
    warnings.simplefilter("ignore")
    rows = []
    for name in [name for name in CASES if not patterns or any(pattern in name for pattern in patterns)]:
        model, loss = CASES[name]()
        steps = {contestant: step_of(model, loss, changes) for contestant, changes in CONTESTANTS.items()}
        times, peaks = median_times(steps, CPU, 4), {key: peak_bytes(step, CPU) for key, step in steps.items()}
        cells = [f"{peaks[key] / peaks['torch']:.2f}, {times[key] / times['torch']:.2f}×" for key in [*steps][1:]]
        rows.append([name, f"{peaks['torch'] / 2**20:.0f} MiB", *cells])
    print(Table(["model", *CONTESTANTS], rows, "Each cell is the share of torch's peak, and the time over torch's."))


if __name__ == "__main__":
    main(sys.argv[1:])
