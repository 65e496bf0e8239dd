"""What the engine needs to know of a likelihood, or of a prior whose elements are rows."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from pymc_pg.numerics.arrays import Floats, Ints, as_unsigned
from pymc_pg.numerics.random import RngState
from pymc_pg.rows.tile import TILE_SIZE, RowDensity, RowParameter, RowTile, WeightKind, evaluate_arrays

NO_FLOATS, NO_INDICES = np.zeros(0), as_unsigned([])


@dataclass(frozen=True)
class PerRow:
    """A number for each row: `constant`, or else the values of the tape's `nodes`."""

    constant: Floats | None = None
    nodes: Ints | None = None

    def get_values(self, values: Floats) -> Floats:
        return values.take(self.nodes) if self.constant is None else self.constant  # type: ignore[arg-type]

    def __getitem__(self, rows: Any) -> PerRow:
        return PerRow(*(None if part is None else part[rows] for part in (self.constant, self.nodes)))


class LowerBound(NamedTuple):
    """The best lower bound on E f(η) that is quadratic in η, given the mean and variance of each η."""

    value: float
    score: Floats  # its gradient in the means
    weights: Floats  # E[ω]
    curvature: Floats  # positive Newton weights for the means, with the variances fixed


class RecessionConstraints(NamedTuple):
    """The changes d of η along which no density falls to zero: those with Σₖ a[k, row] d[k, row] ≥ 0 for each a."""

    inequalities: list[np.ndarray]  # each a has the shape (predictors, rows), and is zero where it does not apply
    is_bounded_above: bool = True  # whether no row's density grows without limit
    holds_jointly: bool = True  # otherwise they are known to hold only where a single predictor changes
    weak_inequalities: Sequence[np.ndarray] = ()  # without these the density falls, but not to zero


def constrain_signs(cannot_fall: Any, cannot_rise: Any) -> list[np.ndarray]:
    """Return inequalities on single predictors, given masks that have the shape (predictors, rows), or (rows,).

    A mask that is False itself gives no inequality.
    """
    return [
        sign * np.atleast_2d(mask) * unit[:, np.newaxis]
        for sign, mask in ((1.0, cannot_fall), (-1.0, cannot_rise))
        if mask is not False
        for unit in np.eye(len(np.atleast_2d(mask)))
    ]


