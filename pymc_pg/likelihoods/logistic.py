"""Logistic rows: Bernoulli and binomial outcomes with a logit link, and negative binomial ones with a log link."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import pymc as pm
from scipy.special import expit

from pymc_pg.graph.algebra import add, as_form, compute_logarithm
from pymc_pg.graph.rowwise.expression import ZERO, Expression, apply_operation
from pymc_pg.graph.scalars import TapeBuilder
from pymc_pg.graph.values import Probability, is_constant
from pymc_pg.likelihoods.count_draws import draw_negative_binomial
from pymc_pg.likelihoods.matching import (
    LikelihoodTerm,
    build_row_parameter,
    check_nonnegative,
    compute_log_factorial,
    compute_log_rising,
    flatten_form,
    get_linear_predictor,
    register_matcher,
    require_valid_data,
)
from pymc_pg.likelihoods.row_sum import RowSum, list_parameter_leaves, register_row_matcher, split_offset
from pymc_pg.linalg.dense import add_scaled
from pymc_pg.numerics.arrays import Floats, Ints
from pymc_pg.numerics.polya_gamma import fill_polya_gamma
from pymc_pg.numerics.random import draw_bits
from pymc_pg.numerics.row_operations import RowOperation
from pymc_pg.numerics.special import exp_negative, log_one_plus
from pymc_pg.rows.likelihood import NO_FLOATS, Likelihood, LowerBound, PerRow, RecessionConstraints, constrain_signs
from pymc_pg.rows.tile import TILE_SIZE, RowTile
from pymc_pg.runtime.jit import compile_cached, compile_inline

SIGMOID_CURVATURE_PEAK = math.log(2 + math.sqrt(3))  # where σ‴ = 0


@compile_inline
def _subtract_shift(tile: RowTile) -> None:
    """Replace η by ψ."""
    if len(tile.parameters) > 2 * TILE_SIZE:
        add_scaled(-1.0, tile.parameters[2 * TILE_SIZE :][: tile.row_count], tile.eta)


@compile_cached
def compute_odds(tile: RowTile) -> None:
    """Write the odds of each row's less likely outcome to the weights. Short loops keep their terms in registers."""
    for i in range(tile.row_count):
        tile.weights[i] = exp_negative(abs(tile.eta[i]))


@compile_cached
def evaluate_binomial_rows(tile: RowTile, weight_kind: int) -> float:
    _subtract_shift(tile)
    compute_odds(tile)
    total, successes, failures = 0.0, tile.parameters, tile.parameters[TILE_SIZE:]
    for i in range(tile.row_count):
        total -= (successes[i] + failures[i]) * log_one_plus(tile.weights[i])
    for i in range(tile.row_count):
        logit, success_count, failure_count = tile.eta[i], successes[i], failures[i]
        unlikely_count = failure_count if logit > 0 else success_count
        probability = tile.weights[i] / (1 + tile.weights[i])
        expected_count = (success_count + failure_count) * probability
        total -= unlikely_count * abs(logit)
        tile.score[i] = expected_count - unlikely_count if logit > 0 else unlikely_count - expected_count
        tile.weights[i] = expected_count * (1 - probability)
    return total


@compile_cached
def evaluate_bernoulli_rows(tile: RowTile, weight_kind: int) -> float:
    """With one trial a row, the sum of logarithms is the logarithm of a product, of at most 2^TILE_SIZE."""
    compute_odds(tile)
    total, product = 0.0, 1.0
    for i in range(tile.row_count):
        sign, odds = 2 * tile.parameters[i] - 1, tile.weights[i]
        margin, probability = sign * tile.eta[i], 1 / (1 + odds)
        total += 0.5 * (margin - abs(margin))
        product *= 1 + odds
        tile.score[i] = sign * probability * (odds if margin > 0 else 1.0)
        tile.weights[i] = odds * probability * probability
    return total - math.log(product)


