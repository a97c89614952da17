"""Real architectures in small random configurations, each with an input."""

import pytest
import torch
from torch import nn

from normkit.state import tensors_in

TEXT = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 99}


def image_model(package, name):
    library = pytest.importorskip(package)
    model = (
        library.create_model(name, num_classes=10)
        if package == "timm"
        else library.models.get_model(name, num_classes=10)
    )
    return model, {}, (torch.randn(4, 3, 64, 64),)


def text_model(name, **config):
    library, tokens = pytest.importorskip("transformers"), torch.randint(99, (2, 9))
    model = getattr(library, f"{name}Model")(getattr(library, f"{name}Config")(**config))
    return model, {"decoder_input_ids": tokens} if name == "T5" else {}, (tokens,)


def autoencoder():
    return (
        pytest.importorskip("diffusers").AutoencoderKL(block_out_channels=(32,), norm_num_groups=8),
        {},
        (torch.randn(2, 3, 8, 8),),
    )


MODELS = {
    "resnet18": lambda: image_model("torchvision", "resnet18"),
    "mobilenet_v2": lambda: image_model("torchvision", "mobilenet_v2"),
    "densenet121": lambda: image_model("torchvision", "densenet121"),
    "efficientnet_b0": lambda: image_model("timm", "efficientnet_b0"),
    "convnext_tiny": lambda: image_model("timm", "convnext_tiny"),
    "bert": lambda: text_model("Bert", **TEXT),
    "gpt2": lambda: text_model("GPT2", n_embd=32, n_layer=2, n_head=2, vocab_size=99, bos_token_id=0, eos_token_id=0),
    "llama": lambda: text_model("Llama", **TEXT),
    "gemma": lambda: text_model("Gemma", **TEXT, num_key_value_heads=2, head_dim=16),
    "t5": lambda: text_model("T5", d_model=32, d_ff=64, num_layers=2, num_heads=2, vocab_size=99),
    "vae": autoencoder,
}


def first_output(model, args, kwargs):
    torch.manual_seed(1)
    return tensors_in(model(*args, **kwargs))[0]


def with_random_statistics(model):
    for module in model.modules():
        if getattr(module, "running_mean", None) is not None:
            module.running_mean.normal_(0, 0.3)
            module.running_var.uniform_(0.5, 2)
            if module.weight is not None:
                module.weight.data.uniform_(-1.5, 1.5)
                module.bias.data.normal_(0, 0.3)
    return model


def photos(side=224):
    """Eight crops of scikit-learn's two photographs, prepared as for ImageNet."""
    pictures = pytest.importorskip("sklearn.datasets").load_sample_images().images
    images = [torch.tensor(picture).permute(2, 0, 1) / 255 for picture in pictures]
    crops = torch.stack(
        [
            image[:, top : top + 400, left : left + 400]
            for left in (0, 70, 150, 230)
            for top, image in zip((0, 20), images, strict=True)
        ]
    )
    crops = nn.functional.interpolate(crops, side, mode="bilinear", antialias=True)
    return (crops - torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)) / torch.tensor([0.229, 0.224, 0.225]).view(
        3, 1, 1
    )


def operators_in(function):
    with torch.profiler.profile() as profile:
        function()
    return {event.name.removeprefix("aten::") for event in profile.events()}


def network():
    layers = (
        nn.Conv2d(3, 12, 1),
        nn.BatchNorm2d(12),
        nn.ReLU(),
        nn.Dropout(0.5),
        nn.Conv2d(12, 100, 1),
        nn.BatchNorm2d(100),
    )
    return with_random_statistics(nn.Sequential(*layers))


class Transposing(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x.mT).mT


def conv_of(model):
    return model.conv


class Slimmable(nn.BatchNorm1d):
    """As in a supernet, it uses as many channels as its input has."""

    def forward(self, x):
        tensors = [t[: x.shape[1]] for t in (self.running_mean, self.running_var, self.weight, self.bias)]
        return nn.functional.batch_norm(x, *tensors, self.training, self.momentum, self.eps)


class Casting(nn.BatchNorm1d):
    def forward(self, x):
        tensors = [t.to(torch.float64) for t in (x, self.running_mean, self.running_var, self.weight, self.bias)]
        return nn.functional.batch_norm(*tensors, self.training, self.momentum, self.eps).to(x.dtype)


class Borrowing(nn.Module):
    """It normalizes with its child's tensors, but by its own mode."""

    def __init__(self, channels):
        super().__init__()
        self.bn = nn.BatchNorm1d(channels)

    def forward(self, x):
        return nn.functional.batch_norm(x, self.bn.running_mean, self.bn.running_var, training=self.training)


class Forces(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.bn = nn.Linear(4, 4), nn.BatchNorm1d(4)

    def forward(self, x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(self.bn(self.linear(x)).tanh().sum(), x)[0]


def offloaded(model, **options):
    return pytest.importorskip("accelerate").cpu_offload(model, execution_device="cpu", **options)
