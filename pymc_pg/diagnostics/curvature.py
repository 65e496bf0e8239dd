"""The curvature that the outcomes give to the coefficients, at one θ."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from pymc_pg.diagnostics.recession import has_outcomes
from pymc_pg.latent.mode import find_mode
from pymc_pg.latent.model import LatentGaussianModel, Position
from pymc_pg.latent.partition import partition_coefficients
from pymc_pg.numerics.arrays import Floats, Matrix


class Curvature(NamedTuple):
    """G + RᵀR in u, as in `GaussianLikelihood`. For a wide design RᵀR is too large to form."""

    gram: Matrix
    weighted_rows: Floats

    def evaluate_along(self, direction: Floats) -> float:
        return max(0.0, float(direction @ (self.gram @ direction) + np.sum((self.weighted_rows @ direction) ** 2)))

    def project_onto(self, basis: Matrix) -> Floats:
        """The dense matrix, in the coordinates of `basis`."""
        weighted_rows = self.weighted_rows @ basis
        return (basis.T @ self.gram @ basis).toarray() + weighted_rows.T @ weighted_rows


def compute_curvature_at_zero(model: LatentGaussianModel, node_values: Floats) -> Curvature:
    """The curvature where η is 0. It is the Gram matrix of the design, in which a row counts once for each trial."""
    etas = [np.zeros((len(chunk.designs), chunk.designs[0].row_count)) for chunk in model.row_pass.chunks]
    return _compute_curvature(model, node_values, etas)


def compute_curvature_at_mode(model: LatentGaussianModel, start: Position) -> Curvature:
    """The curvature at the mode given θ, or as near to it as Newton's method comes."""
    mode = find_mode(
        model, partition_coefficients(model, np.arange(model.size)), start, tolerance=1e-4, max_iterations=50
    ).position
    return _compute_curvature(model, mode.node_values, mode.get_etas(model))


def _compute_curvature(model: LatentGaussianModel, node_values: Floats, etas: Sequence[Floats]) -> Curvature:
    row_pass, size = model.row_pass, model.row_pass.column_count
    weights = [
        curvature * has_outcomes(chunk)
        for chunk, curvature in zip(row_pass.chunks, row_pass.compute_curvature(etas, node_values), strict=True)
    ]
    gaussian = row_pass.expand_likelihood(np.zeros(size), np.zeros(size), weights)
    gram = sparse.csr_array((gaussian.gram, gaussian.indices, gaussian.indptr), (size, size))
    return Curvature(gram, gaussian.root)
