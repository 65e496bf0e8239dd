"""Categorical and multinomial outcomes with a softmax link."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm
from scipy.special import gammaln, softmax

from pymc_pg.graph.forms import LinearCombination
from pymc_pg.graph.rowwise.expression import Expression
from pymc_pg.graph.scalars import TapeBuilder
from pymc_pg.graph.values import NoRuleError, Simplex, is_constant
from pymc_pg.likelihoods.logistic import Logistic, draw_logistic_weights
from pymc_pg.likelihoods.matching import LikelihoodTerm, get_linear_predictor, register_matcher, require_valid_data
from pymc_pg.likelihoods.row_sum import RowSum, register_row_matcher
from pymc_pg.numerics.arrays import Bools, Floats, Ints
from pymc_pg.numerics.row_operations import RowOperation
from pymc_pg.numerics.special import exp_negative, log_positive
from pymc_pg.rows.likelihood import Likelihood, LowerBound, PerRow, RecessionConstraints
from pymc_pg.rows.tile import TILE_SIZE, RowTile, WeightKind
from pymc_pg.runtime.jit import compile_cached

UNAVAILABLE_LOGIT = -1e30


@compile_cached
def normalize_logits(tile: RowTile, omitted: int) -> None:
    """Write exp(η − max η) to the tile's score, and to its workspace log Σ exp η and then 1 / Σ exp(η − max η).

    The predictor `omitted`, if there is one, takes no part.
    """
    count, maxima, totals = tile.row_count, tile.workspace, tile.workspace[TILE_SIZE:]
    for i in range(count):
        maxima[i], totals[i] = -math.inf, 0.0
    for k in range(tile.predictor_count):
        for i in range(count if k != omitted else 0):
            logit = tile.eta[k * TILE_SIZE + i]
            maxima[i] = logit if logit > maxima[i] else maxima[i]
    for k in range(tile.predictor_count):
        for i in range(count if k != omitted else 0):
            term = tile.score[k * TILE_SIZE + i] = exp_negative(maxima[i] - tile.eta[k * TILE_SIZE + i])
            totals[i] += term
    for i in range(count):
        maxima[i] += log_positive(totals[i])
        totals[i] = 1 / totals[i]


@compile_cached
def evaluate_softmax_rows(tile: RowTile, weight_kind: int) -> float:
    normalize_logits(tile, -1)
    total, trials, log_totals, scales = 0.0, tile.parameters, tile.workspace, tile.workspace[TILE_SIZE:]
    for k in range(tile.predictor_count if weight_kind != WeightKind.NONE else 0):
        for other in range(k + 1):
            weights = tile.weights[(k * (k + 1) // 2 + other) * TILE_SIZE :]
            for i in range(tile.row_count):
                probability = tile.score[k * TILE_SIZE + i] * scales[i]
                weights[i] = trials[i] * probability * ((k == other) - tile.score[other * TILE_SIZE + i] * scales[i])
    for k in range(tile.predictor_count):
        counts, logits, score = trials[(k + 1) * TILE_SIZE :], tile.eta[k * TILE_SIZE :], tile.score[k * TILE_SIZE :]
        for i in range(tile.row_count):
            total += counts[i] * (logits[i] - log_totals[i])
            score[i] = counts[i] - trials[i] * score[i] * scales[i]
    return total


@compile_cached
def draw_softmax_auxiliary(tile: RowTile, predictor: int) -> None:
    normalize_logits(tile, predictor)
    for i in range(tile.row_count):
        tile.workspace[i] = tile.eta[predictor * TILE_SIZE + i] - tile.workspace[i]
    draw_logistic_weights(tile, tile.workspace, tile.parameters[(predictor + 1) * TILE_SIZE :], tile.parameters)


@dataclass(frozen=True)
class Softmax(Likelihood):
    """f = Σₖ countsₖ · log softmax(η)ₖ.

    Given the other classes, one class is binomial, with the logit ηₖ − log Σⱼ≠ₖ exp ηⱼ (Holmes and Held 2006).
    """

    counts: Floats  # rows by classes
    is_available: Bools | None = None  # likewise, if some classes have a logit that leaves them no probability

    evaluate_rows = evaluate_softmax_rows
    draw_auxiliary = draw_softmax_auxiliary
    has_remainder_bound = True
    route = "softmax, Pólya-Gamma weights"
    workspace_size = 2 * TILE_SIZE

    @cached_property
    def trials(self) -> Floats:
        return self.counts.sum(axis=1)

    @property
    def row_parameters(self) -> list[PerRow]:
        return [PerRow(self.trials), *map(PerRow, self.counts.T)]

    def build_contrasts(self, predictor_count: int) -> Floats:
        return np.eye(predictor_count)[1:] - np.eye(predictor_count)[0]

    def bound_third_derivative(self, eta: Floats, scales: Floats, radius: float) -> Floats:
        """−D³f[a, b, c] / trials is the third joint cumulant of a, b and c under the class probabilities.

        With all three within ±s, that is at most 2s sd(a) sd(b). A variance is at most s², and at most 4s² times the
        odds against any one class.
        """
        scale = scales.max(axis=0, initial=0)
        odds = np.exp(np.sort(eta, axis=0)[:-1] - eta.max(axis=0) + 2 * radius * scale).sum(axis=0)
        return 2 * self.trials * np.minimum(4 * odds, 1) * scale**3

    def find_recession_constraints(self, node_values: Floats) -> RecessionConstraints:
        """The logit of an observed class must not fall relative to that of any other available class."""
        is_observed, classes = self.counts.T > 0, np.arange(self.counts.shape[1])[:, np.newaxis]
        is_compared = is_observed.any(axis=0) & (True if self.is_available is None else self.is_available.T)
        is_reference, inequalities = classes == is_observed.argmax(axis=0), []
        for k in range(len(classes)):
            difference = is_reference.astype(np.int8) - (classes == k)
            inequalities += [
                difference * np.broadcast_to(is_compared, difference.shape)[k],
                -difference * is_observed[k],
            ]
        return RecessionConstraints(inequalities)

    def compute_lower_bound(self, eta: Floats, variance: Floats, values: Floats) -> LowerBound:
        """Böhning's (1992): the curvature never exceeds trials / 2 times the matrix that centers the logits."""
        is_available = np.ones(eta.shape, bool) if self.is_available is None else self.is_available.T
        first, second = np.tril_indices(len(eta))
        is_diagonal = (first == second)[:, np.newaxis]
        weights = self.trials / 2 * (is_available[first] & is_available[second])
        weights *= is_diagonal - 1 / is_available.sum(axis=0)
        value = self.compute_log_density(eta, values, score := np.empty_like(eta))
        trace = np.sum(weights * variance * (2 - is_diagonal))
        return LowerBound(float(value - trace / 2), score, weights, self.compute_curvature(eta, values))

    def draw_outcomes(self, eta: Floats, values: Floats, rng: np.random.Generator) -> Ints:
        return rng.multinomial(self.trials.astype(np.int64), softmax(eta, axis=0).T)


