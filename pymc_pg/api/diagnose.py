"""Find separation, and the collinear and unidentified directions of a model."""

import math
from dataclasses import replace
from functools import cached_property
from itertools import compress

import numpy as np
import pymc as pm

from pymc_pg.diagnostics.curvature import Curvature, compute_curvature_at_mode, compute_curvature_at_zero
from pymc_pg.diagnostics.directions import Elements, perturb_initial_point
from pymc_pg.diagnostics.identifiability import (
    RELATIVE_TOLERANCE,
    find_column_maxima,
    find_null_space,
    find_weak_directions,
    multiply_sparse,
)
from pymc_pg.diagnostics.propriety import check_proper
from pymc_pg.diagnostics.recession import build_constraints, compute_prior_curvature, evaluate_loading, has_outcomes
from pymc_pg.diagnostics.report import Diagnosis, Direction, Separation
from pymc_pg.diagnostics.scope import find_fixed_effect_subspace
from pymc_pg.diagnostics.separation import RecessionCone
from pymc_pg.errors import ImproperPosteriorError
from pymc_pg.frontend.analysis import lower_model
from pymc_pg.frontend.bambi_adapter import ModelLike, resolve_model
from pymc_pg.frontend.lowered_model import LoweredModel
from pymc_pg.likelihoods.normal import NormalRows
from pymc_pg.numerics.arrays import Floats, Matrix
from pymc_pg.rows.likelihood import PerRow
from pymc_pg.rows.row_pass import RowPass

MAX_SIGN_TEST_COST = 15_000  # signs tried times coefficients: each sign takes a linear program
MAX_DIRECTIONS = 100
MAX_MAGNITUDE = 1e150  # of a predictor
MAX_DENSE_SIZE = 1500  # coefficients in an eigendecomposition
MIN_STEP_FRACTION = 0.1  # of the largest step in a collinear direction, with columns of equal length


def diagnose(model: ModelLike | None = None) -> Diagnosis:
    """Report what the outcomes alone cannot determine, and how much the prior contributes instead.

    Separation is decided by linear programming (Konis 2007), and collinearity by condition indices (Belsley,
    Kuh and Welsch 1980). Neither depends on the units of the predictors. Group effects are held at their prior
    mean: a group whose outcomes are all alike is ordinary in a hierarchical model.

    Parameters
    ----------
    model : pymc.Model or bambi.Model, optional
        By default, the model of the enclosing `with` block.

    Returns
    -------
    Diagnosis
        It prints as a report. An improper posterior is reported, not raised.

    Raises
    ------
    UnsupportedModelError
        If `PolyaGammaGibbs` refuses the model.
    ValueError
        If the data are invalid, or a predictor's magnitude is above 1e150 or below 1e-150.

    Examples
    --------
    >>> report = pg.diagnose(model)
    >>> report.separation, report.infinite
    ('quasi-complete', {'beta[smoker]': 1})
    """
    pymc_model = resolve_model(model)
    lowered = lower_model(pymc_model, keep_centered=True, for_diagnostics=True, can_call_out=True)
    if not lowered.coefficients:
        note = "No variable enters a likelihood linearly, so there are no coefficients to examine."
        return Diagnosis("none", None, [], [], [], [], _explain_impropriety(pymc_model), [note])
    return _IdentifiabilityAnalysis(_replace_heavy_tailed_outcomes(lowered)).build_diagnosis()


def _replace_heavy_tailed_outcomes(lowered: LoweredModel) -> LoweredModel:
    """Make Student and Laplace outcomes normal ones of the same scale, so that they count as data and not as prior."""
    row_pass, observed_names = lowered.latent.row_pass, {rv.name for rv in lowered.graph.model.observed_RVs}
    names = observed_names.intersection(chunk.name for chunk in row_pass.chunks if not has_outcomes(chunk))
    if not names:
        return lowered
    chunks = [
        replace(chunk, likelihood=NormalRows(PerRow(np.ones(chunk.designs[0].row_count))))
        if chunk.name in names and not has_outcomes(chunk)
        else chunk
        for chunk in row_pass.chunks
    ]
    row_pass = RowPass(chunks, row_pass.column_count, row_pass.wide_designs)
    return replace(lowered, latent=replace(lowered.latent, row_pass=row_pass))


