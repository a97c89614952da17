"""What each of torch's functions does to the lengths of a padded batch, and how it is kept from reading the padding.

A rule takes the function, the tensor that carries lengths, and the other arguments. It gives the function's result.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normkit.analysis.functions import function_name
from normkit.errors import ArgumentError

Rule = Callable[[Any, Tensor, Any, Any], Any]


class Track(NamedTuple):
    batch: int  # the axis of the samples
    time: int
    lengths: Tensor
    earlier: tuple[tuple[int, Tensor], ...] = ()  # the sizes that this axis has had, with their lengths
    is_full: bool = False  # the longest sample filled this axis of the model's input

    def along_batch(self, values: Tensor, x: Tensor) -> Tensor:
        return values.view([-1 if axis == self.batch else 1 for axis in range(x.dim())])

    def steps(self, x: Tensor) -> Tensor:
        shape = [-1 if axis == self.time else 1 for axis in range(x.dim())]
        return torch.arange(x.shape[self.time], device=x.device).view(shape)

    def valid(self, x: Tensor) -> Tensor:
        """A mask that broadcasts against x."""
        return self.steps(x) < self.along_batch(self.lengths, x)

    def filled(self, x: Tensor, value: float) -> Tensor:
        return torch.where(self.valid(x), x, x.new_full((), value))

    def moved(self, batch: int, time: int) -> "Track":
        return Track(batch, time, self.lengths, self.earlier, self.is_full)

    def resized(self, lengths: Tensor, x: Tensor) -> "Track":
        earlier = (x.shape[self.time], self.lengths), *self.earlier[:3]
        return Track(self.batch, self.time, lengths.clamp_min(0), earlier, self.is_full)


def tracks_of(x: Any) -> list[Track]:
    """There are several while it is open which axis is time."""
    return [Track(*fields) for fields in getattr(x, "normkit_lengths", ())] if isinstance(x, Tensor) else []


def carrying(x: Tensor, tracks: Sequence[Track], is_pooled: bool = False) -> Tensor:
    # As plain tuples, so that a tensor which is saved needs nothing of normkit.
    x.normkit_lengths, x.normkit_is_pooled = tuple(tuple(track) for track in tracks), is_pooled  # type: ignore[attr-defined]
    return x


def is_pooled(x: Any) -> bool:
    """Whether time has been pooled away, as against lost."""
    return isinstance(x, Tensor) and getattr(x, "normkit_is_pooled", False)


def the_only(tracks: list[Track], x: Tensor) -> Track:
    likely = tracks if len(tracks) == 1 else [track for track in tracks if track.is_full]
    if len(likely) != 1:
        raise ArgumentError(f"lengths= could count several axes of a tensor of shape {tuple(x.shape)}; pass axis=")
    return likely[0]


def _tensors(values: Any) -> list[Tensor]:
    groups = [value if isinstance(value, (tuple, list)) else [value] for value in values]
    return [item for group in groups for item in group if isinstance(item, Tensor)]


def inherit(operands: Sequence[Any], result: Any) -> None:
    """For any function without a rule: an axis that has kept its place and size still holds the same positions."""
    tensors = _tensors(operands)
    sources = [x for x in tensors if tracks_of(x)]
    for y in _tensors([result]):
        for x in sources:
            kept = [t for t in tracks_of(x) if x.dim() == y.dim() and all(x.shape[a] == y.shape[a] for a in t[:2])]
            if kept and not tracks_of(y):
                carrying(y, kept)
        if not sources and any(is_pooled(x) for x in tensors):
            carrying(y, [], is_pooled=True)


def _argument(args: Any, kwargs: Any, names: str, name: str, default: Any = None) -> Any:
    place = names.split().index(name)
    return args[place] if place < len(args) else kwargs.get(name, default)


def _along(value: Any, place: int) -> Any:
    return value[place % len(value)] if isinstance(value, (tuple, list)) else value


def _permuted(function: Any, x: Tensor, args: Any, kwargs: Any) -> Tensor:
    order = [size - 2 for size in function(torch.empty([*range(2, x.dim() + 2)], device="meta"), *args, **kwargs).shape]
    tracks = [track.moved(order.index(track.batch), order.index(track.time)) for track in tracks_of(x)]
    return carrying(function(x, *args, **kwargs), tracks)


def _reshaped(function: Any, x: Tensor, args: Any, kwargs: Any) -> Tensor:
    y, tracks = function(x, *args, **kwargs), []

    def place(axis: int) -> list[int]:
        before = math.prod(x.shape[:axis])
        return [a for a in range(y.dim()) if y.shape[a] == x.shape[axis] and math.prod(y.shape[:a]) == before]

    for track in tracks_of(x):
        batch, time = place(track.batch), place(track.time)
        if batch and time and batch[0] != time[-1]:
            tracks.append(track.moved(batch[0], time[-1]))
    return carrying(y, tracks)


def _indexed(function: Any, x: Tensor, args: Any, kwargs: Any) -> Tensor:
    y, index = function(x, *args), list(args[0]) if isinstance(args[0], tuple) else [args[0]]
    if not all(item is None or item is ... or isinstance(item, (slice, int, torch.SymInt)) for item in index):
        return y
    rest = [slice(None)] * (x.dim() - sum(item is not None and item is not ... for item in index))
    at = next((place for place, item in enumerate(index) if item is ...), len(index))
    axes: list[tuple[Any, int]] = []  # for each axis of x, its index and its place in y
    place = 0
    for item in [*index[:at], *rest, *index[at + 1 :]]:
        axes += [] if item is None else [(item, place)]
        place += item is None or isinstance(item, slice)
    tracks = []
    for track in tracks_of(x):
        (samples, batch), (steps, time) = axes[track.batch], axes[track.time]
        if not isinstance(steps, slice):
            return carrying(y, [], is_pooled=True) if len(tracks_of(x)) == 1 else y
        if isinstance(samples, slice) and (lengths := _sliced(track, x.shape[track.time], steps)) is not None:
            is_whole = y.shape[batch] == x.shape[track.batch]
            track = track.resized(lengths, x) if is_whole else Track(batch, time, lengths[samples].clamp_min(0))
            tracks.append(track.moved(batch, time))
    return carrying(y, tracks)


def _sliced(track: Track, size: int, steps: slice) -> Tensor | None:
    start, stop, step = steps.start or 0, steps.stop, steps.step or 1
    if any(isinstance(bound, Tensor) for bound in (start, stop, step)) or start < 0:
        return None
    if stop is None or stop >= size or stop < 0:
        end = track.lengths + (stop if stop is not None and stop < 0 else 0)
    else:  # `y[..., : x.shape[-1]]` cuts each sample back to its own length
        ends = [lengths for earlier, lengths in track.earlier if earlier == stop]
        end = torch.minimum(ends[0], track.lengths) if ends else track.lengths.clamp_max(stop)
    return (end - start + step - 1) // step


def _linear(function: Any, x: Tensor, args: Any, kwargs: Any) -> Tensor:
    return carrying(function(x, *args, **kwargs), [t for t in tracks_of(x) if x.dim() - 1 not in t[:2]])


def _embedded(function: Any, x: Tensor, args: Any, kwargs: Any) -> Tensor:
    return carrying(function(x, *args, **kwargs), tracks_of(x))


def _name_of(function: Any) -> str:
    """As a constant, since Dynamo cannot search a function's own name."""
    return _NAMES[function_name(function)]


