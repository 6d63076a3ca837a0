"""Learns from past waits what it is worth to keep a block with given features and age.

The hazard is the rate at which blocks that are still waiting are asked for. At each age, its
logarithm is linear in the features, with weights that change only gradually from age to age. The
prior is that features mean nothing and that use fades with age, which gives LRU's order.

Times are in ticks. Arrays are `[age bucket, run]` or `[feature, run]` unless they say otherwise.
Products use `einsum`, since BLAS would wake its threads under the manager's lock.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_NUM_FEATURES = 5
_EDGES: Floats = np.unique(np.round(2 ** np.arange(-2, 28, 0.5)))  # 0, 1, 2, 3, 4, 6, 8, 11, ...
_STARTS, _WIDTHS = _EDGES[:-1, None], np.diff(_EDGES)[:, None]
_PRIOR = np.log(0.1 / _EDGES[1:, None])
# Standard deviations under the prior, for the constant term and then each feature: of a weight,
# and of its change from one bucket to the next.
_SPREAD = np.array([2] + [1 / 2] * _NUM_FEATURES)
_DRIFT = np.array([1 / 3] + [1 / 16] * _NUM_FEATURES)
_MAX_STEP = 3.0  # in any logarithm of a hazard; Newton's method overshoots where it is far off
_DOUBT = 1 / 3  # a value is multiplied by this power of the chance of so long a wait


class Waits(NamedTuple):
    """How long runs went without being asked for. Part of a run may have come back."""

    features: Floats
    ages: Floats
    lengths: Floats  # of the waits that have ended
    ended: Floats  # the weight of the blocks that came back
    ongoing: Floats  # and of those that have not
    arrivals: Floats  # the blocks in each tick that the first runs, which are recent, stand for


class ReuseModel:
    def __init__(self) -> None:
        self._evidence = np.zeros(0)  # by age: chi-squared against the order of LRU
        # If all blocks are kept up to each age: how many there are, and their hits in a tick.
        self._lru_sizes = self._lru_hits = np.zeros(1)
        self._weights = np.zeros((len(_WIDTHS), 1 + _NUM_FEATURES))
        self._means = np.zeros((_NUM_FEATURES, 1))
        self._num_buckets = 16

    def learn(self, waits: Waits) -> None:
        """One step of Newton's method for a Poisson regression, from the weights so far."""
        count = min(int(np.searchsorted(_EDGES, waits.ages.max())) + 3, len(_WIDTHS))
        self._num_buckets = count
        self._centre(waits.features, waits.ended + waits.ongoing)
        terms = self._terms(waits.features)
        exposure = waits.ended * self._spent(waits.lengths) + waits.ongoing * self._spent(
            waits.ages
        )
        expected = exposure * self._hazard(terms)
        surprise = -expected
        last = (np.searchsorted(_EDGES, waits.lengths) - 1).clip(0, count - 1)
        surprise[last, np.arange(len(last))] += waits.ended

        weights = self._weights[:count]
        curvature = np.einsum("ar,ijr->aij", expected, terms[:, None] * terms)
        pull = np.einsum("ar,ir->ai", surprise, terms) + np.einsum("aij,aj->ai", curvature, weights)
        step = _smoothed(curvature, pull) - weights
        weights += step / max(1, np.abs(_product(step, terms)).max() / _MAX_STEP)
        self._weights[count:] = weights[-1]
        fading = np.minimum.accumulate(_PRIOR[:count] + weights[:, :1])  # as LRU assumes
        hazard = self._hazard(terms)
        self._evidence = (expected * (np.log(hazard) - fading) ** 2).sum(1)
        outlook = _outlook(hazard[:, : len(waits.arrivals)], _WIDTHS[:count])
        self._lru_hits, self._lru_sizes = np.einsum("kar,r->ka", outlook, waits.arrivals)

    def margin(self, age: float, num_blocks: int) -> float:
        """The ratio within which values are too close to call, in a cache of this median age.

        It goes by the evidence from that age on. Another order can win only what LRU misses, and
        can lose all that it hits. So where LRU misses less than it hits, the evidence counts less.
        """
        evidence = self._evidence[np.searchsorted(_EDGES, age, "right") - 1 :].sum()
        curve = self._lru_hits
        by_size = np.interp(num_blocks, self._lru_sizes, curve)
        by_age = np.interp(2 * age, _EDGES[1 : len(curve) + 1], curve)  # it shows a burst sooner
        hits = min(by_size, by_age)
        if (misses := curve[-1] - hits) < hits:
            evidence *= (misses / hits) ** 2  # as chi-squared is a square
        return 1 + 3 / math.sqrt(1 + evidence)

    def value(self, features: Floats, ages: Floats) -> Floats:
        """Hits for each tick in the cache, if kept up to the best age: the Gittins index."""
        hazard = self._hazard(self._terms(features))
        spent = self._spent(ages.clip(max=_EDGES[self._num_buckets - 1]))
        hits, ticks = _outlook(hazard, _WIDTHS[: len(hazard)] - spent)
        best = (hits / ticks.clip(min=np.finfo(float).tiny)).max(0)
        # A run that should long have come back is probably not what its features say.
        value: Floats = best * np.exp(-_DOUBT * (hazard * spent).sum(0))
        return value

    def _centre(self, features: Floats, weights: Floats) -> None:
        totals = (~np.isnan(features) * weights).sum(1, keepdims=True)
        self._means = np.nansum(features * weights, 1, keepdims=True) / np.where(totals, totals, 1)

    def _terms(self, features: Floats) -> Floats:
        """A constant, and each feature less its mean. One that does not apply counts as average."""
        terms = np.ones((1 + _NUM_FEATURES, features.shape[1]))
        terms[1:] = np.where(np.isnan(features), 0, features - self._means)
        return terms

    def _hazard(self, terms: Floats) -> Floats:
        count = self._num_buckets
        logarithm = _PRIOR[:count] + _product(self._weights[:count], terms)
        hazard: Floats = np.exp(logarithm.clip(-40, 3))
        return hazard

    def _spent(self, ages: Floats) -> Floats:
        """The time spent in each bucket on the way to these ages."""
        count = self._num_buckets
        return np.minimum(np.maximum(ages - _STARTS[:count], 0), _WIDTHS[:count])