class _IdentifiabilityAnalysis:
    """Directions here are in the coordinates of the subspace's basis."""

    def __init__(self, lowered: LoweredModel) -> None:
        self.lowered, self.position = lowered, perturb_initial_point(lowered)
        self.elements = Elements(lowered, self.position.node_values)
        self.prior = compute_prior_curvature(lowered.latent, self.position.node_values)
        self.subspace = find_fixed_effect_subspace(lowered, self.position.node_values, self.prior)
        self.loading = multiply_sparse(evaluate_loading(lowered.latent, self.position.node_values), self.subspace.basis)
        self.notes: list[str] = []

    def build_diagnosis(self) -> Diagnosis:
        rows = build_constraints(self.lowered.latent, self.position.node_values, self.loading, include_weak=True)
        self._check_magnitudes(rows)
        cone, null = RecessionCone(rows), find_null_space(rows).tocsc()
        separation: Separation = "none"
        separating, either_sign = None, []
        if cone.separated.any():
            separation = "complete" if cone.separated.all() else "quasi-complete"
            separating = self._describe_direction(cone.find_direction(), None)
            either_sign = self._find_reversible_signs(cone, separating)
        shown = range(min(null.shape[1], MAX_DIRECTIONS))
        unidentified = [self._describe_direction(null[:, [k]].toarray().ravel(), math.inf) for k in shown]
        if null.shape[1] > MAX_DIRECTIONS:
            self.notes.append(f"There are {null.shape[1]:,} unidentified directions in all.")
        collinear = self._find_collinear_directions(null.shape[1])
        self._record_omissions()
        groups, improper = self.subspace.group_effects, _explain_impropriety(self.lowered.graph.model)
        return Diagnosis(separation, separating, either_sign, unidentified, collinear, groups, improper, self.notes)

    def _check_magnitudes(self, rows: Matrix) -> None:
        maxima = find_column_maxima(rows)
        for column in np.flatnonzero((maxima > MAX_MAGNITUDE) | ((maxima > 0) & (maxima < 1 / MAX_MAGNITUDE)))[:1]:
            steps = self.elements.compute_steps(self.subspace.fixed_basis[:, [column]].toarray().ravel())
            raise ValueError(
                f"The largest value of the predictor of {next(iter(steps))!r} has the magnitude {maxima[column]:.3g}, "
                "whose square is out of the range of floating-point numbers. Check the data, or rescale the predictor."
            )

    @cached_property
    def curvature(self) -> Curvature:
        return compute_curvature_at_mode(self.lowered.latent, self.position)

    def _describe_direction(self, direction: Floats, index: float | None, shown: Floats | None = None) -> Direction:
        x = self.subspace.basis @ direction
        prior, prior_share = float(x @ (self.prior @ x)), 0.0
        if prior > RELATIVE_TOLERANCE**1.5 * (abs(x) @ (abs(self.prior) @ abs(x))):
            prior_share = (
                1.0 if index == math.inf else prior / (prior + self.curvature.evaluate_along(self.loading @ direction))
            )
        fixed_basis = self.subspace.fixed_basis @ (direction if shown is None else shown)
        return Direction(self.elements.compute_steps(fixed_basis), prior_share, index)

    def _find_reversible_signs(self, cone: RecessionCone, separating: Direction) -> list[str]:
        tried_count = MAX_SIGN_TEST_COST // self.loading.shape[1]
        if (untried_count := len(separating.steps) - tried_count) > 0:
            self.notes.append(f"The last {untried_count:,} infinite estimates were not tried with the other sign.")
        gradients = self.elements.jacobian @ self.subspace.fixed_basis
        indices = {label: k for k, label in enumerate(self.elements.labels)}
        labels = list(separating.steps)[:tried_count]
        signs = np.sign([separating.steps[label] for label in labels])
        reversals = -signs[:, np.newaxis] * gradients[[indices[label] for label in labels]].toarray()
        return list(compress(labels, cone.mark_ascending_gradients(reversals)))

    def _find_collinear_directions(self, null_dimension: int) -> list[Direction]:
        if self.loading.shape[1] > MAX_DENSE_SIZE:
            self.notes.append(f"Near collinearity was not examined: there are over {MAX_DENSE_SIZE:,} coefficients.")
            return []
        gram = compute_curvature_at_zero(self.lowered.latent, self.position.node_values).project_onto(self.loading)
        directions = []
        for index, direction in find_weak_directions(gram, null_dimension):
            sizes = abs(direction) * np.sqrt(abs(np.diag(gram)))
            directions.append(
                self._describe_direction(direction, index, direction * (sizes >= MIN_STEP_FRACTION * sizes.max()))
            )
        return directions

    def _record_omissions(self) -> None:
        if names := self.subspace.informed_elsewhere:
            self.notes.append(f"Other likelihoods or Potentials count as part of the prior of: {', '.join(names)}")
        if names := [parameter.rv.name for parameter in self.lowered.parameters]:
            self.notes.append(f"Not coefficients, so held near their initial values: {', '.join(names)}")


def _explain_impropriety(model: pm.Model) -> str | None:
    """Return the message with which the samplers and the fits reject `model`, if they do."""
    try:
        check_proper(lower_model(model, can_call_out=True))
    except ImproperPosteriorError as error:
        return str(error)
    return None