@compile_cached
def draw_logistic_weights(tile: RowTile, logits: Floats, successes: Floats, trials: Floats) -> None:
    """Draw ω into the tile's weights, and write the score κ − ωψ. `trials` may be the tile's score."""
    fill_polya_gamma(tile.weights[: tile.row_count], trials, logits, draw_bits(tile.rng))
    for i in range(tile.row_count):
        tile.score[i] = successes[i] - 0.5 * trials[i] - tile.weights[i] * logits[i]


@compile_cached
def draw_binomial_auxiliary(tile: RowTile, predictor: int) -> None:
    _subtract_shift(tile)
    for i in range(tile.row_count):
        tile.score[i] = tile.parameters[i] + tile.parameters[TILE_SIZE + i]
    draw_logistic_weights(tile, tile.eta, tile.parameters, tile.score)


@dataclass(frozen=True)
class Logistic(Likelihood):
    """f = successes · log σ(ψ) + (trials − successes) · log σ(−ψ), at ψ = η − shift.

    Given ω ~ PG(trials, ψ), f is κψ − ωψ²/2, with κ = successes − trials/2 (Polson, Scott and Windle 2013).
    A negative binomial with mean exp(η) has its count as successes, α as failures, and the shift log α.
    """

    successes: PerRow
    failures: PerRow
    shift: PerRow | None = None
    is_negative_binomial: bool = False  # whether the shift is known to be the logarithm of the failures

    draw_auxiliary = draw_binomial_auxiliary
    has_remainder_bound = True
    is_log_probability = True
    additive_fields = ("successes", "failures")
    route = "logistic, Pólya-Gamma weights"

    def get_row_arrays(self, eta: Floats, values: Floats) -> tuple[Floats, Floats, Floats]:
        """The logit ψ, the successes and the failures of each row."""
        logit = eta[0] if self.shift is None else eta[0] - self.shift.get_values(values)
        return logit, self.successes.get_values(values), self.failures.get_values(values)

    @cached_property
    def evaluate_rows(self) -> Callable[[RowTile, int], float]:
        successes, failures = self.successes.constant, self.failures.constant
        is_constant = successes is not None and failures is not None and self.shift is None
        is_bernoulli = is_constant and bool(((successes + failures == 1) & (successes * failures == 0)).all())  # type: ignore[operator]
        return evaluate_bernoulli_rows if is_bernoulli else evaluate_binomial_rows

    def find_recession_constraints(self, node_values: Floats) -> RecessionConstraints:
        return RecessionConstraints(
            constrain_signs(self.successes.get_values(node_values) > 0, self.failures.get_values(node_values) > 0)
        )

    def get_sigmoid_exponents(self) -> Floats | None:
        if len(self.nodes) or self.shift is not None:
            return None
        exponents = np.array([self.successes.constant, self.failures.constant])
        return exponents if (exponents >= 0).all() else None

    def bound_third_derivative(self, eta: Floats, scales: Floats, radius: float) -> Floats:
        """f‴ = −trials × σ″(ψ)."""
        logit, successes, failures = self.get_row_arrays(eta, NO_FLOATS)
        return (successes + failures) * _bound_sigmoid_curvature(logit, radius * scales[0]) * scales[0] ** 3

    def promote_parameter(self) -> tuple[Likelihood, int] | None:
        nodes = None if self.shift is None else self.shift.nodes
        if not self.is_negative_binomial or self.successes.constant is None or nodes is None:
            return None
        return (NegativeBinomial(self.successes), int(nodes[0])) if len(nodes) and np.ptp(nodes) == 0 else None

    def compute_lower_bound(self, eta: Floats, variance: Floats, values: Floats) -> LowerBound:
        """Jaakkola and Jordan's (2000), which touches f at ψ = ±c, where c² = E[ψ²]."""
        logit, successes, failures = self.get_row_arrays(eta, values)
        trials, magnitude = successes + failures, np.maximum(np.sqrt(logit * logit + variance), 1e-100)
        odds, excess = np.exp(-magnitude), variance / (magnitude + np.abs(logit))  # c − |ψ|, without cancellation
        unlikely_count = np.where(logit > 0, failures, successes)
        value = -(trials * (np.log1p(odds) + excess / 2) + unlikely_count * np.abs(logit)).sum()
        weights, fraction = trials * np.tanh(magnitude / 2) / (2 * magnitude), (logit / magnitude) ** 2
        curvature = (1 - fraction) * weights + fraction * trials * odds / (1 + odds) ** 2
        return LowerBound(float(value), (successes - failures) / 2 - weights * logit, weights, curvature)

    def draw_outcomes(self, eta: Floats, values: Floats, rng: np.random.Generator) -> Ints:
        logit, successes, failures = self.get_row_arrays(eta, values)
        if self.shift is None:
            return rng.binomial((successes + failures).astype(np.int64), expit(logit))
        return draw_negative_binomial(failures, logit, rng)


