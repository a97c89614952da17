"""torch's CUDA-only operators for SyncBatchNorm, for the CPU. Each refuses what the real one refuses or misreads."""

import contextlib

import torch

from tests.formulas import along_channels


def layout_of(x):
    assert x.numel() > 0, "the kernels cannot be launched on empty input"
    last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(x.dim(), torch.contiguous_format)
    assert x.is_contiguous() or x.is_contiguous(memory_format=last)
    return x.is_contiguous()


def vectors(x, *given):
    for vector in given:
        assert vector is None or (vector.dtype, vector.shape, vector.stride()) == (torch.float32, x.shape[1:2], (1,))


def others(x):
    return [0, *range(2, x.dim())]


def batch_norm_stats(x, eps):
    layout_of(x)
    variance, mean = torch.var_mean(x.float(), others(x), correction=0)
    return mean, (variance + eps).rsqrt()


def batch_norm_gather_stats_with_counts(x, means, spreads, running_mean, running_var, momentum, eps, counts):
    """The ranks are merged in turn, with an integer count so far. Nothing guards against a count of zero."""
    vectors(x, running_mean, running_var)
    assert means.dtype == spreads.dtype == torch.float32 and counts.shape == means.shape[:1]
    assert counts.dtype == (x if running_mean is None else running_mean).dtype
    mean, squares, so_far = 0, 0, torch.zeros((), dtype=torch.int32)
    for own, spread, count in zip(means, spreads, counts, strict=True):
        inverse = 1 / (so_far + count)
        squares = squares + (spread**-2 - eps) * count + (mean - own) ** 2 * so_far * count * inverse
        mean, so_far = so_far * inverse * mean + count * inverse * own, (so_far + count).int()
    for buffer, target in ((running_mean, mean), (running_var, squares / (so_far - 1))):
        buffer.data.copy_((1 - momentum) * buffer + momentum * target)
    return mean, (squares / so_far + eps).rsqrt()


def batch_norm_elemt(x, weight, bias, mean, spread, eps):
    layout_of(x)
    vectors(x, weight, bias, mean, spread)
    y = (x - along_channels(mean, x)) * along_channels(spread if weight is None else spread * weight, x)
    return torch.empty_like(x).copy_(y if bias is None else y + along_channels(bias, x))


def batch_norm_backward_reduce(dy, x, mean, spread, weight, for_input, for_weight, for_bias):
    assert layout_of(dy) == layout_of(x) and dy.dtype == x.dtype
    assert weight is not None or not (for_weight or for_bias), "those gradients are allocated like the weight"
    vectors(x, mean, spread, weight)
    plain, centred = dy.float().sum(others(x)), (dy * (x - along_channels(mean, x))).sum(others(x))
    results = zip((plain, centred, centred * spread, plain), (for_input, for_input, for_weight, for_bias), strict=True)
    return tuple(result.clone() if is_wanted else result.new_empty(0) for result, is_wanted in results)


def batch_norm_backward_elemt(dy, x, mean, spread, weight, plain, centred, counts):
    assert layout_of(dy) == layout_of(x) and dy.dtype == x.dtype
    assert counts.dtype == torch.int32 and counts.is_contiguous()
    vectors(x, mean, spread, weight, plain, centred)
    terms = mean, plain / counts.sum(), spread**2 * centred / counts.sum(), spread * (1 if weight is None else weight)
    mean, offset, slope, gain = (along_channels(term, x) for term in terms)
    return torch.empty_like(x).copy_((dy - offset - (x - mean) * slope) * gain)


@contextlib.contextmanager
def registered():
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name, function in globals().items():
            if name.startswith("batch_norm_"):
                library.impl(name, function, "CPU")
        yield