def _outlook(hazard: Floats, ahead: Floats) -> tuple[Floats, Floats]:
    """A block's hits and ticks in the cache by each bucket's end, with so much of each ahead."""
    hits = -np.expm1(-(hazard * ahead).cumsum(0))
    return hits, (np.diff(hits, axis=0, prepend=0) / hazard).cumsum(0)


def _product(weights: Floats, terms: Floats) -> Floats:
    product: Floats = np.einsum("ai,ir->ar", weights, terms)
    return product


def _smoothed(curvature: Floats, pull: Floats) -> Floats:
    """The likeliest weights `[age bucket, term]`, given each bucket's evidence and the prior.

    The prior ties only neighbouring buckets, so the equations are block tridiagonal.
    """
    count, tie = len(pull), _DRIFT**-2
    neighbours = np.r_[1, [2] * (count - 2), 1][:, None, None]
    blocks = curvature + np.diag(_SPREAD**-2 / count) + neighbours * np.diag(tie)
    inverses, weights = [np.zeros_like(blocks[0])], [np.zeros_like(tie)]
    for block, wanted in zip(blocks, pull, strict=True):
        inverses.append(np.linalg.inv(block - np.outer(tie, tie) * inverses[-1]))
        weights.append(inverses[-1] @ (wanted + tie * weights[-1]))
    for bucket in reversed(range(1, count)):
        weights[bucket] += inverses[bucket] @ (tie * weights[bucket + 1])
    return np.array(weights[1:])
