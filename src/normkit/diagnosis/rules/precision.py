"""Values that leave their dtype's range or come close to it, and statistics that are too coarse."""

from collections.abc import Iterator

import torch

from normkit.diagnosis.findings import Finding, Verdict, dtype_name, first_of, for_each_norm, path, set_eps
from normkit.diagnosis.observation.records import Examination, NormVisit, Origin
from normkit.diagnosis.rules.scales import rescaling
from normkit.diagnosis.rules.statistics import broken_channels
from normkit.rewrites.freeze import is_frozen, tracks_statistics

FLOAT16_LIMIT = torch.finfo(torch.float16).max
# The largest activation varies with the input, and grows in fine-tuning. Two doublings are kept in hand.
HEADROOM = 4

BACK_TO_A_CHECKPOINT = "Go back to a checkpoint from before training diverged."


def wider_range(examination: Examination) -> str:
    if examination.has_float16_autocast:
        return "Give torch.autocast dtype=torch.bfloat16."
    return "model.bfloat16()" + "  # and likewise its input" * (not examination.reads_only_tokens)


def nonfinite_forward(examination: Examination) -> Iterator[Finding]:
    if (origin := examination.nonfinite) is None:
        return
    if any(broken_channels(visit) and not visit.measures_its_input for visit in examination.norms):
        return  # which is the cause, and has its own finding
    where = {
        "input": "The input already holds NaN or infinite values.",
        "inside": "Values first become NaN or infinite in its own code, outside the layers that it calls.",
        "output": "It is the first layer whose output is NaN or infinite.",
    }
    cause, fix = cause_of(origin, examination)
    yield Finding("nonfinite-forward", origin.layer, "error", f"{where[origin.place]} {cause}".strip(), fix)


def cause_of(origin: Origin, examination: Examination) -> tuple[str, str]:
    """With its fix."""
    if origin.place == "input":
        return "", "Mend the input, as torch.nan_to_num does."
    if examination.nonfinite_parameter is not None:
        cast = " If the cast to float16 did it, load the weights in bfloat16." * (origin.dtype is torch.float16)
        cause = f"The parameter {examination.nonfinite_parameter!r} is already NaN or infinite."
        return cause, BACK_TO_A_CHECKPOINT + cast
    for visit in examination.norms:
        if visit.name == origin.layer and visit.eps is not None and visit.eps[1] == 0:
            return "Its eps is 0.", set_eps(visit, 1e-5)
    if origin.is_overflow and origin.dtype is torch.float16:
        return f"It computes in float16, which ends at {FLOAT16_LIMIT:,.0f}.", wider_range(examination)
    finite = [depth.peak for depth in examination.depths if depth.peak < torch.inf]
    if max(finite, default=0) > torch.finfo(origin.dtype).max ** 0.5 and origin.dtype is not torch.float16:
        return f"Before it, values have grown to {max(finite):.1e}.", rescaling(examination)
    fix = "Look there for 0/0, the logarithm or root of a negative number, or attention whose keys are all masked."
    return "", fix + (" float16 also rounds an eps below 3e-8 to 0." if origin.dtype is torch.float16 else "")


def large_activations(examination: Examination) -> Iterator[Finding]:
    if examination.nonfinite is not None:
        return
    everywhere: dict[str, float] = {}
    for depth in examination.depths:
        everywhere[depth.layer] = max(depth.peak, everywhere.get(depth.layer, 0.0))
    for peaks in (examination.float16_peaks, everywhere):
        if large := [layer for layer, peak in peaks.items() if peak > FLOAT16_LIMIT / HEADROOM]:
            most = max(peaks.values())
            message = (
                f"Its values pass 1/{HEADROOM} of float16's limit.{first_of(len(large), 'layers')} "
                f"The model's largest is {most:.3g}, or {most / FLOAT16_LIMIT:.2g} times the limit."
            )
            if peaks is everywhere:
                fix = "Keep the model in float32 or bfloat16. It is not safe in float16."
                yield Finding("large-activations", large[0], "note", message, fix)
            else:
                message += " Another input may overflow."
                yield Finding("float16-headroom", large[0], "warning", message, wider_range(examination))
            return


@for_each_norm
def low_precision_statistics(visit: NormVisit) -> Verdict:
    dtypes = [buffer.dtype for buffer in visit.statistics if buffer.dtype.itemsize < 4]
    if not dtypes or not tracks_statistics(visit.found) or is_frozen(visit.found.module):
        return None
    stall = torch.finfo(dtypes[0]).eps / 2 / (getattr(visit.found.module, "momentum", None) or 0.1)
    message = (
        f"Running statistics are {dtype_name(dtypes[0])}; "
        f"their updates round to nothing up to {stall:.1%} from the target."
    )
    return "warning" if visit.found.module.training else "note", message, f"{path(visit.name)}.float()"
