"""What the rest of a model asks of a norm, which whatever takes its place must offer too."""

import functools
from collections import defaultdict
from collections.abc import Collection
from typing import Any

from torch import Tensor, nn

from normkit.analysis.dependencies import names_in_methods
from normkit.analysis.recognize import Found
from normkit.analysis.source.events import Event
from normkit.analysis.source.survey import Survey
from normkit.analysis.source.values import Data, shape_of
from normkit.internals import ConvolutionBase
from normkit.layers.base import ChannelwiseLayer
from normkit.rewrites.settings import is_structural, switches_of
from normkit.state import Example, untouched, with_gradients_if_needed

_RANK_SUFFIXES = ("1d", "2d", "3d")
_FUSED = {"running_mean", "running_var", "bias"}
_FLATTENING = {"flatten", "view", "reshape", "squeeze", "mean", "sum", "amax"}


def rank_of_class(module: nn.Module) -> int | None:
    """That of the space. torch's and normkit's names go before a subclass's."""
    kinds = sorted(type(module).__mro__, key=lambda kind: not kind.__module__.startswith(("torch.", "normkit.")))
    return next((int(kind.__name__[-2]) for kind in kinds if kind.__name__.endswith(_RANK_SUFFIXES)), None)


def fusing_methods(survey: Survey, norm: nn.Module) -> set[tuple[nn.Module, str]]:
    reads = defaultdict(set)
    for name, place in survey.events(Event.READ, norm):
        reads[place.entry, place.side_method].add(name)
    return {(entry, method) for (entry, method), names in reads.items() if method and names >= _FUSED}


class Requirements:
    def __init__(self, model: nn.Module, norms: Collection[nn.Module], example: Example | None = None) -> None:
        self._model, self._survey = model, Survey(model, (), norms)
        fusing: set[tuple[nn.Module, str]] = set()  # these would rule out every swap in a RepVGG
        while more := {method for norm in norms for method in fusing_methods(self._survey, norm)}:
            self._survey.leave_out(fusing := fusing | more)
        self._shapes: dict[nn.Module, list[tuple[int, ...]]] = defaultdict(list)  # of the example's calls
        if example is not None:
            with_gradients_if_needed(functools.partial(self._watch, norms, example))
        self._before: dict[nn.Module, nn.Module | None] = {}  # the last layer registered earlier that sets a rank
        latest = None
        for module in model.modules():
            self._before[module] = latest
            latest = module if isinstance(module, (ConvolutionBase, nn.Linear, nn.Flatten)) else latest

    def _watch(self, norms: Collection[nn.Module], example: Example) -> None:
        def note(norm: nn.Module, args: Any) -> None:
            if args and isinstance(args[0], Tensor):
                self._shapes[norm].append(tuple(args[0].shape))

        with untouched(self._model):
            for norm in norms:
                norm.register_forward_pre_hook(note)
            example.run(self._model)

    def last_size(self, norm: nn.Module) -> int | None:
        """That of the last axis, if it was the same in all of the example's calls."""
        sizes = {shape[-1] for shape in self._shapes[norm]}
        return sizes.pop() if len(sizes) == 1 else None

    def rank(self, norm: nn.Module) -> int:
        """Of the space: that of its class or, as for Group Norm, of the example or the nearest convolution."""
        seen = [len(shape) - 2 for shape in self._shapes[norm]]
        layer = self._before[norm]
        while layer is not None and not isinstance(layer, ConvolutionBase):
            layer = self._before[layer]
        layer = layer or next((each for each in self._before if isinstance(each, ConvolutionBase)), None)
        guess = 2 if layer is None else len(layer.kernel_size)
        return rank_of_class(norm) or (min(3, max(1, seen[0])) if seen else guess)

    def lack_of_space(self, norm: nn.Module) -> str | None:
        """Why statistics over the positions of each sample may not exist."""
        if self._shapes[norm]:
            flat = [shape for shape in self._shapes[norm] if set(shape[2:]) <= {1}]
            return f"its input has shape {flat[0]}, with one position in each channel" if flat else None
        feeds = self._survey.events(Event.FEED, norm)
        shapes = shape_of(frozenset(given for given, place in feeds if place.entry is feeds[0][1].entry))
        if Data.POOLED in shapes:
            return "its input may be pooled to one position in each channel; example_inputs= would tell"
        if shapes != {Data.SPATIAL} and self._may_be_flat(norm):
            return "its input may be (N, C), with one position in each channel; example_inputs= would tell"
        return None

    def _may_be_flat(self, norm: nn.Module) -> bool:
        if (rank := rank_of_class(norm)) is not None:
            return rank == 1
        holders = [module for module in self._before if module is not norm and norm in module.modules()]
        flattens = any(names_in_methods(type(module)) & _FLATTENING for module in holders)
        return flattens or isinstance(self._before[norm], (nn.Linear, nn.Flatten))

    def unmet_by(self, found: Found, template: nn.Module) -> str | None:
        """Why the model would raise, or go another way, if the norm had the class and the tensors of `template`."""
        module, events = found.module, self._survey.events
        for name, place in events(Event.READ, module):
            stays = name in vars(module) or name in module._modules or hasattr(template, name)
            if hasattr(module, name) and not stays:
                return f"other code uses its {name}, which {type(template).__name__} lacks ({place})"
        for kinds, place in events(Event.CLASS_TEST, module):
            if place.side_method is None and not isinstance(template, kinds):
                return f"other code asks for its class, and would treat {type(template).__name__} otherwise ({place})"
        if found.norm is not None and found.norm.method == "batch":
            for name in switches_of(module):
                if name not in vars(module) or not is_structural(module, name, set()):
                    return f"its forward depends on its {name}, which {type(template).__name__} would ignore"
        if (use := dict(events(Event.READ, module)).get("weight")) and not events(Event.FEED, module):
            return f"other code computes with its weight, and never calls it ({use})"
        # normkit's layers share their keywords, but for the mask.
        is_ours = found.norm is not None and found.norm.is_ours
        refused = {name for name, _ in events(Event.KEYWORD, module)}
        if is_ours:
            refused &= set() if isinstance(template, ChannelwiseLayer) else {"mask"}
        return f"it is called with {min(refused)}=, which {type(template).__name__} does not take" if refused else None
