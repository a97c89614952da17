"""Values of the wrong size: far below eps, far above the other channels, or too large for a softmax."""

import math
import re
from collections.abc import Iterator

from normkit.diagnosis.findings import Finding, Verdict, first_of, for_each_norm, set_eps
from normkit.diagnosis.observation.attention import ONE_HOT
from normkit.diagnosis.observation.records import Examination, NormVisit, Outlier
from normkit.diagnosis.rules.batches import has_learned_statistics
from normkit.diagnosis.rules.statistics import RECALIBRATE, has_moved
from normkit.weights.spectral_vectors import SpectralVectors

# eps over the median variance. At 1 the output is 0.71 of its size, and at 10 it is 0.3. Pretrained transformers reach
# 0.03 and MobileNetV3 0.8. Newly initialized ones, which soon grow out of it, reach 3.6.
EPS_RATIO, SERIOUS_EPS_RATIO = 1, 10
LARGEST_USUAL_EPS = 1e-3  # Keras's. A larger one may be a momentum, passed in its place
# The largest value over the median one. With one 8-bit scale for both, the median rounds to 0 from 254 on.
# Pretrained ViT stays under 900, and BERT, GPT-2 and SmolLM2 reach 1,900, 3,300 and 14,000.
OUTLIER_RATIO = 1000
# The median magnitude of one channel over that of all values. Pretrained T5 reaches 28, and RoBERTa 193.
LARGE_RATIO, DOMINANT_RATIO = 30, 500
# The share of queries that attend to one key alone, and that share times the range of the median query's logits.
# Either can be high in health: pretrained DETR has a share of 0.99 and a range of 94, but the product stays under 30.
SATURATED_SHARE, SATURATED_RANGE = 0.5, 50
# The range in a single head. DETR's widest is 190.
WIDEST_RANGE = 1000

_NAMES_QUERIES_OR_KEYS = re.compile(r"(^|_)(q|k|qk|query|key)(_|$)")


@for_each_norm
def eps_dominates(visit: NormVisit) -> Verdict:
    is_known = visit.method != "l2" and (visit.found.norm is not None or "method" in visit.called)
    variance = visit.input.variance if visit.input and is_known else visit.added_to_eps
    if visit.eps is None or variance is None:
        return None
    if visit.statistics and not visit.measures_its_input:
        variance = float(visit.statistics[1].median())
    eps = visit.eps[1]
    if not eps > EPS_RATIO * variance > 0:
        return None
    what = "spread" if not is_known else "variance" if visit.is_centred else "mean square"
    size = f"{'at most ' * (not is_known)}{math.sqrt(variance / (variance + eps)):.2g}"
    message = (
        f"Its eps of {eps:g} is {eps / variance:.3g} times the {what} of its input, at the median, "
        f"so it leaves values {size} of their normalized size."
    )
    fix = set_eps(visit, min(1e-5, 10.0 ** math.floor(math.log10(variance / 100))))
    is_serious = eps > LARGEST_USUAL_EPS or eps > SERIOUS_EPS_RATIO * variance
    if not has_moved(visit.gain):
        return "warning" if is_serious else "note", message, f"{fix}\n# Or scale up its input."
    # Running statistics show that it was trained on such input. Weight decay kills many channels of small networks.
    is_as_trained = has_learned_statistics(visit) and eps <= LARGEST_USUAL_EPS
    caution = "# The model is trained. If it was with this eps, leave it.\n"
    return "warning" if is_serious and not is_as_trained else "note", message, caution + fix


