"""Building the model that a name stands for: one of timm's, `hf:NAME`, or `package.module:factory`."""

import functools
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from torch import nn

from normkit.errors import ArgumentError
from normkit.extras import require

_IMAGES, _TOKENS = (8, 3, 224, 224), (4, 128)


class Named(NamedTuple):
    model: nn.Module
    shape: tuple[int, ...] | None = _IMAGES  # of a usual input, if one is known
    tokens: int | None = None  # the size of its vocabulary, if it reads tokens
    has_random_weights: bool = False  # as far as is known, which it is not for a factory

    def keywords(self, first_input: Any) -> dict[str, Any]:
        """What the model needs beside its input."""
        config = getattr(self.model, "config", None)
        is_seq2seq = getattr(config, "is_encoder_decoder", False) and not first_input.is_floating_point()
        return {"decoder_input_ids": first_input} if is_seq2seq else {}


def build_model(name: str, pretrained: bool = False) -> Named:
    """With `pretrained`, a name that stands for published weights gets them: `hf:NAME`, or timm's with its tag."""
    if name.startswith("hf:"):
        return _from_transformers(name.removeprefix("hf:"), pretrained)
    if ":" in name:
        return Named(_from_factory(name))
    if not require("timm", "dev").is_model(name):
        raise ArgumentError(f"unknown model {name!r}; give a timm name, hf:NAME or package.module:factory")
    pretrained = pretrained and "." in name
    model = require("timm").create_model(name, pretrained=pretrained)
    settings = model.pretrained_cfg
    shape = (_IMAGES[0], *settings["input_size"]) if settings.get("fixed_input_size") else _IMAGES
    return Named(model, shape, None, not pretrained)


def _from_transformers(name: str, pretrained: bool) -> Named:
    transformers, folder = require("transformers", "dev"), Path(name)
    if folder.is_dir() and not any(file.suffix in (".safetensors", ".bin") for file in folder.iterdir()):
        pretrained = False
    config, auto = transformers.AutoConfig.from_pretrained(name), transformers.AutoModel
    model = (auto.from_pretrained(name) if pretrained else auto.from_config(config)).float().train()
    if model.main_input_name == "input_ids":
        length = min(_TOKENS[1], getattr(config, "max_position_embeddings", None) or _TOKENS[1])
        return Named(model, (_TOKENS[0], length), config.get_text_config().vocab_size, not pretrained)
    side = getattr(config, "image_size", _IMAGES[-1])
    images = (_IMAGES[0], getattr(config, "num_channels", 3), *((side, side) if isinstance(side, int) else side))
    return Named(model, images if model.main_input_name == "pixel_values" else None, None, not pretrained)


def _module_in(file: Path) -> ModuleType:
    """That very file, whatever module has its name. It is registered, since dataclasses look their module up."""
    name = file.stem if file.stem.isidentifier() and file.stem not in sys.modules else "_normkit_factory"
    spec: Any = importlib.util.spec_from_file_location(name, file)
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _from_factory(reference: str) -> nn.Module:
    """The factory is a function or class that takes no arguments, or a model. The module may be a .py file."""
    module, _, name = reference.rpartition(":")
    if not module or not name:
        raise ArgumentError(f"expected package.module:factory, got {reference!r}")
    is_file = module.endswith(".py")
    sys.path.insert(0, str(Path(module).parent) if is_file else "")  # for what it imports in turn
    imported = _module_in(Path(module)) if is_file else importlib.import_module(module)
    try:
        factory = functools.reduce(getattr, name.split("."), imported)
    except AttributeError as error:
        raise ArgumentError(f"{module} has no {name!r}") from error
    model = factory() if callable(factory) and not isinstance(factory, nn.Module) else factory
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"{reference} gives a {type(model).__name__}, not a torch.nn.Module")
    return model
