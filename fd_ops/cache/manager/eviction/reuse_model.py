"""Learns from past waits what it is worth to keep a block of a given kind and age.

The hazard, the chance per request that a waiting block is asked for, is a curve over age times
one factor per feature. Each factor is shrunk towards 1 by how much of its spread is noise, so a
feature that predicts nothing in this traffic drops out, and with none left the order is by age.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]

# Blocks used this often, such as a system prompt's, are counted no further and modelled apart.
MAX_USES = 32

_USES, _BRANCH, _NEW, _GAP, _AGE = range(5)
_LEVELS = (8, 3, 14, 8)
_FACTORS = (
    (_USES,),
    (_BRANCH,),
    (_NEW,),
    (_GAP,),
    (_BRANCH, _NEW),
    (_USES, _BRANCH, _NEW),
    (_AGE,),
    (_USES, _AGE),
    (_GAP, _AGE),
)
_FEATURES = np.indices(_LEVELS).reshape(len(_LEVELS), -1)  # [feature, kind]
_NUM_KINDS = math.prod(_LEVELS)
_AGE_EDGES: Floats = np.unique(
    np.round(2 ** np.arange(-2, 40, 0.5))
)  # 0, 1, 2, 3, 4, 6, 8, 11, ...
_SMOOTHING = 2.0  # in age buckets: an octave
_ROUNDS = 3
# Roughly: a factor for each level, and the smooth curve. Counting fewer leaves LRU sooner, but can
# lose a tenth of its hits when a working set shifts.
_PARAMETERS = sum(_LEVELS) + 8


def kind_of(uses: int, branch_uses: int, new_blocks: int, gap: int) -> int:
    """Sorts a run into a kind, on logarithmic scales.

    Args:
        uses: how many requests have used its blocks.
        branch_uses: the same for the last block of its request that had been seen before.
        new_blocks: how many blocks of its request had not.
        gap: the requests since that last block's previous use.
    """
    uses_level = uses - 1 if uses <= 4 else (uses - 1).bit_length() + 1 + (uses >= MAX_USES)
    branch_level = 0 if branch_uses >= MAX_USES else 1 if branch_uses <= 2 else 2
    levels = (uses_level, branch_level, new_blocks.bit_length(), (gap.bit_length() + 1) // 2)
    kind = 0
    for level, count in zip(levels, _LEVELS, strict=True):
        kind = kind * count + min(level, count - 1)
    return kind


class Waits(NamedTuple):
    """How many requests went by without runs being asked for."""

    kind: Ints
    length: Ints
    blocks: Ints
    request_blocks: Ints

    @property
    def weight(self) -> Floats:
        """The blocks of a request share their fate, so together they are one observation."""
        return self.blocks / self.request_blocks


class ReuseModel:
    """Fitted to the waits that ended in a reuse and to those that are still going on."""

    def __init__(self, ended: Waits, ongoing: Waits, capacity: int) -> None:
        longest = max(ended.length.max(initial=0), ongoing.length.max(initial=0))
        self._edges = _AGE_EDGES[: np.searchsorted(_AGE_EDGES, longest) + 5]
        reuses, exposure = self._tally(ended)
        exposure += self._tally(ongoing)[1]
        hazard = self._fit(reuses, exposure).T.copy()  # [age, kind] from here on
        chance = -np.expm1(-hazard * np.diff(self._edges)[:, None])  # of a reuse in the bucket
        stay = chance / hazard  # the mean time spent in it
        self._values = _best_hit_rate(chance, stay)

        arrivals = _sums(ended.kind, ended.blocks, _NUM_KINDS)
        arrivals += _sums(ongoing.kind, ongoing.blocks, _NUM_KINDS)
        learned, lru = _predicted_hits(
            self._values, chance, stay, arrivals, capacity * (longest + 1)
        )
        # Follow LRU unless the predicted gain is more than the standard error of that many
        # reuses, plus what a model gains from being judged on the data that it was fitted to.
        count = 1 + lru * reuses.sum() / max(1, ended.blocks.sum())
        if learned <= lru * (1 + 1 / math.sqrt(count) + _PARAMETERS / count):
            self._values[:] = 1 / self._edges[1:, None]

    def _fit(self, reuses: Floats, exposure: Floats) -> Floats:
        hazard = np.empty_like(exposure)
        hot = _FEATURES[_USES] == _LEVELS[_USES] - 1
        # Until there is evidence, assume that use fades with age, as LRU does.
        curve: Floats = 0.1 / self._edges[1:]
        for kinds in (~hot, hot):
            curve = _smooth_curve(curve, reuses[kinds].sum(0), exposure[kinds].sum(0))
            hazard[kinds] = _hazard(curve, _FEATURES[:, kinds], reuses[kinds], exposure[kinds])
        return hazard

    def _tally(self, waits: Waits) -> tuple[Floats, Floats]:
        """By kind and age bucket: the weight of the waits that stop there, and time spent there."""
        shape = (_NUM_KINDS, len(self._edges) - 1)
        bucket = np.searchsorted(self._edges, waits.length, "right") - 1
        cell = waits.kind * shape[1] + bucket
        stops = _sums(cell, waits.weight, math.prod(shape)).reshape(shape)
        into_bucket = waits.weight * (waits.length - self._edges[bucket] + 0.5)
        passing = np.cumsum(stops[:, ::-1], axis=1)[:, ::-1] - stops
        exposure = _sums(cell, into_bucket, stops.size).reshape(shape)
        return stops, exposure + passing * np.diff(self._edges)

    def value(self, kind: Ints, age: Ints) -> Floats:
        """Expected hits per request for which the block is kept."""
        position = np.interp(age, self._edges[:-1], np.arange(len(self._values)))
        bucket = np.minimum(position.astype(np.int64), len(self._values) - 2)
        low, high = self._values[bucket, kind], self._values[bucket + 1, kind]
        value: Floats = low + (high - low) * (position - bucket)
        return value


def _sums(index: Ints, weight: Floats | Ints, size: int) -> Floats:
    return np.bincount(index, weight, size).astype(np.float64, copy=False)


def _smooth_curve(prior: Floats, reuses: Floats, exposure: Floats) -> Floats:
    """Bends `prior`, which counts as one reuse, to the evidence around each age."""
    buckets = np.arange(len(prior))
    kernel = np.exp(-0.5 * ((buckets[:, None] - buckets) / _SMOOTHING) ** 2)
    curve = prior
    for _ in range(_ROUNDS):
        curve = curve * ((kernel * reuses).sum(1) + 1) / ((kernel * exposure * curve).sum(1) + 1)
    return curve


def _hazard(curve: Floats, features: Ints, reuses: Floats, exposure: Floats) -> Floats:
    """Fits each factor in turn to what the others leave unexplained. Arrays are [kind, age]."""
    seen = exposure.nonzero()
    observed, expected = reuses[seen], exposure[seen] * curve[seen[1]]
    sizes = (*_LEVELS, len(curve))
    axes = (*features[:, :, None], np.arange(len(curve)))
    groups = [np.ravel_multi_index([axes[a] for a in f], [sizes[a] for a in f]) for f in _FACTORS]
    seen_groups = [np.broadcast_to(group, exposure.shape)[seen] for group in groups]
    factors = [np.ones(math.prod(sizes[a] for a in f)) for f in _FACTORS]
    for _ in range(_ROUNDS):
        level = (observed.sum() + 1) / (expected.sum() + 1)
        curve, expected = curve * level, expected * level
        for group, factor in zip(seen_groups, factors, strict=True):
            expected /= factor[group]
            size = len(factor)
            factor[:] = _shrunk_ratio(_sums(group, observed, size), _sums(group, expected, size))
            expected *= factor[group]
    hazard = np.tile(curve, (len(exposure), 1))
    for group, factor in zip(groups, factors, strict=True):
        hazard *= factor[group]
    return hazard


def _shrunk_ratio(observed: Floats, expected: Floats) -> Floats:
    """observed / expected for Poisson counts, under a gamma prior as wide as their true spread."""
    excess = (((observed - expected) ** 2 - expected) / (expected + 1)).sum()
    if excess <= 0:
        return np.ones_like(expected)
    strength = max(2.0, ((expected**2 / (expected + 1)).sum() + 1) / excess)
    ratio: Floats = (observed + strength) / (expected + strength)
    return ratio


def _best_hit_rate(chance: Floats, stay: Floats) -> Floats:
    """The Gittins index: hits over time in the cache, if kept up to the best age. [age, kind]"""
    hits, time, best = np.zeros_like(stay), np.zeros_like(stay), np.empty_like(stay)
    # Row r of hits and time: the totals from `age` on, if the block is kept through bucket r.
    for age in reversed(range(len(stay))):
        for totals, first in ((hits[age:], chance[age]), (time[age:], stay[age])):
            totals *= 1 - chance[age]
            totals += first
        best[age] = (hits[age:] / time[age:]).max(0)
    return best


def _predicted_hits(
    values: Floats, chance: Floats, stay: Floats, arrivals: Floats, budget: int
) -> tuple[float, float]:
    """The hits that `budget` blocks x requests of room buy: by `values`, and by age alone."""
    seen = arrivals > 0
    chance, stay = chance[:, seen], stay[:, seen]
    reaching = np.cumprod(np.vstack([arrivals[seen], 1 - chance[:-1]]), axis=0)
    hits, room = reaching * chance, reaching * stay

    def filled(hits: Floats, room: Floats) -> float:
        return float(np.interp(budget, np.r_[0, room.cumsum()], np.r_[0, hits.cumsum()]))

    # A block gets as far as its lowest value on the way lets it, so ties are kept together.
    lowest = np.minimum.accumulate(values[:, seen]).ravel()
    levels, rank = np.unique(-lowest, return_inverse=True)
    by_value = (_sums(rank, cells.ravel(), len(levels)) for cells in (hits, room))
    return filled(*by_value), filled(hits.sum(1), room.sum(1))