@dataclass(frozen=True)
class Likelihood:
    """A log density f(η), summed over rows, without the terms that do not involve η.

    Each `PerRow` or array field has an element for each row. η and scores have the shape (predictors, rows), and
    weights have a row for each entry in the lower triangle of the predictors' curvature matrix.

    A subclass supplies compiled functions, as class attributes or properties:

    - `evaluate_rows(tile, weight_kind) -> float` returns f, and writes the tile's score, and its weights unless the
      `WeightKind` is NONE. A result that is not finite rejects the proposal.
    - `draw_auxiliary(tile, k)`, optionally, draws ω with `tile.rng`, such that f is Gaussian in predictor k given ω
      and the other predictors. It writes the curvature and the score of that Gaussian as quantity 0.
    """

    evaluate_rows: ClassVar[Any]
    draw_auxiliary: ClassVar[Any] = None
    is_log_concave: ClassVar[bool] = True  # in η. Otherwise the search for modes uses several starts
    route: ClassVar[str]  # how the sampler treats these rows, for `explain`
    is_scale_mixture: ClassVar[bool] = False  # a density of η with both tails, which needs no recession constraints
    is_residual: ClassVar[bool] = False  # whether η is an outcome minus its location, over a scale
    is_log_probability: ClassVar[bool] = False  # whether f is a weighted sum of outcomes' log probabilities
    has_remainder_bound: ClassVar[bool] = False  # whether it has `bound_third_derivative`, for constant parameters
    writes_row_values: ClassVar[bool] = False  # whether, without curvature, a tile's weights get each row's f
    additive_fields: ClassVar[tuple[str, ...]] = ()  # the `PerRow` fields in which f is linear, jointly
    row_cost_ns: ClassVar[float] = 2.5  # of `evaluate_rows`, for each row and predictor
    workspace_size: ClassVar[int] = 0  # of a tile, in floats
    program: ClassVar[Ints] = NO_INDICES  # constant uint32 data for `evaluate_rows`

    @property
    def row_parameters(self) -> Sequence[PerRow]:
        """The quantities of a tile's `parameters`: by default, the `PerRow` fields in order."""
        return [value for field in fields(self) if isinstance(value := getattr(self, field.name), PerRow)]

    @property
    def nodes(self) -> Ints:
        """The tape nodes on which f depends other than through η."""
        varying = [parameter.nodes for parameter in self.row_parameters if parameter.nodes is not None]
        return np.concatenate([np.zeros(0, int), *varying])

    @cached_property
    def density(self) -> RowDensity:
        parameters = [
            RowParameter(constants=np.ascontiguousarray(parameter.constant, np.float64), nodes=NO_INDICES)
            if parameter.nodes is None
            else RowParameter(
                constants=NO_FLOATS, nodes=as_unsigned(parameter.nodes), is_uniform=not np.diff(parameter.nodes).any()
            )
            for parameter in self.row_parameters
        ]
        return RowDensity(evaluate_rows=self.evaluate_rows, parameters=parameters)

    def allocate_tile(self, predictor_count: int) -> RowTile:
        return RowTile(
            predictor_count=predictor_count,
            eta=np.empty((predictor_count, TILE_SIZE)),
            parameters=np.empty((len(self.density.parameters), TILE_SIZE)),
            score=np.empty((predictor_count, TILE_SIZE)),
            weights=np.empty((count_weights(predictor_count), TILE_SIZE)),
            workspace=np.empty(self.workspace_size),
            program=self.program,
            rng=RngState(),
        )

    def compute_log_density(self, eta: Floats, node_values: Floats, score: Floats) -> float:
        """Return f(η), and write its gradient to `score`."""
        return float(self._evaluate_arrays(eta[np.newaxis], node_values, score=score)[0])

    def compute_log_densities(self, etas: Floats, node_values: Floats) -> Floats:
        """Return f at many draws. `etas` and `node_values` have a leading axis for them."""
        return self._evaluate_arrays(etas, node_values)

    def compute_curvature(self, eta: Floats, node_values: Floats, kind: WeightKind = WeightKind.POSITIVE) -> Floats:
        """Return the weights of each row."""
        weights = np.empty((count_weights(len(eta)), eta.shape[1]))
        self._evaluate_arrays(eta[np.newaxis], node_values, kind, weights=weights)
        return weights

    def compute_exact_curvature(self, eta: Floats, node_values: Floats) -> Floats:
        """Return −f″(η), whatever its sign."""
        return self.compute_curvature(eta, node_values, WeightKind.EXACT)

    def _evaluate_arrays(
        self,
        etas: Floats,
        node_values: Floats,
        kind: WeightKind = WeightKind.NONE,
        score: Floats = NO_FLOATS,
        weights: Floats = NO_FLOATS,
    ) -> Floats:
        totals, tile = np.zeros(len(etas)), self.allocate_tile(etas.shape[1])
        node_values = np.ascontiguousarray(node_values) if len(self.nodes) else NO_FLOATS
        if etas.size:
            evaluate_arrays(self.density, tile, kind, np.ascontiguousarray(etas), node_values, totals, score, weights)
        return totals

    @property
    def typical_exponent(self) -> float | None:
        """A value of η that suits the data, if f falls as −exp(η)."""
        return None

    @property
    def tail_index(self) -> PerRow | None:
        """ν, if the density falls as |η| to the power −(ν + 1)."""
        return None

    def get_sigmoid_exponents(self) -> Floats | None:
        """Return the constants (j, k), with the shape (2, rows), if the density is σ(η)ʲ σ(−η)ᵏ."""
        return None

    def find_other_peaks(self, eta: Floats, node_values: Floats) -> Floats:
        """Return the change of each element of η to a peak of its row's density that Newton's method may miss, or 0."""
        return np.zeros_like(eta)

    def find_recession_constraints(self, node_values: Floats) -> RecessionConstraints:
        """Return the constraints by which separation and improper posteriors are found, unless `is_scale_mixture`."""
        raise NotImplementedError

    def build_contrasts(self, predictor_count: int) -> Floats:
        """Return the combinations of the predictors in which `bound_third_derivative` measures changes, as rows."""
        return np.eye(predictor_count)

    def bound_third_derivative(self, eta: Floats, scales: Floats, radius: float) -> Floats:
        """Return each row's upper bound on |D³f[a, b, c]|. The bound must be proved: subsampling relies on it.

        `scales` has the shape (contrasts, rows). The bound covers all a, b and c that change no contrast by more than
        its scale, at all points where no contrast is more than `radius` scales from its value at `eta`.
        """
        raise NotImplementedError

    def promote_parameter(self) -> tuple[Likelihood, int] | None:
        """Return the same f with a remainder bound and one more predictor, and the tape node that is that predictor."""
        return None

    def smooth_density(self) -> Likelihood:
        """Return a likelihood with two derivatives everywhere: this one, unless it has a non-differentiable point."""
        return self

    def fix_weights(self, weights: Floats) -> Likelihood:
        """Return the Gaussian given the mixing weights, if f is a heavy-tailed scale mixture; otherwise `self`."""
        return self

    def compute_lower_bound(self, eta: Floats, variance: Floats, values: Floats) -> LowerBound:
        """Return the variational bound, for a likelihood that is Gaussian in all its predictors given ω."""
        raise NotImplementedError

    def draw_outcomes(self, eta: Floats, values: Floats, rng: np.random.Generator) -> Ints:
        """Draw new outcomes, for a likelihood whose outcomes can be missing."""
        raise NotImplementedError

    def __getitem__(self, rows: slice | Ints) -> Self:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        per_row = {name: value[rows] for name, value in values.items() if isinstance(value, PerRow | np.ndarray)}
        return replace(self, **per_row)


def count_weights(predictor_count: int) -> int:
    """Return the number of entries in the lower triangle of a row's curvature matrix."""
    return predictor_count * (predictor_count + 1) // 2
