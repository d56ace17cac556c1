"""Gradients that float16 is losing, or would lose."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from gradlog.diagnosis.finding import NOTE, WARNING, Finding
from gradlog.diagnosis.history import History, Mask, once
from gradlog.diagnosis.rules.calm import calm
from gradlog.diagnosis.series import final_streak, highest, lasts, median
from gradlog.format.record import ACTIVATION, OUTPUT
from gradlog.format.sketch import Floats
from gradlog.wording import counted, percent

# These are exponents of two. A magnitude under half a format's smallest value rounds to zero.
FLUSHED_BELOW = {"fp16": -25, "fp8_e5m2": -17, "fp8_e4m3": -10}
# These are float16's smallest value, its last two bits, and where it begins to lose bits.
FP16_SMALLEST, FP16_LAST_BITS, FP16_SUBNORMAL = -24, -22, -14

# A weight underflows if this share of its non-zero values has two bits or fewer left.
AT_THE_FLOOR = 0.25
# This share of all its values must also be zero.
ZEROS = 0.02
# It must do so up to the end, or in more than this share of the logged steps.
OFTEN = 0.5
# This many values at float16's floor, with none below it, would not come from float32.
MANY_AT_FLOOR = 50
# Clipping and averaging are taken to lower the floor by at most this many octaves.
FLOOR_SHIFT = 10
# A note is given if float16 would flush this share of all non-zero values.
WOULD_LOSE = 0.05

_SCALER_ADVICE = "Use a loss scaler (torch.amp.GradScaler, or MXNet's amp.scale_loss), or bfloat16."
_SCALE_ADVICE = "Raise the loss scale or let it grow, or use bfloat16."
_NOTE_ADVICE = "Nothing is lost now. Before using float16 more widely, raise the loss scale."


def shows_float16(history: History) -> bool:
    """Whether the run has a tensor of that type, or a loss scaler. If not, no advice names it."""
    kinds = history, history.of_kind(ACTIVATION), history.of_kind(OUTPUT)
    scales = np.append(history.loss_scale, history.trace.loss_scale)
    return any("float16" in each.dtypes for each in kinds) or bool((scales > 1).any())


@once
def being_lost(whole: History) -> list[Finding]:
    """Lost values are already zero, so look for many values just above float16's smallest."""
    if (history := calm(whole)) is None:
        return []
    shift = np.rint(np.log2(history.loss_scale))
    faint = history.size < np.exp2(FP16_SUBNORMAL - shift)[:, None]
    zero = history.nonzero == 0
    if not (faint | zero).any():
        return []
    at_floor = history.count_below(FP16_LAST_BITS - shift)
    in_fp16 = _in_fp16(history, shift, at_floor)
    piled = (at_floor >= AT_THE_FLOOR * history.nonzero) & (history.zero_share >= ZEROS) & ~zero
    # An all-zero tensor is underflow, not dead units, if other gradients are close to underflow.
    near_floor = (piled & history.is_matrix).any(axis=1) | (faint | zero | ~history.logged).all(
        axis=1
    )
    underflowing = in_fp16 & (piled | (zero & near_floor[:, None]))

    streak = final_streak(underflowing, history.logged)
    lost = underflowing.sum(axis=0) > OFTEN * history.logged.sum(axis=0)
    lost |= lasts(streak, history.steps)
    if not (lost & history.is_matrix).any():
        return []
    lost &= np.isin(history.layers, history.layers[lost & history.is_matrix])
    place = int(underflowing[:, lost].any(axis=1).argmax())
    cells = underflowing & lost
    zero_share = 1 - history.nonzero[cells].sum() / history.count[cells].sum()
    floor_share = at_floor[cells].sum() / history.count[cells].sum()
    scale, tensors = history.loss_scale[place], history.named(lost)
    message = (
        f"float16 is losing the gradient of {counted(len(tensors), 'tensor')}"
        + (f" at a loss scale of {scale:g}" if scale != 1 else "")
        + f": {percent(zero_share)} of the values are zero and {percent(floor_share)} have at most "
        "two bits left."
    )
    evidence = {"zero_share": zero_share, "floor_share": floor_share, "loss_scale": scale}
    advice = _SCALER_ADVICE if scale == 1 else _SCALE_ADVICE
    return [
        history.finding(
            "underflow", WARNING, history.steps[place], tensors, message, advice, evidence
        )
    ]


def _in_fp16(history: History, shift: Floats, at_floor: Floats) -> Mask:
    """Which gradients went through float16. Autocast hands them over as float32."""
    declared = np.array([dtype == "float16" for dtype in history.dtypes], bool)
    # A plain histogram's bucket spreads the values at the floor into the octave below it.
    floor = FP16_SMALLEST - shift - history.from_histograms
    under_floor = np.nansum(history.count_below(floor), axis=0)
    stops_at_floor = (under_floor == 0) & (highest(at_floor) >= MANY_AT_FLOOR)
    autocast = stops_at_floor[history.is_matrix].sum() > (under_floor > 0)[history.is_matrix].sum()
    # Clipping and averaging move the floor a little. Values far below it are float32's own.
    scaled = (history.loss_scale != 1)[:, None]
    if scaled.any():
        scaled = scaled & (history.count_below(FP16_SMALLEST - shift - FLOOR_SHIFT) == 0)
    return np.asarray(declared | scaled | (autocast & (under_floor == 0)))


def flushed_shares(history: History) -> dict[str, float]:
    """By narrow type, the typical share of the non-zero gradient values that it would lose."""
    shift = np.rint(np.log2(history.loss_scale))
    return {
        f"{name}_share": _typical_share(history, history.count_below(exponent - shift))
        for name, exponent in FLUSHED_BELOW.items()
    }


def flushed_in_words(shares: Mapping[str, float]) -> str:
    return (
        f"float16 would flush {shares['fp16_share']:.0%} of the non-zero gradient values to zero; "
        f"float8 {shares['fp8_e5m2_share']:.0%} (E5M2) or {shares['fp8_e4m3_share']:.0%} (E4M3)."
    )


def would_be_lost(whole: History) -> list[Finding]:
    if not shows_float16(whole) or (history := calm(whole)) is None:
        return []
    shift = np.rint(np.log2(history.loss_scale))
    below = history.count_below(FLUSHED_BELOW["fp16"] - shift)
    share = _typical_share(history, below)
    affected = history.is_matrix & (median(below / history.nonzero) >= WOULD_LOSE)
    if not share >= WOULD_LOSE or not affected.any():
        return []
    evidence = flushed_shares(history)
    message = flushed_in_words(evidence)
    place = int((below >= WOULD_LOSE * history.nonzero.clip(1))[:, affected].any(axis=1).argmax())
    tensors = history.named(affected)
    return [
        history.finding(
            "underflow", NOTE, history.steps[place], tensors, message, _NOTE_ADVICE, evidence
        )
    ]


def _typical_share(history: History, counts: Floats) -> float:
    shares = np.where(history.logged, counts, 0).sum(axis=1) / np.nansum(history.nonzero, axis=1)
    return float(median(shares[:, None])[0])