def _spatial(function: Any, x: Tensor) -> tuple[Track | None, int]:
    """The track that a convolution or a pooling slides along, and the place of time among the kernel's axes."""
    first = x.dim() - max(rank for rank in (1, 2, 3) if f"{rank}d" in _name_of(function))
    tracks = [track for track in tracks_of(x) if track.time >= first > track.batch]
    track = the_only(tracks, x) if tracks else None
    return track, 0 if track is None else track.time - first


def _convolved(function: Any, x: Tensor, args: Any, kwargs: Any) -> Tensor:
    track, place = _spatial(function, x)
    if track is None:
        return function(x, *args, **kwargs)
    y = function(track.filled(x, 0), *args, **kwargs)
    stride = _along(_argument(args, kwargs, "weight bias stride", "stride", 1), place)
    if "transpose" in _name_of(function):
        lengths = (track.lengths - x.shape[track.time]) * stride + y.shape[track.time]
        return carrying(y, [track.resized(lengths * (track.lengths > 0), x)])
    given = partial(_argument, args, kwargs, "weight bias stride padding dilation")
    span = _along(given("dilation", 1), place) * (given("weight").shape[2 + place] - 1) + 1
    padding = given("padding", 0)
    added = {"same": span - 1, "valid": 0}[padding] if isinstance(padding, str) else 2 * _along(padding, place)
    return carrying(y, [track.resized((track.lengths + added - span) // stride + 1, x)])


def _pooled(function: Any, x: Tensor, args: Any, kwargs: Any) -> Any:
    name = _name_of(function)
    track, place = _spatial(function, x)
    if track is None:
        result = function(x, *args, **kwargs)
        inherit([x], result)
        return result
    names = "dilation ceil_mode" if "max" in name else "ceil_mode count_include_pad divisor_override"
    given = partial(_argument, args, kwargs, f"kernel_size stride padding {names}")
    kernel, padding = _along(given("kernel_size"), place), _along(given("padding", 0), place)
    stride = _along(given("stride") or given("kernel_size"), place)
    span = _along(given("dilation", 1), place) * (kernel - 1) + 1 if "max" in name else kernel
    lengths = (track.lengths + 2 * padding - span + (stride - 1 if given("ceil_mode") else 0)) // stride + 1
    lengths = torch.minimum(lengths, (track.lengths + padding + stride - 1) // stride)  # no window starts past the end
    after = track.resized(lengths, x)
    result = function(track.filled(x, -math.inf if "max" in name else 0), *args, **kwargs)
    y = result[0] if isinstance(result, tuple) else result
    if "max" not in name and given("divisor_override") is None:
        # A window at a sample's end was divided by the steps that it covers in the batch, not in the sample alone.
        counted = padding if given("count_include_pad", True) else 0
        start = after.steps(y) * stride - padding
        alone = torch.minimum(start + kernel, track.along_batch(track.lengths, y) + counted) - start.clamp_min(-counted)
        in_batch = (start + kernel).clamp_max(x.shape[track.time] + counted) - start.clamp_min(-counted)
        y = y * (in_batch.to(y.dtype) / alone.clamp_min(1))
    y = carrying(after.filled(y, 0), [after])
    return (y, *result[1:]) if isinstance(result, tuple) else y


def _pooled_adaptively(function: Any, x: Tensor, args: Any, kwargs: Any) -> Any:
    track, place = _spatial(function, x)
    size = _along(_argument(args, kwargs, "output_size", "output_size"), place)
    if track is None or size is None:
        result = function(x, *args, **kwargs)
        inherit([x], result)
        return result
    if size != 1:
        raise ArgumentError(f"lengths= cannot be followed through {_name_of(function)} to {size} steps")
    if "max" in _name_of(function):
        result = function(track.filled(x, -math.inf), *args, **kwargs)
        carrying(result[0] if isinstance(result, tuple) else result, [], is_pooled=True)
        return result
    y = function(track.filled(x, 0), *args, **kwargs)
    return carrying(y * _stretch(track, x).to(y.dtype), [], is_pooled=True)


def _stretch(track: Track, x: Tensor) -> Tensor:
    """From a mean over all steps, with zeros for padding, to the mean over the valid ones."""
    lengths = track.lengths.to(torch.promote_types(x.dtype, torch.float32))
    return track.along_batch(x.shape[track.time] / lengths.clamp_min(1), x)


def _padded(function: Any, x: Tensor, args: Any, kwargs: Any) -> Tensor:
    given = partial(_argument, args, kwargs, "pad mode value")
    amounts, mode = [*given("pad"), *[0] * (2 * x.dim())], given("mode", "constant")
    sides = [amounts[2 * (x.dim() - 1 - axis) :][:2] for axis in range(x.dim())]
    tracks = [track for track in tracks_of(x) if not any(sides[track.batch])]
    if not any(any(sides[track.time]) for track in tracks):
        return carrying(function(x, *args, **kwargs), tracks)
    track = the_only([track for track in tracks if any(sides[track.time]) or track.is_full], x)
    left, right = sides[track.time]
    y = function(track.filled(x, given("value") or 0) if mode == "constant" else x, *args, **kwargs)
    if mode != "constant":  # each sample is continued from its own end
        step, last = track.steps(y) - left, track.along_batch(track.lengths - 1, y).clamp_min(0)
        source = {"reflect": last - (last - step.abs()).abs(), "replicate": step, "circular": step % (last + 1)}[mode]
        y = y.gather(track.time, (torch.minimum(source.clamp_min(0), last) + left).expand(y.shape))
    return carrying(y, [track.resized(track.lengths + left + right, x)])


def _interpolated(function: Any, x: Tensor, args: Any, kwargs: Any) -> Tensor:
    given = partial(_argument, args, kwargs, "size scale_factor mode")
    y, tracks = function(x, *args, **kwargs), []
    for track in tracks_of(x):
        factor, rest = divmod(y.shape[track.time], x.shape[track.time])
        repeats = given("scale_factor") is not None and given("mode", "nearest").startswith("nearest")
        if rest == 0 and (factor == 1 or repeats):
            tracks.append(track.resized(track.lengths * factor, x))
    return carrying(y, tracks)


_NEUTRAL = {"sum": 0.0, "norm": 0.0, "linalg_vector_norm": 0.0, "amin": math.inf, "min": math.inf}
_NEUTRAL |= dict.fromkeys(["amax", "max", "logsumexp"], -math.inf)
_SPREADS = ("var", "std", "var_mean", "std_mean")


def _reduced(function: Any, x: Tensor, args: Any, kwargs: Any) -> Any:
    name = _name_of(function)
    names = "p dim keepdim" if "norm" in name else "dim unbiased keepdim" if name in _SPREADS else "dim keepdim"
    given = partial(_argument, args, kwargs, names)
    dims, keeps = given("dim", kwargs.get("axis")), given("keepdim", kwargs.get("keepdims", False))
    if isinstance(dims, Tensor) or not x.is_floating_point():  # such as the larger of two tensors
        result = function(x, *args, **kwargs)
        inherit([x], result)
        return result
    dims = range(x.dim()) if dims is None or isinstance(dims, bool) else dims if isinstance(dims, Sequence) else [dims]
    axes = [axis % x.dim() for axis in dims]

    def place(axis: int) -> int:
        return axis if keeps else axis - sum(other < axis for other in axes)

    tracks, is_over_time = tracks_of(x), any(track.time in axes for track in tracks_of(x))
    if is_over_time and not all(track.time in axes for track in tracks):
        tracks = [the_only(tracks, x)]
    if not any(track.time in axes for track in tracks) or len(axes) == x.dim():
        result = function(x, *args, **kwargs)
        kept = [t.moved(place(t.batch), place(t.time)) for t in tracks if t.batch not in axes and t.time not in axes]
        for y in _tensors([result]):
            carrying(y, kept)
        return result
    track = the_only(tracks, x)
    if name in _NEUTRAL:
        result = function(track.filled(x, _NEUTRAL[name]), *args, **kwargs)
    else:
        correction = kwargs.get("correction", int(given("unbiased", True))) if name in _SPREADS else 0
        parts = [part if keeps else part.squeeze(axes) for part in _moments(name, track, x, axes, correction)]
        result = tuple(parts) if len(parts) > 1 else parts[0]
    for y in _tensors([result]):
        carrying(y, [], is_pooled=True)
    return result


def _moments(name: str, track: Track, x: Tensor, axes: list[int], correction: float) -> list[Tensor]:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    count = track.valid(x).expand(x.shape).sum(axes, keepdim=True)
    mean = track.filled(wide, 0).sum(axes, keepdim=True) / count.clamp_min(1)
    if name == "mean":
        return [mean.to(x.dtype)]
    variance = track.filled(wide - mean, 0).square().sum(axes, keepdim=True) / (count - correction)
    spread = (variance.sqrt() if name.startswith("std") else variance).to(x.dtype)
    return [spread, mean.to(x.dtype)] if name.endswith("mean") else [spread]


def _each(rule: Rule, names: str, ranks: Sequence[Any] = ("",)) -> dict[str, Rule]:
    return {name.format(rank): rule for name in names.split() for rank in ranks}


# Their results have the shape of their input, with other positions in its places.
REORDERING = frozenset(("flip", "roll", "sort", "rot90", "gather", "index_select", "fft_fft", "fft_ifft"))
RULES: dict[str, Rule] = {
    **_each(_permuted, "transpose swapaxes swapdims permute movedim moveaxis t T mT"),
    **_each(_reshaped, "view reshape view_as reshape_as flatten unflatten squeeze unsqueeze"),
    **_each(_convolved, "conv{}d conv_transpose{}d", "123"),
    **_each(_pooled, "max_pool{0}d max_pool{0}d_with_indices avg_pool{0}d", "123"),
    **_each(
        _pooled_adaptively, "adaptive_avg_pool{0}d adaptive_max_pool{0}d adaptive_max_pool{0}d_with_indices", "123"
    ),
    **_each(_reduced, " ".join(["mean", *_SPREADS, *_NEUTRAL])),
    "__getitem__": _indexed,
    "linear": _linear,
    "embedding": _embedded,
    "pad": _padded,
    "interpolate": _interpolated,
}
_NAMES = {name: name for name in RULES}
