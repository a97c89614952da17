"""What the statistics of a batch are taken from: too few samples, one rank's alone, or padding."""

import math
from collections.abc import Iterator

import torch.distributed as dist
from torch import nn

from normkit.diagnosis.findings import Finding, Verdict, for_each_norm, only, path
from normkit.diagnosis.observation.records import Examination, NormVisit, values_at_hand
from normkit.layers.batch_norm import SyncBatchNorm
from normkit.registry import METHODS, method_of

# Batch Norm's ImageNet error rises by 1 point at 8 images, 4 at 4 and 11 at 2 (Wu and He, 2018).
SMALL_BATCH = 8
# A method that mixes several statistics can ignore the noise of one that has less than this share.
LEAST_BATCH_SHARE = 0.05
# Running statistics owe more to the data than to their initial values after 1/momentum updates.
SETTLED = 1
# The standard deviation of a norm's gains. Initializers give at most DCGAN's 0.02.
TRAINED_GAINS = 0.05
# Padding of this share that lies one standard deviation from the data moves the mean by a tenth of one.
PADDING_SHARE = 0.1


def uses_the_batch(visit: NormVisit) -> bool:
    method = METHODS.get(visit.method or "")
    return method is not None and method.uses_batch and visit.measures_its_input and visit.calls > 0


def ranks_of(module: nn.Module) -> tuple[int, bool]:
    """How many ranks there are to pool over, and whether this layer does."""
    if not (dist.is_available() and dist.is_initialized()):
        return 1, False
    is_synced = isinstance(module, (SyncBatchNorm, nn.SyncBatchNorm))
    return dist.get_world_size(getattr(module, "process_group", None)), is_synced


def batches_seen(visit: NormVisit) -> int:
    count = getattr(visit.found.module, "num_batches_tracked", None)
    return 0 if count is None or getattr(count, "is_meta", False) else int(count)


def has_initial_statistics(visit: NormVisit) -> bool:
    return bool(visit.statistics) and not visit.statistics[0].any() and bool((visit.statistics[1] == 1).all())


def has_learned_statistics(visit: NormVisit) -> bool:
    """Many checkpoints lack the count of batches, which then begins again."""
    if not visit.statistics or has_initial_statistics(visit):
        return False
    count, momentum, gain = (
        batches_seen(visit),
        getattr(visit.found.module, "momentum", 0.1),
        values_at_hand(visit.gain),
    )
    is_gain_trained = gain is not None and float(gain.std(correction=0)) > TRAINED_GAINS
    return count == 0 or momentum is None or count * max(momentum, 0.01) >= SETTLED or is_gain_trained


def swap(visit: NormVisit, target: str, chosen: str) -> str:
    """`chosen` is empty, or one more argument."""
    if visit.found.norm is None:
        return f"Replace it with a {target.title()} Norm."
    return f'normkit.swap(model, "{visit.method}", "{target}"{chosen})'


def _samples(visit: NormVisit) -> int:
    return (visit.input or visit).shape[0]


def _batch_share(visit: NormVisit) -> float:
    module = visit.found.module
    if any(parameter.is_meta for parameter in module.parameters()):
        return 1.0
    if visit.method == "switchable":
        return max(shares.get("batch", 0.0) for shares in module.mix().values())  # type: ignore[operator]
    return float(module.get_parameter("gate").detach().clamp(0, 1).mean()) if visit.method == "batch-instance" else 1.0


def _available_samples(visit: NormVisit) -> int:
    ranks, is_synced = ranks_of(visit.found.module)
    return _samples(visit) * (ranks if is_synced else 1)


def small_batch(examination: Examination) -> Iterator[Finding]:
    live = [visit for visit in examination.norms if uses_the_batch(visit) and visit.shape]
    sizes = {
        visit.name: min(_available_samples(visit), getattr(visit.found.module, "ghost_size", math.inf))
        for visit in live
    }
    small = [visit for visit in live if sizes[visit.name] < SMALL_BATCH and _batch_share(visit) >= LEAST_BATCH_SHARE]
    trained = {visit.name for visit in small if has_learned_statistics(visit) and visit.found.module.training}
    # A pretrained backbone and a new head need different fixes, and neither fix may reach the other.
    over_the_batch = [visit for visit in examination.norms if visit.statistics or uses_the_batch(visit)]
    is_uniform = len(small) == len(over_the_batch) and len(trained) in (0, len(small))
    for visit in small:
        module, chosen = visit.found.module, "" if is_uniform else f", {only(visit)}"
        samples = f"{sizes[visit.name]} sample{'s' * (sizes[visit.name] > 1)}"
        message = f"Batch statistics come from {samples}; below {SMALL_BATCH} their noise costs accuracy."
        is_corrected = visit.method == "batch-renorm" and (module.r_max, module.d_max) != (1, 0)
        message += " Batch Renorm corrects for much of that." * is_corrected
        if _available_samples(visit) >= SMALL_BATCH:
            fix = f"{path(visit.name)}.ghost_size = {SMALL_BATCH}"
        elif visit.name in trained:
            message += (
                " Its running statistics are trained, so train with those. Another method would have to learn anew."
            )
            fix = f"normkit.freeze(model{chosen})"
        else:
            message += " After the swap, the model has to be trained."
            fix = swap(visit, "group", chosen)
        yield Finding("small-batch", visit.name, "note" if is_corrected else "warning", message, fix)


@for_each_norm
def unsynced(visit: NormVisit) -> Verdict:
    ranks, is_synced = ranks_of(visit.found.module)
    if visit.method != "batch" or not uses_the_batch(visit) or not visit.shape or ranks == 1 or is_synced:
        return None
    message = f"Each of {ranks} ranks normalizes its own {_samples(visit)} samples and keeps its own statistics."
    return "warning" if _samples(visit) < 4 * SMALL_BATCH else "note", message, "normkit.sync(model)"


def sees_padding(visit: NormVisit) -> bool:
    """A norm without positions comes after they were pooled or packed."""
    seen = visit.input
    if seen is None or seen.is_masked or seen.lineage.padding < PADDING_SHARE:
        return False
    return math.prod(seen.shape[2:]) > 1 or seen.shape[0] in seen.lineage.padded_positions


@for_each_norm
def padding_in_statistics(visit: NormVisit) -> Verdict:
    pools_positions = visit.method in ("instance", "group") or uses_the_batch(visit)
    if visit.input is None or not (pools_positions and visit.measures_its_input and sees_padding(visit)):
        return None
    shape = visit.input.shape
    message = (
        f"{visit.input.lineage.padding:.0%} of the model's input is padding, and no mask keeps that out of this norm's "
        "statistics. A sample's result then depends on how far it is padded."
    )
    fix = (
        f"# `valid` has shape {(shape[0], *shape[2:])}, and is False at the padding.\n"
        f"with normkit.masked(model, valid, {only(visit)}):\n    ...  # run the model here"
    )
    if not visit.called and method_of(visit.found.module) is None:  # a formula of its own, which `masked` cannot reach
        fix = f"Replace it with normkit's {visit.method} norm, and pass that a mask=."
    return "warning", message, fix
