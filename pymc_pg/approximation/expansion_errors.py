"""Estimates of what a Gaussian with matched moments omits, by which a large fit can do without an exact run."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pymc_pg.approximation.gaussian import ExpansionErrors
from pymc_pg.approximation.solver import LatentFactor, sum_scores
from pymc_pg.latent.model import Position
from pymc_pg.numerics.arrays import Floats

MIN_WEIGHT = 1e-100
PAIR_COUNT = 2  # of the draws that estimate the joint skewness


class RowTerms(NamedTuple):
    """For each row of a chunk with one predictor."""

    variances: Floats  # of η
    weights: Floats  # −f″
    weight_changes: Floats  # that the next update would make
    third_derivatives: Floats


def estimate_expansion_errors(
    factor: LatentFactor, rows: Sequence[RowTerms], skewness_term: float, mean_error: float, log_mass_error: float
) -> ExpansionErrors:
    """Add the errors that are too expensive to estimate at every θ, given the `skewness_term` that the fit used."""
    log_mass_error += abs(_sample_skewness_term(factor, rows) - skewness_term)
    joined = RowTerms(*np.abs(np.hstack(rows)))
    skewness = _bound_row_sum(joined, joined.third_derivatives * np.sqrt(joined.variances))
    return ExpansionErrors(skewness, mean_error, _bound_row_sum(joined, joined.weight_changes) / 2, log_mass_error)


def _bound_row_sum(rows: RowTerms, factors: Floats) -> float:
    """Return the maximum of Σ `factors` c², where c is the covariance of any standardized marginal with a row's η.

    Since c² ≤ Var η and Σ weight c² ≤ 1, that is a fractional knapsack problem. Tiny weights count, if they are many.
    To first order, Σ f‴ c³ is the marginal's skewness, and Σ weight change × c² the relative change of its precision.
    """
    order = np.argsort(-factors / np.maximum(rows.weights, MIN_WEIGHT))
    leverages, totals = (np.cumsum(np.append(0, (terms * rows.variances)[order])) for terms in (rows.weights, factors))
    return float(np.interp(1.0, leverages, totals))


def _sample_skewness_term(factor: LatentFactor, rows: Sequence[RowTerms]) -> float:
    """Return an unbiased estimate of Σ f‴ᵢ f‴ⱼ Cov(ηᵢ, ηⱼ)³ / 12, over all pairs of distinct rows.

    The fit sums only over the rows of each single effect, which is too little for random slopes and dependent priors.
    Two independent draws supply two factors of the covariance, and a solve the third.
    """
    model, estimates = factor.model, []
    noise = np.random.default_rng(0).standard_normal((PAIR_COUNT, 2, model.size))
    offsets = Position(factor.node_values, np.zeros(model.size + 1)).get_etas(model)
    for pair in noise:
        first, second = (
            Position(factor.node_values, np.append(x, 0.0)).get_etas(model) for x in factor.solve_upper(pair)
        )
        chunks = zip(rows, first, second, offsets, strict=True)
        scores = [terms.third_derivatives * (left - offset) * (right - offset) for terms, left, right, offset in chunks]
        own_rows = math.fsum(score[0] ** 2 @ terms.variances for score, terms in zip(scores, rows, strict=True))
        step = factor.compute_step(factor.node_values, np.zeros(model.size + 1), sum_scores(model.row_pass, scores))
        estimates.append((step.squared_decrement - own_rows) / 12)
    return float(np.mean(estimates))