def outlier_channels(examination: Examination) -> Iterator[Finding]:
    """One finding for the model, since a residual stream carries the same channels to every norm."""
    found = [(v.name, v.input.outlier) for v in examination.norms_in_order if v.input and v.input.outlier]
    massive = [(layer, outlier) for layer, outlier in found if outlier.peak_ratio > OUTLIER_RATIO]
    large = [(layer, outlier) for layer, outlier in found if outlier.usual_ratio > LARGE_RATIO]
    if dominant := [(layer, outlier) for layer, outlier in found if outlier.usual_ratio > DOMINANT_RATIO]:
        layer, outlier = dominant[0]
        message = (
            f"In most rows of its input, channel {outlier.channel} is {outlier.usual_ratio:,.0f} times the median "
            f"value, so the norm all but erases the other {outlier.width - 1}.{first_of(len(dominant), 'norms')}"
        )
        source = _source_of(outlier, layer, examination)
        fix = f"Scale down output channel {outlier.channel} of {source!r}, or go back to a checkpoint before it grew."
        if source is None and all(depth.layer == layer for depth in examination.depths[:1]):
            fix = "Standardize each feature."
        elif source is None:
            fix = f"Scale down what writes to channel {outlier.channel} before it, or standardize that input feature."
        yield Finding("outlier-channels", layer, "warning", message, fix)
    elif rare := massive or large:
        layer, outlier = rare[0]
        source = _source_of(outlier, layer, examination)
        message = (
            f"Channel {outlier.channel} of its input reaches {outlier.peak:.3g}, which is {outlier.peak_ratio:,.0f} "
            f"times the median value{f', and comes from {source!r}' if source else ''}.{first_of(len(rare), 'norms')} "
            "Trained transformers often rely on such values."
        )
        fix = "Do not clip them. If you quantize activations, keep these in floating point, or scale each token apart."
        yield Finding("outlier-channels", layer, "note", message, fix)


def _source_of(outlier: Outlier, norm: str, examination: Examination) -> str | None:
    """The first layer to put a tenth of the outlier into that channel."""
    for loudest in examination.loudest:
        if loudest.layer == norm:
            break
        if (loudest.channel, loudest.width) == outlier[:2] and loudest.peak > outlier.peak / 10:
            return loudest.layer
    return None


def saturated_attention(examination: Examination) -> Iterator[Finding]:
    worst = {each.layer: each for each in sorted(examination.attentions, key=lambda each: each.widest_range)}
    for layer in dict.fromkeys(each.layer for each in examination.attentions):
        _, share, usual, widest, _, is_capped = worst[layer]
        if not ((share > SATURATED_SHARE and share * usual > SATURATED_RANGE) or widest > WIDEST_RANGE):
            continue
        message = (
            f"{share:.0%} of its queries give one key over {ONE_HOT:.0%} of their attention, and pass back hardly any "
            f"gradient. The median query's logits span {usual:,.0f}, and {widest:,.0f} in the worst head."
        ) + " That is before the tanh that caps them, which saturates in its turn." * is_capped
        fix = (
            "Check that the logits are divided by sqrt(head width). If they grew in training, normalize the queries "
            "and the keys, each with normkit.RMSNorm(head_width), or lower the learning rate."
        )
        own = [visit.name for visit in examination.norms if visit.calls and visit.name.rpartition(".")[0] == layer]
        if bounding := [repr(name) for name in own if _NAMES_QUERIES_OR_KEYS.search(name.rpartition(".")[2])]:
            fix = f"Check the factor on the logits, and scale down the gains of {' and '.join(bounding)}."
        yield Finding("saturated-attention", layer, "warning", message, fix)


def spectral_vectors(examination: Examination) -> Iterator[Finding]:
    """In training mode, each call moves the vectors towards the weight."""
    return (stale_vectors(each) for each in examination.spectral_vectors if not each.is_training and each.are_stale())


def stale_vectors(vectors: SpectralVectors) -> Finding:
    value = vectors.singular_value()
    message = (
        "The stored vectors of its spectral norm do not fit the weight, whose largest singular value comes out as "
        f"{abs(value):.3g} and not 1{', with the sign of the weight turned' * (value < 0)}. A moving average is left "
        "so if only the parameters are copied to it."
    )
    return Finding("spectral-vectors", vectors.layer, "warning", message, RECALIBRATE)


def rescaling(examination: Examination) -> str:
    """The fix for values or gradients that grow or shrink with depth."""
    if not examination.has_residuals:
        return (
            "Put the layers in residual blocks, normkit.PreNorm(normkit.LayerNorm(width), layer), "
            "or initialize them to preserve variance, as torch.nn.init.kaiming_normal_ does for ReLU."
        )
    sizes = [(depth.layer, math.hypot(depth.mean, math.sqrt(depth.variance))) for depth in examination.depths]
    oddness = [(abs(math.log(size)), layer, size) for layer, size in sizes if 0 < size < math.inf] or [(0.0, "", 0.0)]
    # Later layers inherit a wrong scale, so it is the first that comes near the worst.
    _, layer, size = next(odd for odd in oddness if odd[0] >= max(oddness)[0] / 2)
    return (
        f"Look at the scale of the weights, and first at {layer!r}, whose output has a size of {size:.1e}. "
        "Initialize it again, or go back to a checkpoint."
    )
