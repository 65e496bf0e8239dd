"""How fast the posterior falls as scales go to zero or to infinity.

Along a ray t of their logarithms, each entry of Q and Λ comes to grow as exp(degree × t). The integral over the
coefficients then grows as exp(rate × t), with a rate that follows from counting dimensions. For the scale of J
group effects under a flat prior, it gives the condition that J, less the groups whose outcomes are all alike
and the flat directions that they absorb, is at least 2.
"""

import numpy as np
from scipy import sparse

from pymc_pg.diagnostics.identifiability import compute_gram, find_gram_null_space, find_null_space, multiply_sparse
from pymc_pg.diagnostics.recession import (
    build_constraints,
    compute_row_curvature,
    evaluate_loading,
    stack_scale_mixture_rows,
)
from pymc_pg.diagnostics.separation import RecessionCone
from pymc_pg.latent.model import LatentGaussianModel
from pymc_pg.numerics.arrays import Bools, Floats, Matrix

DISTANCES = (20, 21, 22)  # along the ray
RATE_TOLERANCE = 1e-4


def compute_growth_rate(model: LatentGaussianModel, node_values: Floats, ray: Floats) -> float:
    """The rate along a direction of the tape's inputs. The mass is finite if it is negative; NaN if it is unknown."""
    size, precision, loading = model.size, model.precision, model.loading
    far_values = evaluate_ray(model, node_values, ray)
    degrees, rows, columns = compute_degrees(far_values), precision.rows, precision.columns
    # Rescale each coefficient so that its loading is constant. Then only the prior changes.
    growth = np.zeros(size + 1)
    loading_degrees = degrees[loading.nodes]
    loading_degrees[(loading.columns == size) & (loading_degrees < 0)] = 0  # an offset that vanishes
    growth[loading.columns] = loading_degrees
    shapes = np.concatenate([np.zeros(0, int), *(chunk.likelihood.nodes for chunk in model.row_pass.chunks)])
    if (growth[loading.columns] != loading_degrees).any() or degrees[shapes].any():
        return np.nan
    if growth[size]:
        return -np.inf if _has_residual(model, node_values) else np.nan
    degrees = degrees[precision.nodes] - growth[rows] - growth[columns]
    terms = precision.entries["weight"] * far_values[:, precision.nodes]
    is_corner = (rows == size) & (columns == size) & ~(degrees > 0)
    slopes = np.diff(-terms[:, is_corner].sum(axis=1) / 2)
    degrees[is_corner] = 0
    positive_degrees, negative_degrees = np.unique(degrees[degrees > 0]), np.unique(degrees[degrees < 0])
    if (
        np.isnan(degrees).any()
        or len(positive_degrees) > 1
        or len(negative_degrees) > 1
        or not slopes[1] <= slopes[0] + RATE_TOLERANCE
    ):
        return np.nan

    def select_terms(is_selected: Bools) -> Matrix:
        return sparse.csr_array(
            (terms[0, is_selected], (rows[is_selected], columns[is_selected])), (size + 1, size + 1)
        )

    rate = slopes[1] - growth.sum()
    if len(positive_degrees):
        growing_terms = select_terms(degrees > 0)
        if (growing_terms.diagonal() < 0).any():
            return np.nan
        if _compute_rank(growing_terms) > (constrained_count := _compute_rank(growing_terms[:size, :size])):
            return -np.inf  # no x satisfies the tightening terms, so they fall faster than any exponential
        rate -= positive_degrees[0] * constrained_count / 2
    if len(negative_degrees):
        rate -= (
            negative_degrees[0]
            * _count_unbounded_directions(model, far_values[0], select_terms(degrees >= 0)[:size, :size])
            / 2
        )
    return float(rate)


def evaluate_ray(model: LatentGaussianModel, node_values: Floats, ray: Floats) -> Floats:
    """Return the values of the tape's nodes at each of `DISTANCES` along a direction of its inputs."""
    return np.array(
        [model.tape.evaluate_nodes(node_values[model.tape.inputs] + distance * ray) for distance in DISTANCES]
    )


def compute_degrees(far_values: Floats) -> Floats:
    """For each node, the rate at which it grows; NaN if that is not constant."""
    with np.errstate(all="ignore"):
        first, second = np.log(far_values[1] / far_values[0]), np.log(far_values[2] / far_values[1])
        # The tolerance is relative, or a slow linear growth would pass for an exponential one.
        degrees = np.where(abs(first - second) < RATE_TOLERANCE * abs(second), second.round(3), np.nan)
        degrees[(abs(first) < RATE_TOLERANCE) & (abs(second) < RATE_TOLERANCE)] = 0
    return np.where((far_values[0] == far_values[1]) & (far_values[1] == far_values[2]), 0, degrees)


def _has_residual(model: LatentGaussianModel, node_values: Floats) -> bool:
    """Return whether no x cancels the offsets of the rows that are bounded in both tails."""
    rows = stack_scale_mixture_rows(model)
    gram = compute_gram(rows @ model.loading.evaluate_matrix(node_values, model.size + 1))
    return _compute_rank(gram) > _compute_rank(gram[: model.size, : model.size])


def _compute_rank(gram: Matrix) -> int:
    return gram.shape[0] - find_gram_null_space(gram).shape[1]


def _count_unbounded_directions(model: LatentGaussianModel, node_values: Floats, curvature: Matrix) -> int:
    """The dimension of the cone of directions that neither `curvature` nor any row bounds."""
    curvature = curvature + compute_row_curvature(model, node_values)
    if not (flat := find_gram_null_space(curvature)).shape[1]:
        return 0
    rows = build_constraints(model, node_values, multiply_sparse(evaluate_loading(model, node_values), flat))
    return find_null_space(rows[np.flatnonzero(~RecessionCone(rows).separated)]).shape[1]
