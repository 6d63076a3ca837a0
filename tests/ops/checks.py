"""Comparisons whose failures say where the fault is: sequence, token, head and column."""

import numpy as np
import pytest

from fd_ops import reference

# Relative L2 error of a sequence, and absolute error of the LSE, by model dtype.
TOLERANCES = {"bfloat16": 0.005, "float16": 0.005, "float32": 2e-5}
# One (token, head) averages less rounding noise than its sequence, but cannot hide in it either.
ROW_SLACK = 3
LSE_RELATIVE = 1e-5


def assert_matches(batch, out, lse=None, when=""):
    """Fails unless `out` and `lse` (NumPy) are the reference's answer for `batch`."""
    case, (want, want_lse) = batch.case, batch.expected
    assert (out.shape, out.dtype.name) == (want.shape, case.dtype), (out.shape, out.dtype)
    out, tolerance = out.astype(np.float64), TOLERANCES[case.dtype]
    row_limit = ROW_SLACK * tolerance * np.linalg.norm(want, axis=-1)
    bad_rows = ~(np.linalg.norm(out - want, axis=-1) <= row_limit)
    bad_lse = np.zeros_like(bad_rows)
    if lse is not None:
        assert (lse.shape, lse.dtype.name) == (want_lse.shape, "float32"), (lse.shape, lse.dtype)
        bad_lse = ~np.isclose(lse, want_lse, rtol=LSE_RELATIVE, atol=tolerance)

    faults = []
    spans = [batch.tokens(seq) for seq in range(len(case.seqs))]
    for seq, span in enumerate([*spans, slice(batch.cu_seqlens_q[-1], None)]):
        error = reference.relative_error(out[span], want[span])
        found = []
        if error > tolerance or bad_rows[span].any():
            found.append(
                f"error {error:.3g} {_locate_output(out[span], want[span], bad_rows[span])}"
            )
        if bad_lse[span].any():
            found.append(
                f"LSE {_locate(bad_lse[span], ('token', 'head'), lse[span], want_lse[span])}"
            )
        if found:
            name = "padding" if seq == len(spans) else f"seq {seq} (new, length)={case.seqs[seq]}"
            faults.append((seq, f"{name}: {'; '.join(found)}"))
    if faults:
        summary = f"{when} wrong seqs {_ranges([seq for seq, _ in faults])} of {len(spans)}".strip()
        details = "\n".join(text for _, text in faults[:3])
        pytest.fail(f"{summary}: {details}\n{case}", pytrace=False)


def assert_same_bits(got, want, what, axes=("token", "head", "column")):
    assert (got.shape, got.dtype) == (want.shape, want.dtype), (what, got.shape, got.dtype)
    bits = f"u{got.dtype.itemsize}"
    different = got.view(bits) != want.view(bits)
    if different.any():
        pytest.fail(f"{what}: bits differ {_locate(different, axes, got, want)}", pytrace=False)


def _locate_output(got, want, bad_rows):
    if not bad_rows.any():
        return "spread over all rows"
    typical = np.sqrt((want**2).mean(axis=-1, keepdims=True))
    distance = np.nan_to_num(np.abs(got - want), nan=np.inf)
    worst = np.minimum(distance.max(axis=-1, keepdims=True) / 2, typical / 20)
    wrong = bad_rows[..., None] & (distance >= worst) & (distance > 0)
    counts = f"{np.count_nonzero(~np.isfinite(got))} not finite, {np.count_nonzero(got == 0)} zero"
    return f"({counts}) {_locate(wrong, ('token', 'head', 'column'), got, want)}"


def _locate(wrong, axes, got, want):
    """Such as "in 3 of 96 at token 2, head 0-1 5; first (2, 0): got [nan] want [0.1]"."""
    indices = np.nonzero(wrong)
    places = ", ".join(
        f"{axis} {_ranges(index)}" for axis, index in zip(axes, indices, strict=False)
    )
    *row, column = first = tuple(int(index[0]) for index in indices)
    sample = (*row, slice(column, column + 3))
    got, want = (" ".join(f"{float(x):.6g}" for x in values[sample]) for values in (got, want))
    return (
        f"in {len(indices[0])} of {wrong.size} at {places}; from {first} got [{got}] want [{want}]"
    )


def _ranges(indices, limit=6):
    indices = np.unique(indices)
    runs = np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1)
    texts = [f"{run[0]}-{run[-1]}" if len(run) > 1 else f"{run[0]}" for run in runs]
    return " ".join(texts if len(texts) <= limit else [*texts[: limit - 1], "...", texts[-1]])
