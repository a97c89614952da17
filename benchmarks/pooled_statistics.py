"""How near the tools for statistics come to what one call on all the data gives. It downloads two pretrained models.

Run: python benchmarks/pooled_statistics.py [recalibrating] [adapting] [tiles] [padding]
"""

import contextlib
import copy
import functools
import importlib.util
import sys
import time

import diffusers
import timm
import torch
import torch.nn.functional as F
import transformers
from sklearn.datasets import load_digits, load_sample_images
from torch import nn

import normkit
from normkit.table import Table

PHOTOS = torch.stack([torch.tensor(each) for each in load_sample_images().images]).permute(0, 3, 1, 2) / 64 - 2


def error(found, expected):
    return f"{(found - expected).norm() / (expected - expected.mean()).norm():.2g}"


def recalibrating():
    corners = torch.randint(330, (128, 2))
    crops = torch.stack([PHOTOS[i % 2, :, row : row + 96, col : col + 96] for i, (row, col) in enumerate(corners)])
    trained, rows = timm.create_model("resnet18.a1_in1k", pretrained=True), []
    expected = copy.deepcopy(trained).train()(crops)
    tools = torch.optim.swa_utils.update_bn, lambda batches, model: normkit.recalibrate(model, batches)
    for size in (1, 4, 32, 128):
        rows.append([str(size)])
        for tool in tools:
            model, start = copy.deepcopy(trained), time.perf_counter()
            tool(crops.split(size), model)
            seconds = time.perf_counter() - start
            rows[-1].append(f"{error(model.eval()(crops), expected)}, {seconds:.1f} s")
    return Table(["batch", "update_bn", "recalibrate"], rows, "The error of resnet18's outputs, and the time.")


@torch.enable_grad()
def digit_classifier(images, labels):
    blocks = [nn.Sequential(nn.Conv2d(width, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()) for width in (1, 32, 32)]
    model = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for batch in torch.randint(len(images), (600, 64)):
        optimizer.zero_grad()
        F.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
    normkit.recalibrate(model, [images])
    return model.eval()


def adapting():
    digits, order = load_digits(), torch.randperm(1797)
    images, labels = torch.tensor(digits.images).float()[order, None] / 16, torch.tensor(digits.target)[order]
    model, x, y = digit_classifier(images[:1200], labels[:1200]), images[1200:], labels[1200:]
    shifts, priors, rows = (
        {"none": x, "noise": x + 0.3 * torch.randn_like(x), "contrast": 0.4 * x + 0.3},
        (64, 16, 4, 0),
        [],
    )
    for name, shifted in shifts.items():
        rows.append([name])
        for prior in (None, *priors):
            with contextlib.nullcontext() if prior is None else normkit.adapting(model, prior):
                scores = torch.cat([model(pair) for pair in shifted.split(2)])
            rows[-1].append(f"{(scores.argmax(1) == y).float().mean():.0%}")
    return Table(["shift", "unadapted", *(f"prior={prior}" for prior in priors)], rows, "Accuracy in batches of two.")


def tiled_vae():
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    vae = diffusers.AutoencoderKL(block_out_channels=(32, 32), sample_size=192, mid_block_add_attention=False, **blocks)
    latent = vae.eval().encode(PHOTOS[:1, :, :384, :384]).latent_dist.mode()
    whole = vae.decode(latent).sample
    vae.enable_tiling()

    def decode(overlap):
        vae.tile_overlap_factor = overlap
        return vae.decode(latent).sample

    return "diffusers' tiled VAE decoding", vae, decode, whole, False


def sliding_windows():
    monai = importlib.import_module("monai")
    unet, image = monai.networks.nets.UNet(2, 3, 2, (16, 32, 64), (2, 2)).eval(), PHOTOS[:1, :, :384, :640]
    infer = functools.partial(monai.inferers.sliding_window_inference, image, 128, 4, unet, mode="gaussian")
    return "MONAI's sliding windows", unet, infer, unet(image), True


def tiles():
    rows = []
    for case in [tiled_vae] + [sliding_windows] * bool(importlib.util.find_spec("monai")):
        name, model, run, whole, one_sample = case()
        rows.append([name, error(run(0.25), whole)])
        for overlap in (0.25, 0.0):
            with normkit.pinned(model, normkit.measure(model, functools.partial(run, overlap), one_sample=one_sample)):
                rows[-1].append(error(run(0.25), whole))
    headings = ["tiles", "as they are", "pinned", "pinned, measured without overlap"]
    return Table(headings, rows, "The error against the whole image. The weights are random.")


def padding():
    model = transformers.Wav2Vec2Model.from_pretrained("facebook/wav2vec2-base-960h").eval()
    lengths = torch.tensor([32000, 12000])
    valid, time = torch.arange(32000) < lengths[:, None], torch.arange(32000) / 16000
    audio = ((2000 * time * (1 + (9 * time).sin() / 9)).sin() + 0.1 * torch.randn(2, 32000)) * valid
    alone, cells = model(audio[1:, :12000]).last_hidden_state[0], []
    for block in (contextlib.nullcontext(), normkit.masked(model, lengths=lengths)):
        with block:
            cells.append(error(model(audio, attention_mask=valid).last_hidden_state[1, : len(alone)], alone))
    return Table(["", "attention_mask alone", "masked"], [["wav2vec2-base", *cells]], "The error of the shorter clip.")


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for job in (recalibrating, adapting, tiles, padding):
        if job.__name__ in sys.argv[1:] or not sys.argv[1:]:
            torch.manual_seed(0)
            print(job(), flush=True)
