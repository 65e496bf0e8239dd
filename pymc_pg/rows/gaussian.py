"""A Gaussian likelihood for u = Λx. Once it is formed, solves and updates of θ do not read the rows."""

import numpy as np

from pymc_pg.linalg.dense import add_combination, add_scaled, multiply_rows
from pymc_pg.runtime.abi import Floats, Indices, Struct
from pymc_pg.runtime.jit import compile_cached


class GaussianLikelihood(Struct):
    """scoreᵀd − dᵀ(G + RᵀWR)d / 2, in d = u − center. Expanding about a nearby point avoids cancellation.

    G is the sparse Gram matrix, with both triangles. R holds the rows of any design that is too wide for its Gram
    matrix to be worth forming, and W their weights. Usually it has no rows.
    """

    indptr: Indices
    indices: Indices
    gram: Floats
    wide_rows: Floats
    wide_weights: Floats
    center: Floats
    score: Floats

    @property
    def root(self) -> Floats:
        """√W R."""
        return np.sqrt(self.wide_weights)[:, None] * self.wide_rows

    def allocate_work(self) -> Floats:
        """Return the `work` array of `evaluate_gaussian`."""
        return np.empty(len(self.center) + len(self.wide_weights))

    def compute_value_and_score(self, u: Floats) -> tuple[float, Floats]:
        """Return the value and the gradient at u."""
        gradient = np.empty(len(u))
        return evaluate_gaussian(self, u, gradient, self.allocate_work()), gradient

    def scale_sums(self, factor: float) -> GaussianLikelihood:
        """Return a copy with each array that `add_gaussian` sums multiplied by `factor`."""
        names = ("gram", "wide_weights", "center", "score")
        return self.replace(**{name: factor * getattr(self, name) for name in names})


@compile_cached
def evaluate_gaussian(likelihood: GaussianLikelihood, u: Floats, gradient: Floats, work: Floats) -> float:
    """Return the value at u, and write the gradient."""
    indptr, size, value = likelihood.indptr, len(u), 0.0
    step, projected = work[:size], work[size:]
    for i in range(size):
        step[i] = u[i] - likelihood.center[i]
    for i in range(size):
        gram, indices, product = likelihood.gram[indptr[i] : indptr[i + 1]], likelihood.indices[indptr[i] :], 0.0
        if len(gram) == size:
            for k in range(size):
                product += gram[k] * step[k]
        else:
            for k in range(len(gram)):
                product += gram[k] * step[indices[k]]
        gradient[i] = likelihood.score[i] - product
        value += step[i] * (likelihood.score[i] - 0.5 * product)
    multiply_rows(likelihood.wide_rows, size, step, projected)
    for i in range(len(projected)):
        value -= 0.5 * likelihood.wide_weights[i] * projected[i] * projected[i]
        projected[i] *= -likelihood.wide_weights[i]
    add_combination(likelihood.wide_rows, size, projected, gradient)
    return value


@compile_cached
def add_gaussian(source: GaussianLikelihood, out: GaussianLikelihood) -> None:
    """Add the curvature, the center and the score of `source` to those of `out`."""
    add_scaled(1.0, source.gram, out.gram)
    add_scaled(1.0, source.wide_weights, out.wide_weights)
    add_scaled(1.0, source.center, out.center)
    add_scaled(1.0, source.score, out.score)
