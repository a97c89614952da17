"""The arithmetic of a fold, and the state dict that still fits the model as it was built.

A folded model saves weights with which the original layers compute the same function, and folds what it loads.
"""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from normkit.rewrites.baking import Recipe
from normkit.rewrites.folded import ROLES, Folded
from normkit.weights.parametrization import Units

Tensors = dict[str, Any]


class Merge(NamedTuple):
    """One norm goes into one layer. Pickles name this class."""

    norm: Any
    layer: Any
    places: Tensor  # the norm's channel for each of the layer's units or, if the norm comes first, of its inputs
    norm_is_first: bool

    def applied(self, weight: Tensor, bias: Tensor | None, norm: Tensors, eps: float) -> tuple[Tensor, Tensor]:
        """The new weight and bias, in float64 on the CPU. `norm` holds its tensors by their `ROLES`."""

        def at_places(role: str, absent: float = 0.0) -> Any:
            return absent if norm.get(role) is None else norm[role].detach().cpu().double().flatten()[self.places]

        weight, bias = weight.detach().cpu().double(), 0.0 if bias is None else bias.detach().cpu().double()  # type: ignore[assignment]
        scale = at_places("weight", 1.0) / (at_places("running_var") + eps).sqrt()
        if not self.norm_is_first:
            return Units.of(self.layer).scaled(weight, scale), (bias - at_places("running_mean")) * scale + at_places(
                "bias"
            )
        groups, shift = getattr(self.layer, "groups", 1), at_places("bias") - at_places("running_mean") * scale
        grouped = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)
        scale, shift = (values.view(groups, 1, -1, 1) for values in (scale, shift))
        return (grouped * scale).reshape(weight.shape), bias + (grouped * shift).sum((2, 3)).flatten()


@dataclasses.dataclass(eq=False)
class Folding:
    """Layers and norms that are merged with each other. Its methods are hooks on the module that holds them all.

    Where it can, it saves the merged weights and norms that do nothing. Pickles name this class.
    """

    merges: list[Merge]
    # Each module's own entries in the state dict before the fold. Of a layer, only what cannot be worked out again.
    originals: dict[nn.Module, Tensors]
    keys: dict[nn.Module, dict[str, str]]  # for each norm, the keys of its `ROLES`
    recipes: dict[nn.Module, Recipe]  # for each layer whose weight was computed
    keeps_originals: bool

    def attach(self, model: nn.Module) -> None:
        paths = [path.split(".")[:-1] for paths in self._paths(model, "").values() for path in paths]
        shared = [parts[0] for parts in _while_equal(zip(*paths, strict=False))]
        holder = model.get_submodule(".".join(shared))
        holder.register_state_dict_post_hook(_Saving(self))
        holder.register_load_state_dict_pre_hook(self.on_load)

    def _paths(self, holder: nn.Module, prefix: str) -> dict[nn.Module, list[str]]:
        paths = defaultdict(list)
        for name, module in holder.named_modules(remove_duplicate=False):
            if module in self.originals:
                paths[module].append(f"{prefix}{name}." if name else prefix)
        return paths

    def _folded(self, states: dict[nn.Module, Tensors]) -> dict[nn.Module, Tensors]:
        """The layers' tensors, from the entries of the original modules."""
        layers = {module: dict(state) for module, state in states.items() if module not in self.keys}
        for layer, recipe in self.recipes.items():
            layers[layer] = recipe.baked(layers[layer])
        for merge in self.merges:
            own, norm = (
                layers[merge.layer],
                {role: states[merge.norm][key] for role, key in self.keys[merge.norm].items()},
            )
            own["weight"], own["bias"] = merge.applied(own["weight"], own.get("bias"), norm, merge.norm.eps)
        return layers

    def _unfolded(self) -> dict[nn.Module, Tensors] | None:
        """Entries for the original modules. None if there are none, because the layers have been changed since."""
        if self.keeps_originals:
            tensors = [
                (getattr(layer, key), value)
                for layer, own in self._folded(self.originals).items()
                for key, value in own.items()
            ]
            if not all(_is_near(now, value) for now, value in tensors):
                return None
            like = tensors[0][0]
            return {m: {key: _like(value, like) for key, value in own.items()} for m, own in self.originals.items()}
        states = {}
        for module, original in self.originals.items():
            if module not in self.keys:
                states[module] = {key: getattr(module, key).detach() for key in original}
            elif (mean := module.mean_for_lent_biases()) is None:  # type: ignore[operator]
                return None
            else:
                values = {role: getattr(module, role) for role in ROLES} | {"running_mean": mean}
                states[module] = {key: _like(value, mean) for key, value in original.items()}
                states[module] |= {
                    key: values[role].view(original[key].shape) for role, key in self.keys[module].items()
                }
        return states

    def on_save(self, holder: nn.Module, state: Tensors, prefix: str) -> None:
        paths = self._paths(holder, prefix)
        weights = [state.get(f"{path}weight") for module in paths if module not in self.keys for path in paths[module]]
        # Tracers ask for the parameters themselves. And a library's own fusing, or quantization, ends the fold.
        if len(paths) < len(self.originals) or any(type(weight) is not Tensor or weight.is_meta for weight in weights):
            return
        for module, own in (self._unfolded() or {}).items():
            for path in paths[module]:
                for key in () if module in self.keys else self._literal_keys(module):
                    if key not in own:
                        state.pop(path + key, None)
                state.update({path + key: value for key, value in own.items()})

    def _literal_keys(self, layer: nn.Module) -> list[str]:
        return [*layer._parameters, *layer._buffers]

    def on_load(
        self,
        holder: nn.Module,
        state: Tensors,
        prefix: str,
        _: Any,
        __: Any,
        missing: list[str],
        ___: Any,
        errors: list[str],
    ) -> None:
        paths = self._paths(holder, prefix)
        places = [
            (module, key, path + key) for module in paths for key in self.originals[module] for path in paths[module]
        ]
        given = {(module, key): state[name] for module, key, name in places if name in state}
        if len(paths) < len(self.originals) or all(key in self._literal_keys(module) for module, key in given):
            return  # it holds the folded layers as they are
        states = self._unfolded() or {module: dict(own) for module, own in self.originals.items()}
        for (module, key), value in given.items():
            if value.shape != states[module][key].shape:
                errors.append(
                    f"size mismatch for {paths[module][0]}{key}: {value.shape} and {states[module][key].shape}"
                )
                return
            states[module][key] = value
        missing += [name for module, key, name in places if (module, key) not in given and key != "num_batches_tracked"]
        for _, _, name in places:
            state.pop(name, None)
        for layer, own in self._folded(states).items():
            like: Any = next((value for (module, _), value in given.items() if module is layer), layer.weight)
            state.update({path + key: _like(value, like) for path in paths[layer] for key, value in own.items()})
        if self.keeps_originals:
            self.originals = {module: kept(own) for module, own in states.items()}


