"""The normalizing constants that PyMC's log density lacks. The evidence needs them, and the posterior does not."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pymc as pm
from pymc.logprob.transforms import ChainedTransform, Transform
from pytensor.graph.basic import Variable
from pytensor.tensor.random.op import RandomVariable
from scipy import sparse
from scipy.sparse.csgraph import connected_components, laplacian

from pymc_pg.diagnostics.identifiability import factorize_gram
from pymc_pg.diagnostics.priors import CUSTOM, FLAT, list_distributions
from pymc_pg.frontend.distributions import is_default_transform
from pymc_pg.frontend.lowered_model import LoweredModel
from pymc_pg.frontend.model_graph import ModelGraph
from pymc_pg.numerics.arrays import Floats

MAX_CDF_INCREMENT = 2**-10  # between adjacent points of the grid that integrates over an ordered variable
MAX_ORDERED_SIZE = 100
MAX_RELATIVE_ERROR = 1e-3
MIN_PROBABILITY = 1e-10  # a smaller difference of two CDFs has too few digits

_ELEMENTWISE_TRANSFORMS = {"log", "logodds", "interval", "log_exp_m1"}
# The prefix of the name of the transform that maps onto each constrained support.
_SUPPORT_TRANSFORMS = {
    "Dirichlet": "simplex",
    "StickBreakingWeights": "simplex",
    "ZeroSumNormal": "zerosum",
    "LKJCorr": "cholesky",
    "_LKJCholeskyCov": "cholesky",
    "Wishart": "cholesky",
}


class _UnknownConstantError(Exception):
    """The message completes the sentence "The evidence is undefined: the density of 'x' ..."."""


def compute_evidence_offset(graph: ModelGraph, lowered: LoweredModel | None = None) -> tuple[float, str | None]:
    """Return what to add to the log integral of `model.logp` to get the log evidence, or NaN and the reason.

    `lowered` is the same model, if the step accepts it. Without it, no Potential is recognized as a likelihood.
    """
    model, normalizer = graph.model, _Normalizer(graph)
    offset, reasons = 0.0, []
    for rv in model.basic_RVs:
        try:
            offset -= normalizer.compute_log_mass(rv)
        except _UnknownConstantError as error:
            reasons.append(f"the density of {rv.name!r} {error}")
    for potential in model.potentials:
        if graph.list_free_ancestors([potential]) and not (lowered and _is_logistic_likelihood(lowered, potential)):
            reasons.append(
                f"the Potential {potential.name!r} may change the mass of the prior (if it is a normalized "
                "likelihood, write it as an observed pm.CustomDist)"
            )
    return (math.nan, f"The evidence is undefined: {'; '.join(reasons)}.") if reasons else (offset, None)


class _Normalizer:
    """Integrates the terms of one model's log density."""

    def __init__(self, graph: ModelGraph) -> None:
        self.graph, self.model = graph, graph.model
        self.named = set(self.model.basic_RVs)
        self.evaluate = graph.build_evaluator(graph.initial_point)

    def compute_log_mass(self, rv: Variable) -> float:
        """Return the log of the integral of the density of `rv` over its value variable."""
        names, is_free = list_distributions(rv, self.named), rv in self.model.free_RVs
        if not FLAT.isdisjoint(names):
            raise _UnknownConstantError("is improper")
        if is_free and not {CUSTOM, "Censored"}.isdisjoint(names):
            raise _UnknownConstantError("is not known to integrate to 1")
        transform = self.model.rvs_to_transforms[rv]
        if not {"CAR", "ICAR"}.isdisjoint(names):
            if transform is not None or not isinstance(rv.owner.op, pm.CAR.rv_type | pm.ICAR.rv_type):
                raise _UnknownConstantError("contains a CAR or an ICAR, whose normalizing constant PyMC omits")
            return self._integrate_car(rv) if names[0] == "CAR" else self._integrate_icar(rv)
        if transform is None:
            return 0.0
        if any(transform.name.startswith(_SUPPORT_TRANSFORMS[name]) for name in names if name in _SUPPORT_TRANSFORMS):
            if names[0] == "_LKJCholeskyCov":
                _, size, _, sd_dist = rv.owner.inputs
                self._require_positive(sd_dist, size)
            return 0.0
        return self._integrate_restriction(rv, transform)

    def _integrate_car(self, rv: Variable) -> float:
        _, adjacency, alpha, tau, _ = rv.owner.op.dist_params(rv.owner)
        if np.size(self.evaluate(alpha)) > 1 or np.size(self.evaluate(tau)) > 1:
            raise _UnknownConstantError("is a CAR with several values of alpha or tau, which PyMC does not normalize")
        degrees = np.ravel(self._evaluate_constant(adjacency, "an adjacency matrix").sum(axis=-1))
        return np.size(self.evaluate(rv)) * float(np.mean(np.log(2 * np.pi / degrees))) / 2

    def _integrate_icar(self, rv: Variable) -> float:
        adjacency, sigma, _ = rv.owner.op.dist_params(rv.owner)
        graph = sparse.csr_array(np.squeeze(self.evaluate(adjacency)).astype(float))
        if connected_components(graph, return_labels=False) > 1 or rv.ndim > 1:
            raise _UnknownConstantError("is improper, because its graph is not connected")
        scale = self._evaluate_constant(sigma, "a sigma").item()
        node_count = graph.shape[0]
        # By Kirchhoff's theorem, the nonzero eigenvalues multiply to `node_count` times this minor.
        log_minor = np.log(factorize_gram(sparse.csr_array(laplacian(graph))[1:, 1:], shift=0).U.diagonal()).sum()
        return float((node_count - 1) * math.log(2 * math.pi * scale**2) - log_minor) / 2 - math.log(node_count)

    def _evaluate_constant(self, parameter: Variable, description: str) -> Floats:
        if dependencies := self.graph.list_free_ancestors([parameter]):
            raise _UnknownConstantError(
                f"has {description} that depends on {dependencies[0].name!r}, and so does its omitted normalizing "
                "constant"
            )
        return self.evaluate(parameter)

    def _require_positive(self, sd_dist: Variable, size: Variable) -> None:
        negative = np.full(self.evaluate(size), -1e-6)
        if np.isfinite(self.evaluate(pm.logp(sd_dist, negative, warn_rvs=False))).any():
            raise _UnknownConstantError("has an sd_dist with mass below 0")

    def _integrate_restriction(self, rv: Variable, transform: Transform) -> float:
        """Return the log probability that `rv` lies in the image of `transform`."""
        steps = list(transform.transform_list) if isinstance(transform, ChainedTransform) else [transform]
        ordering = steps.pop() if steps[-1].name == "ordered" else None
        unknown = _UnknownConstantError(f"is restricted by the {transform.name} transform to a set of unknown mass")
        if any(step.name not in _ELEMENTWISE_TRANSFORMS for step in steps):
            raise unknown
        if ordering is None and is_default_transform(rv, transform):
            return 0.0

        starts = (0.0 if ordering is not None and ordering.positive else -np.inf, np.inf)
        ends = [self._apply_backward(rv, steps, start) for start in starts]
        lower, upper = np.minimum(*ends), np.maximum(*ends)
        is_truncated = self._has_density_beyond(rv, lower, -1) or self._has_density_beyond(rv, upper, 1)
        if ordering is None and not is_truncated:
            return 0.0
        if getattr(rv.owner.op, "ndim_supp", None) != 0:
            raise unknown
        if ordering is not None:
            if (lower != lower[..., :1]).any() or (upper != upper[..., :1]).any():
                raise unknown
            if not is_truncated and self._is_exchangeable(rv):
                return -math.lgamma(lower.shape[-1] + 1) * lower[..., 0].size
        if self.graph.list_free_ancestors(rv.owner.inputs) or (ordering is not None and lower.size > MAX_ORDERED_SIZE):
            raise unknown
        try:
            if ordering is None:
                probabilities = np.diff(self._compute_cdf(rv, np.stack([lower, upper])), axis=0)
            else:
                is_ascending = ordering.ascending == bool((ends[0] < ends[1]).all())
                probabilities = self._compute_order_probability(rv, lower, upper, is_ascending)
        except NotImplementedError:  # the distribution has no CDF
            raise unknown from None
        if not (probabilities > MIN_PROBABILITY).all():
            raise unknown
        return float(np.log(probabilities).sum())

    def _apply_backward(self, rv: Variable, steps: Sequence[Transform], start: float) -> Floats:
        value = self.model.rvs_to_values[rv]
        constrained = value
        for step in reversed(steps):
            constrained = step.backward(constrained, *rv.owner.inputs)
        point = {**self.graph.initial_point, value.name: np.full(self.graph.get_initial_value(rv).shape, start)}
        return self.graph.build_evaluator(point)(constrained)

    @cached_property
    def _untransformed_graph(self) -> ModelGraph:
        return ModelGraph(self.model, self.model.free_RVs, keep_centered=True)

    def _has_density_beyond(self, rv: Variable, bound: Floats, sign: int) -> bool:
        """Return whether the density of `rv` is positive just below (`sign` = −1) or above (1) a finite `bound`."""
        is_finite = np.isfinite(bound)
        if not is_finite.any():
            return False
        point = {self.model.rvs_to_values[free].name: self.evaluate(free) for free in self.model.free_RVs}
        name = self.model.rvs_to_values[rv].name
        point[name] = np.where(is_finite, bound, point[name])
        point[name] += is_finite * sign * 1e-6 * np.maximum(abs(point[name]), 1e-6)
        return bool(
            (
                np.isfinite(self._untransformed_graph.build_evaluator(point)(self._untransformed_graph.terms[rv]))
                & is_finite
            ).any()
        )

    def _is_exchangeable(self, rv: Variable) -> bool:
        """Return whether the elements of `rv` along its last axis have the same parameters."""
        if not isinstance(rv.owner.op, RandomVariable):
            return False
        for parameter in rv.owner.op.dist_params(rv.owner):
            values = np.atleast_1d(self.evaluate(parameter))
            if values.shape[-1] > 1 and (
                self.graph.list_free_ancestors([parameter]) or (values != values[..., :1]).any()
            ):
                return False
        return True

    def _compute_cdf(self, rv: Variable, points: Floats) -> Floats:
        return np.exp(self.evaluate(pm.logcdf(rv, points.clip(-1e300, 1e300), warn_rvs=False)))

    def _compute_order_probability(self, rv: Variable, lower: Floats, upper: Floats, is_ascending: bool) -> Floats:
        """Return the probability that independent elements are in order and within bounds, or NaN if it is inexact."""
        powers = 10.0 ** np.arange(-300, 301, 3)
        grid = np.unique(np.concatenate([-powers, powers, np.clip([lower, upper], -1e300, 1e300).ravel()]))
        for _ in range(20):
            cdf = self._compute_cdf(rv, np.clip(grid.reshape(-1, *[1] * lower.ndim), lower, upper))
            increments = np.diff(cdf, axis=0).reshape(len(grid) - 1, -1).max(axis=1)
            if not len(wide := np.flatnonzero(increments > MAX_CDF_INCREMENT)):
                break
            grid = np.union1d(grid, np.linspace(grid[wide], grid[wide + 1], 9))
        cdf = cdf if is_ascending else cdf[..., ::-1]
        fine, coarse = _integrate_ordered(cdf), _integrate_ordered(np.concatenate([cdf[:-1:2], cdf[-1:]]))
        return np.where(abs(fine - coarse) < MAX_RELATIVE_ERROR * fine, fine, np.nan)


