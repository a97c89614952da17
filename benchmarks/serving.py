"""Inference on one sample, before and after `accelerate`. Run: python benchmarks/serving.py [images] [text] [video]

The weights are random, and both contestants share them. Only the language models' configurations are downloaded.
"""

import argparse
import copy
import statistics
from functools import partial

import diffusers
import timm
import torch
import torchvision
import transformers

import normkit
from normkit.lab.bench.timing import hardware, median_times, pin_allocator
from normkit.table import Table

CPU = torch.device("cpu")
LAYOUTS = {"contiguous": torch.contiguous_format, "channels-last": torch.channels_last}
TIMM = "mobilenetv2_100 mobilenetv3_small_100 efficientnet_b0 resnet18 resnet50 convnext_tiny vit_tiny_patch16_224"
TORCHVISION = "mobilenet_v2 efficientnet_b0 resnet18"


def images():
    models = {name: partial(timm.create_model, name) for name in TIMM.split()}
    models |= {f"torchvision {name}": partial(torchvision.models.get_model, name) for name in TORCHVISION.split()}
    for name, build in models.items():
        for label, layout in LAYOUTS.items():
            x = torch.randn(1, 3, 224, 224).contiguous(memory_format=layout)
            yield name, label, build().to(memory_format=layout), lambda model, x=x: model(x)


def text():
    prompt = torch.arange(1, 5)[None]
    for name in ("distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(name)).float()
        options = {"min_new_tokens": 8, "max_new_tokens": 8, "pad_token_id": 0, "do_sample": False}
        yield name, "8 tokens, with a cache", model, lambda model, options=options: model.generate(prompt, **options)


def video():
    for dtype in (torch.float32, torch.bfloat16):
        latent = torch.randn(1, 16, 1, 16, 16, dtype=dtype)
        model = torch.nn.Module.to(diffusers.AutoencoderKLWan(), dtype)
        yield "Wan's VAE", str(dtype).removeprefix("torch."), model, lambda model, latent=latent: model.decode(latent)


@torch.no_grad()
def main():
    sets = {cases.__name__: cases for cases in (images, text, video)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", default=[*sets], metavar="|".join(sets))
    parser.add_argument("--seconds", type=float, default=4, help="for each row")
    parser.add_argument("--page-faults", action="store_true", help="leave the allocator as it is")
    arguments = parser.parse_args()
    if not arguments.page_faults:
        pin_allocator()
    for chosen in arguments.sets:
        rows, speedups = [], []
        for name, label, model, run in sets[chosen]():
            shared = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
            models = {"before": model.eval(), "after": copy.deepcopy(model, shared)}
            normkit.accelerate(models["after"])
            times = median_times({when: partial(run, one) for when, one in models.items()}, CPU, arguments.seconds)
            speedups.append(times["before"] / times["after"])
            rows.append([name, label, f"{times['before'] * 1e3:.1f} ms", f"{speedups[-1]:.2f}×"])
        footer = f"Geometric mean {statistics.geometric_mean(speedups):.2f}×, on {hardware(CPU)}"
        print(Table(["model", "input", "eager", "accelerate"], rows, footer), flush=True)


if __name__ == "__main__":
    main()