def _bound_sigmoid_curvature(logit: Floats, distance: Floats) -> Floats:
    """Return the maximum of |σ″| within `distance` of `logit`. It is even, and has one peak on each side of 0."""
    odds = np.exp(-np.clip(SIGMOID_CURVATURE_PEAK, abs(logit) - distance, abs(logit) + distance))
    return odds * (1 - odds) / (1 + odds) ** 3


@compile_cached
def evaluate_negative_binomial_rows(tile: RowTile, weight_kind: int) -> float:
    total = 0.0
    for i in range(tile.row_count):
        count, alpha = tile.parameters[i], math.exp(tile.eta[TILE_SIZE + i])
        logit = tile.eta[i] - tile.eta[TILE_SIZE + i]
        odds = math.exp(-abs(logit))
        softplus, probability = max(logit, 0.0) + math.log1p(odds), (1.0 if logit > 0 else odds) / (1 + odds)
        score, weight = count - (count + alpha) * probability, (count + alpha) * odds / (1 + odds) ** 2
        total += count * logit - (count + alpha) * softplus
        tile.score[i], tile.score[TILE_SIZE + i] = score, -score - alpha * softplus
        tile.weights[i], tile.weights[TILE_SIZE + i] = weight, alpha * probability - weight
        tile.weights[2 * TILE_SIZE + i] = weight + alpha * (softplus - 2 * probability)
    return total


@dataclass(frozen=True)
class NegativeBinomial(Likelihood):
    """f = count × ψ − (count + α) softplus(ψ), with the predictors η and log α, and ψ = η − log α.

    Its weights are always the exact ones, since a sampler holds log α fixed while it solves for the coefficients.
    """

    count: PerRow

    evaluate_rows = evaluate_negative_binomial_rows
    has_remainder_bound = True
    row_cost_ns = 10.0

    def build_contrasts(self, predictor_count: int) -> Floats:
        return np.array([[1.0, -1.0], [0.0, 1.0]])

    def bound_third_derivative(self, eta: Floats, scales: Floats, radius: float) -> Floats:
        """The product rule in ψ and log α, with each factor at its maximum."""
        (logit_scale, alpha_scale), logit = scales, eta[0] - eta[1]
        max_alpha, max_logit = np.exp(eta[1] + radius * alpha_scale), logit + radius * logit_scale
        max_probability = expit(max_logit)
        mixed = 3 * logit_scale * (np.minimum(max_probability, 0.25) * logit_scale + max_probability * alpha_scale)
        pure = _bound_sigmoid_curvature(logit, radius * logit_scale) * logit_scale**3
        return (self.count.get_values(NO_FLOATS) + max_alpha) * pure + max_alpha * alpha_scale * (
            mixed + np.logaddexp(0, max_logit) * alpha_scale**2
        )


@register_matcher(pm.Bernoulli)
def match_bernoulli(tape: TapeBuilder, outcome: Any, p: Any) -> LikelihoodTerm:
    return _match_counts(tape, outcome, np.ones(()), p, "an outcome is neither 0 nor 1")