@dataclasses.dataclass(eq=False)
class _Saving:
    """torch sets an attribute on this kind of hook, which a method cannot take."""

    folding: Folding

    def __call__(self, holder: nn.Module, state: Tensors, prefix: str, metadata: Any) -> None:
        self.folding.on_save(holder, state, prefix)


def foldings_in(model: nn.Module) -> list[Folding]:
    return [
        hook.folding
        for module in model.modules()
        for hook in module._state_dict_hooks.values()
        if isinstance(hook, _Saving)
    ]


def kept(state: Tensors) -> Tensors:
    return {key: value.detach().to("cpu", copy=True) for key, value in state.items()}


def _like(value: Tensor, like: Tensor) -> Tensor:
    return value.to(like.device, like.dtype if value.is_floating_point() else value.dtype, copy=True)


def _is_near(now: Tensor, value: Tensor) -> bool:
    """But for rounding."""
    now, value = now.detach().cpu(), value.cpu()
    if not now.is_floating_point():
        return True
    return bool((now - value).abs().max() <= 4 * max(torch.finfo(now.dtype).eps, 2.0**-23) * value.abs().max())


def _while_equal(rows: Any) -> Iterator[Any]:
    return itertools.takewhile(lambda row: len(set(row)) == 1, rows)


def record(
    model: nn.Module,
    merges: list[Merge],
    originals: dict[nn.Module, Tensors],
    keys: dict[nn.Module, dict[str, str]],
    recipes: dict[nn.Module, Recipe],
) -> None:
    """Gives each group of merged modules its `Folding`. `originals` holds what each had before the fold."""
    groups = {module: [module] for module in originals}
    for merge in merges:
        if groups[merge.norm] is not groups[merge.layer]:
            groups |= dict.fromkeys(joined := groups[merge.norm] + groups[merge.layer], joined)
        merge.norm.layers.append(merge.layer)
        if not merge.norm_is_first and "bias" not in originals[merge.layer]:
            merge.norm.lent_biases.append((merge.layer, merge.places))
    for group in {id(group): group for group in groups.values()}.values():
        norms: list[Any] = [module for module in group if isinstance(module, Folded)]
        own = [merge for merge in merges if merge.norm in norms]
        lenders = {layer for norm in norms for layer, _ in norm.lent_biases}
        has_new_bias = any("bias" not in originals[m.layer] and m.layer not in lenders for m in own)
        is_shared = any(
            norm.lent_biases and sum(len(m.places.unique()) for m in own if m.norm is norm) > norm.num_features
            for norm in norms
        )
        keeps = has_new_bias or is_shared or not recipes.keys().isdisjoint(group)
        states = {
            module: kept(originals[module]) if keeps or module in norms else dict.fromkeys(originals[module])
            for module in group
        }
        Folding(
            own, states, {norm: keys[norm] for norm in norms}, {m: recipes[m] for m in group if m in recipes}, keeps
        ).attach(model)
