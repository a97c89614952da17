"""What the statistics of a batch are taken from: too few samples, one rank's alone, or padding."""

import math

import torch.distributed as dist
from torch import nn

from normkit.diagnosis.findings import Severity, Verdict, for_each_norm, only, path
from normkit.diagnosis.observation.records import NormVisit
from normkit.layers.batch_norm import SyncBatchNorm
from normkit.registry import METHODS

# Batch Norm's ImageNet error rises by 1 point at 8 images, 4 at 4 and 11 at 2 (Wu and He, 2018).
SMALL_BATCH = 8
# A method that mixes several statistics can ignore the noise of one that has less than this share.
LEAST_BATCH_SHARE = 0.05
# Running statistics are within 5% of their target after 3/momentum updates.
SETTLED = 3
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
    """Many checkpoints lack the count of batches."""
    if not visit.statistics or has_initial_statistics(visit):
        return False
    count, momentum = batches_seen(visit), getattr(visit.found.module, "momentum", None) or 0.1
    return count == 0 or count * max(momentum, 0.01) >= SETTLED


def _samples(visit: NormVisit) -> int:
    return (visit.input or visit).shape[0]


def _batch_share(visit: NormVisit) -> float:
    module = visit.found.module
    if any(parameter.is_meta for parameter in module.parameters()):
        return 1.0
    if visit.method == "switchable":
        return max(shares.get("batch", 0.0) for shares in module.mix().values())  # type: ignore[operator]
    return float(module.get_parameter("gate").detach().clamp(0, 1).mean()) if visit.method == "batch-instance" else 1.0


@for_each_norm
def small_batch(visit: NormVisit) -> Verdict:
    if not uses_the_batch(visit) or not visit.shape or _batch_share(visit) < LEAST_BATCH_SHARE:
        return None
    module, (ranks, is_synced) = visit.found.module, ranks_of(visit.found.module)
    available = _samples(visit) * (ranks if is_synced else 1)
    samples = min(available, getattr(module, "ghost_size", available))
    if samples >= SMALL_BATCH:
        return None
    message = f"Batch statistics come from {samples} samples; below {SMALL_BATCH} their noise costs accuracy."
    severity: Severity = "warning"
    if visit.method == "batch-renorm" and (module.r_max, module.d_max) != (1, 0):
        severity, message = "note", message + " Batch Renorm corrects for much of that."
    if available >= SMALL_BATCH:
        return severity, message, f"{path(visit.name)}.ghost_size = {SMALL_BATCH}"
    if has_learned_statistics(visit) and module.training:
        message += " Its running statistics are trained, so train with those. Another method would have to learn anew."
        return severity, message, "normkit.freeze(model)"
    return severity, message, f'normkit.swap(model, "{visit.method}", "group")'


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
        f"# Run the model in this block. `valid` is False at the padding, and has shape {(shape[0], *shape[2:])}.\n"
        f"with normkit.masked(model, valid, {only(visit)}): ..."
    )
    return "warning", message, fix