@register_matcher(pm.Binomial)
def match_binomial(tape: TapeBuilder, successes: Any, trials: Any, p: Any) -> LikelihoodTerm:
    return _match_counts(tape, successes, trials, p, "a count is negative, or there are more successes than trials")


def _match_counts(tape: TapeBuilder, successes: Any, trials: Any, p: Any, problem: str) -> LikelihoodTerm:
    logit = get_linear_predictor(p, Probability, successes, trials)
    shape = np.broadcast_shapes(logit.shape, np.shape(successes), np.shape(trials))
    failures = add(tape, trials, successes, -1)
    checks = [check_nonnegative(tape, count, problem) for count in (successes, failures)]
    log_choose = compute_log_factorial(tape, trials)
    for count in (successes, failures):
        log_choose = add(tape, log_choose, compute_log_factorial(tape, count), -1)
    likelihood = Logistic(build_row_parameter(tape, successes, shape), build_row_parameter(tape, failures, shape))
    return LikelihoodTerm(likelihood, [flatten_form(logit, shape)], [add(tape, log_choose, np.zeros(shape)), *checks])


@register_matcher(pm.NegativeBinomial)
def match_negative_binomial(tape: TapeBuilder, count: Any, alpha: Any, p: Any) -> LikelihoodTerm:
    """The predictor is the log mean, however the model was written: the data fix that, whatever α is."""
    if is_constant(alpha):
        require_valid_data(alpha > 0, "alpha is not positive")
    logit = get_linear_predictor(p, Probability, count, alpha)
    shape = np.broadcast_shapes(logit.shape, np.shape(count), np.shape(alpha))
    check = check_nonnegative(tape, count, "a count is negative")
    log_alpha = compute_logarithm(tape, alpha)
    counts, alphas, shift = (build_row_parameter(tape, value, shape) for value in (count, alpha, log_alpha))
    likelihood = Logistic(counts, alphas, shift, is_negative_binomial=True)
    log_choose = add(tape, compute_log_rising(tape, alpha, count), compute_log_factorial(tape, count), -1)
    return LikelihoodTerm(
        likelihood, [flatten_form(as_form(log_alpha) - logit, shape)], [add(tape, log_choose, np.zeros(shape)), check]
    )


@register_row_matcher
def match_logistic(rows: RowSum) -> None:
    """Take s log σ(ψ) + f log σ(−ψ), with any multiple of ψ that leaves s and f non-negative."""
    for monomial, (logit,), successes in rows.iterate_calls(RowOperation.LOG_SIGMOID):
        (mirrored,) = apply_operation(RowOperation.LOG_SIGMOID, -logit).terms
        failures = rows.nonlinear.get(mirrored, ZERO)
        if not (successes.is_nonnegative and failures.is_nonnegative):
            continue
        del rows.nonlinear[monomial]
        rows.nonlinear.pop(mirrored, None)
        excess = rows.absorb_multiple(logit, partial(_is_transferable, successes, failures))
        successes, failures = successes + excess, failures - excess
        shift = _find_shift(logit, successes + failures)
        parameters = [successes, failures, shift] if shift.terms else [successes, failures]
        rows.add_match(Logistic(*map(rows.build_parameter, parameters)), logit + shift)  # type: ignore[arg-type]


def _is_transferable(successes: Expression, failures: Expression, excess: Expression) -> bool:
    return (successes + excess).is_nonnegative and (failures - excess).is_nonnegative


def _find_shift(logit: Expression, trials: Expression) -> Expression:
    """Return minus the part of the logit that moves with the trials, such as log α in a negative binomial."""
    leaves = list_parameter_leaves(trials)
    offsets = (Expression({monomial: weight}) for monomial, weight in split_offset(logit)[1].terms.items())
    return -sum((offset for offset in offsets if not leaves.isdisjoint(list_parameter_leaves(offset))), ZERO)