def _integrate_ordered(cdf: Floats) -> Floats:
    """Return P(x₁ < x₂ < …) by the trapezoidal rule, given the CDFs with the axes (grid point, ..., element)."""
    cumulative = np.ones(cdf.shape[:-1])
    for increments in np.moveaxis(np.diff(cdf, axis=0), -1, 0):
        cumulative = np.cumulative_sum(
            increments * (cumulative[1:] + cumulative[:-1]) / 2, axis=0, include_initial=True
        )
    return cumulative[-1]


def _is_logistic_likelihood(lowered: LoweredModel, potential: Variable) -> bool:
    """Return whether `potential` equals a constant plus the log likelihood of the logistic rows found in it."""
    chunks = [chunk for chunk in lowered.latent.row_pass.chunks if chunk.name == potential.name]
    if not (chunks and all(chunk.likelihood.is_log_probability for chunk in chunks)):
        return False
    rng, graph, residuals = np.random.default_rng(0), lowered.graph, []
    for _ in range(2):
        point = {
            name: value + 0.1 * rng.normal(size=value.shape) if value.dtype.kind == "f" else value
            for name, value in graph.initial_point.items()
        }
        position, total = lowered.build_position(point), 0.0
        for chunk in chunks:
            eta = chunk.compute_predictor(position.get_u(lowered.latent))
            total += chunk.likelihood.compute_log_density(eta, position.node_values, np.empty_like(eta))
        residuals.append(np.sum(graph.build_evaluator(point)(potential)) - total)
    return bool(abs(residuals[0] - residuals[1]) < 1e-6 + 1e-9 * abs(total))