@register_matcher(pm.Categorical)
def match_categorical(tape: TapeBuilder, label: Any, p: Any) -> LikelihoodTerm:
    logits = _get_logits(p, label)
    class_count = logits.shape[-1]
    require_valid_data((label >= 0) & (label < class_count), f"a category lies outside 0 to {class_count - 1}")
    term = _build_term(logits, np.equal.outer(label, np.arange(class_count)).astype(np.float64))
    if class_count != 2:
        return term
    is_second = np.broadcast_to(label, np.broadcast_shapes(logits.shape[:-1], np.shape(label))).ravel().astype(float)
    likelihood = Logistic(PerRow(is_second), PerRow(1 - is_second))
    return LikelihoodTerm(likelihood, [term.predictors[1] - term.predictors[0]], [])


@register_matcher(pm.Multinomial)
def match_multinomial(tape: TapeBuilder, counts: Any, trials: Any, p: Any) -> LikelihoodTerm:
    logits = _get_logits(p, counts, trials)
    require_valid_data(counts >= 0, "a count is negative")
    require_valid_data(counts.sum(axis=-1) == trials, "the counts of a row do not add up to n")
    return _build_term(logits, counts.astype(np.float64))


def _get_logits(p: Any, *data: Any) -> LinearCombination:
    logits = get_linear_predictor(p, Simplex, *data)
    if not all(map(is_constant, data)):
        raise NoRuleError([p])
    return logits


def _build_term(logits: LinearCombination, counts: Floats) -> LikelihoodTerm:
    shape = np.broadcast_shapes(logits.shape, counts.shape)
    counts = np.broadcast_to(counts, shape).reshape(-1, shape[-1])
    positions = np.broadcast_to(np.arange(logits.size).reshape(logits.shape), shape).reshape(counts.shape)
    log_choose = gammaln(counts.sum(axis=1) + 1) - gammaln(counts + 1).sum(axis=1)
    logits, is_available = _replace_infinite_logits(logits)
    require_valid_data(is_available[positions] | (counts == 0), "a category that has a logit of -inf is observed")
    likelihood = Softmax(counts, None if is_available.all() else is_available[positions])
    return LikelihoodTerm(likelihood, [logits.take(column) for column in positions.T], [log_choose])


def _replace_infinite_logits(logits: LinearCombination) -> tuple[LinearCombination, Bools]:
    """Give unavailable classes a finite logit that leaves them no probability. Return which are available too."""
    is_available = logits.compute_offset() != -np.inf
    if is_available.all():
        return logits, is_available
    available = np.flatnonzero(is_available)
    offset = LinearCombination.from_constant(np.where(is_available, 0, UNAVAILABLE_LOGIT).reshape(logits.shape))
    return logits.take(available).scatter_add(available, logits.shape) + offset, is_available


@register_row_matcher
def match_softmax(rows: RowSum) -> None:
    """Take the log probabilities of the classes of one softmax."""
    by_logits: dict[frozenset[Expression], tuple[tuple[Expression, ...], Floats]] = {}
    for monomial, arguments, count in rows.iterate_calls(RowOperation.LOG_SOFTMAX):
        if count.constant is not None and count.is_nonnegative and len(set(arguments)) == len(arguments):
            empty = np.zeros((rows.converter.row_count, len(arguments)))
            logits, counts = by_logits.setdefault(frozenset(arguments), (arguments, empty))
            counts[:, logits.index(arguments[0])] += count.constant
            del rows.nonlinear[monomial]
    for logits, counts in by_logits.values():
        rows.add_match(Softmax(counts), *logits)
