"""The evidence by bridge sampling (Meng and Wong 1996), between exact draws and a Gaussian fitted to earlier ones."""

import math

import numpy as np
from scipy.linalg import solve_triangular
from scipy.optimize import brentq
from scipy.special import expit

from pymc_pg.approximation.batches import compute_input_densities
from pymc_pg.fitting.reference_run import CHAIN_COUNT, ReferenceRun
from pymc_pg.latent.schur import factorize_dense
from pymc_pg.numerics.arrays import Floats
from pymc_pg.results.convergence import compute_ess_and_r_hat

MAX_BRIDGE_DIMENSION = 150  # the error of a fitted covariance grows with its square
MIN_LENGTH = 400  # of each chain
MIN_DRAWS_PER_DIMENSION = 10
MAX_REDUCIBLE_ERROR = 0.3  # of the log evidence, beyond which longer chains would not make it accurate


def estimate_by_bridge(run: ReferenceRun, target_error: float, rng: np.random.Generator) -> tuple[float, float]:
    """Return the log evidence and its standard error, after extending `run` to reach `target_error` if possible."""
    min_length = max(MIN_LENGTH, MIN_DRAWS_PER_DIMENSION * (run.model.size + run.inputs.shape[2]))
    while run.length < min_length and run.is_within_budget:
        run.double_length()
    while True:
        estimate, error = _estimate_from_halves(run, rng)
        if not (target_error < error < MAX_REDUCIBLE_ERROR and run.is_within_budget):
            return estimate + run.lowered.log_jacobian, error
        run.double_length()


@np.errstate(all="ignore")
def _estimate_from_halves(run: ReferenceRun, rng: np.random.Generator) -> tuple[float, float]:
    """Fit the Gaussian to the first half of each chain, and use the second half."""
    fitted, exact = (np.concatenate(half) for half in np.split(np.dstack([run.coefficients, run.inputs]), 2, axis=1))
    mean, size = fitted.mean(axis=0), run.model.size
    if (root := factorize_dense((fitted - mean).T @ (fitted - mean) / len(fitted))) is None:
        return math.nan, math.inf

    def compute_log_ratios(points: Floats) -> Floats:
        whitened = solve_triangular(root, (points - mean).T, lower=True)
        log_proposals = -np.square(whitened).sum(axis=0) / 2 - np.log(math.sqrt(2 * math.pi) * root.diagonal()).sum()
        log_densities = compute_input_densities(run.model, points[:, size:], points[:, :size])
        return np.where(np.isfinite(log_densities), log_densities - log_proposals, -math.inf)

    exact_ratios, proposed_ratios = map(compute_log_ratios, (exact, mean + rng.normal(size=exact.shape) @ root.T))
    if not np.isfinite(exact_ratios).all():
        return math.nan, math.inf

    def compute_imbalance(log_evidence: float) -> float:
        return expit(proposed_ratios - log_evidence).mean() - expit(log_evidence - exact_ratios).mean()

    if not compute_imbalance(lowest := exact_ratios.min() - 50) > 0:
        return math.nan, math.inf
    estimate = brentq(compute_imbalance, lowest, max(exact_ratios.max(), proposed_ratios.max()) + 50)
    # The error is that of a ratio of two means (Frühwirth-Schnatter 2004).
    numerators, denominators = expit(proposed_ratios - estimate), expit(estimate - exact_ratios)
    effective_count = min(len(exact), compute_ess_and_r_hat(denominators.reshape(CHAIN_COUNT, -1, 1))[0][0])
    variance = numerators.var() / len(numerators) + denominators.var() / effective_count
    return estimate, float(np.sqrt(variance) / numerators.mean())
