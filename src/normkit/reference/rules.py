"""The pooling rules. `planes` holds the (N, C) moments of the input; a rule never sees the input itself."""

import torch
from torch import Tensor

from normkit.reference.moments import Moments, inverse_root
from normkit.reference.pooled import Pooling, pooling_rule


@pooling_rule
def standardize(planes: Moments, weight: Tensor | None, bias: Tensor | None, eps: float) -> Pooling:
    """Zero mean and unit variance. The weight and bias may differ between samples."""
    return Pooling(planes.mean, planes.inverse_spread(eps), tracked=planes).affine(weight, bias)


@pooling_rule
def adaptive_instance(planes: Moments, scale: Tensor, shift: Tensor, strength: float, eps: float) -> Pooling:
    styled = standardize(planes, scale, shift, eps)
    rest = 1 - strength
    return Pooling(planes.mean, strength * styled.scale + rest, strength * styled.shift + rest * planes.mean)


@pooling_rule
def batch_instance(
    planes: Moments,
    gate: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    eps: float,
) -> Pooling:
    batch = planes.pool(0)
    batch_mean = batch.mean if running_mean is None else running_mean
    bounded = gate.detach().clamp(0, 1)
    gate = torch.where(gate == bounded, gate, bounded)  # on a bound it keeps its whole gradient
    batch_scale = gate * (batch.inverse_spread(eps) if running_var is None else inverse_root(running_var, eps))
    instance_scale = (1 - gate) * planes.inverse_spread(eps)
    shift = batch_scale * (planes.mean - batch_mean)
    return Pooling(planes.mean, batch_scale + instance_scale, shift, batch).affine(weight, bias)


@pooling_rule
def switchable(
    planes: Moments,
    mean_weight: Tensor,
    var_weight: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    eps: float,
    correction: int,
    has_planes: bool,
) -> Pooling:
    """The gates are ordered instance, layer, batch. Two gates leave out the batch; (N, C) input, the instance."""
    if correction and has_planes:
        planes = Moments(planes.count, planes.mean, planes.unbiased_variance())
    layer, batch = planes.pool(1), planes.pool(0)
    means, variances = [planes.mean, layer.mean, batch.mean], [planes.variance, layer.variance, batch.variance]
    if correction and not has_planes:
        variances[1:] = layer.unbiased_variance(), batch.unbiased_variance()
    if correction and has_planes:  # this convention stores the variance as used, so undo the correction to come
        batch = Moments(batch.count, batch.mean, batch.variance * (batch.count - 1) / batch.count.clamp_min(1))
    if running_mean is not None and running_var is not None:
        means[2], variances[2] = running_mean, running_var

    if not has_planes:
        mean_weight, var_weight, means, variances = mean_weight[1:], var_weight[1:], means[1:], variances[1:]
    mean_shares, var_shares = mean_weight.softmax(0).unbind(), var_weight.softmax(0).unbind()
    centre, variance = means[0], var_shares[0] * variances[0]
    for term in range(1, len(mean_shares)):
        centre = torch.addcmul(centre, mean_shares[term], means[term] - means[0])  # exact where the means agree
        variance = torch.addcmul(variance, var_shares[term], variances[term])
    scale = inverse_root(torch.where(planes.count > 0, variance, 1.0), eps)
    return Pooling(centre, scale, tracked=batch).affine(weight, bias)
