"""The local modes of the coefficients given θ, by Newton's method from several starts.

A heavy-tailed row is either fitted or treated as an outlier, and each choice can be a mode. The global starts fix
the rows' weights to make those choices for all rows at once, and then flip single rows. Where they reach different
modes, crossover starts combine those modes row by row, which resolves independent conflicts one at a time.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from pymc_pg.latent.conditional import Block, Factor
from pymc_pg.latent.mode import find_mode
from pymc_pg.latent.model import LatentGaussianModel, Position
from pymc_pg.latent.ordering import compute_ordering
from pymc_pg.latent.partition import partition_coefficients
from pymc_pg.numerics.arrays import Floats
from pymc_pg.numerics.optimize import NewtonStatus
from pymc_pg.rows.gaussian import GaussianLikelihood
from pymc_pg.rows.likelihood import Likelihood
from pymc_pg.rows.row_pass import RowPass
from pymc_pg.rows.summed import list_sampled_chunks
from pymc_pg.rows.tile import WeightKind

MAX_MODE_COUNT = 16
MAX_SAMPLE_MODE_COUNT = 64  # from each of which Newton's method makes several round trips to a cluster
MIN_MASS_RATIO = 1e-5  # to the largest mode. It leaves a margin for the error of Laplace's approximation
COARSE_TOLERANCE, FINE_TOLERANCE = 0.05, 1e-6  # of the increase in log density that a Newton step predicts
MAX_SQUARED_DISTANCE = 4.0  # in standard deviations, between two points that count as one mode
WIDENED_WEIGHTS = (1e-18, 1e-12, 1e-6)  # of a widened row: the first that leaves the precision positive definite
DISPERSION_SCALES = (5.0, 30.0)  # of the random starts, in standard deviations
MIN_PREDICTOR_RANGE = 5.0  # of the change in η that a start on the scale of the prior may make
RANDOM_WEIGHT_PAIR_COUNT = 2
NEGATIVE_CURVATURE_BOUND = 0.5  # relative to a row's curvature at η = 0. Student's t reaches 1/8
MAX_ITERATION_COUNT = 2500  # of Newton's method over all starts, after which no flip or crossover is tried
MAX_CONFLICT_ROW_COUNT = 128  # for each mode and chunk
MAX_FLIP_ROW_COUNT = 32  # likewise
NEIGHBOR_COUNT = 4
MAX_SQUARED_PEAK_DISTANCE = 400.0  # in standard deviations of a row's η, to a peak that few other rows support
MIN_OUTLIER_DISTANCE = 4.0  # of a heavy-tailed row's η, which is in units of its scale
MIN_CLUSTER_FRACTION = 0.25  # of a chunk's rows. With that many outliers, some of them may agree on another mode


class ConditionalMode(NamedTuple):
    """A local mode of p(x | θ, y)."""

    position: Position
    surrogate: GaussianLikelihood  # the expansion at `position`, with positive weights
    log_mass: float  # of its fraction of the posterior, by Laplace's approximation


def find_conditional_modes(
    model: LatentGaussianModel,
    blocks: Sequence[Block],
    position: Position,
    max_count: int = MAX_MODE_COUNT,
    *,
    is_exhaustive: bool = True,
) -> list[ConditionalMode]:
    """Return the distinct modes of x at the θ of `position`, by decreasing mass, without the negligible ones.

    The list is never empty: if no search converges, it holds the point where the search from `position` stopped.
    `blocks` must cover all coefficients. Unless `is_exhaustive`, only the global starts are used.
    The result is deterministic.
    """
    first = find_mode(model, blocks, position, COARSE_TOLERANCE, 30)
    single_mode = [ConditionalMode(first.position, first.surrogate, 0.0)]
    if is_log_concave(model) or not math.isfinite(first.position.compute_log_density(model)):
        return single_mode
    search = _ModeSearch(smooth_model(model), blocks, position.node_values)
    with np.errstate(all="ignore"):
        search.add_start(first.position.x)
        if not search.candidates:
            return single_mode
        search.add_global_starts()
        for x in _find_sample_modes(model, [position.x, first.position.x], position.node_values):
            search.add_start(x)
        if is_exhaustive:
            search.add_crossover_starts()
    modes = search.select_modes(max_count)
    log_total = np.logaddexp.reduce([mode.log_mass for mode in modes])
    return [
        ConditionalMode(Position(position.node_values, mode.position.x), mode.surrogate, mode.log_mass - log_total)
        for mode in modes
    ]


def _find_sample_modes(model: LatentGaussianModel, starts: Sequence[Floats], node_values: Floats) -> list[Floats]:
    """Return the modes given a sample of the rows on a cluster. Only all rows can show that one is negligible."""
    if not (sampled_chunks := list_sampled_chunks(model.row_pass)):
        return []
    chunks = [*(chunk for chunk in model.row_pass.chunks if not chunk.is_summed), *sampled_chunks]
    sample = smooth_model(replace(model, row_pass=RowPass(chunks, model.row_pass.column_count)))
    search = _ModeSearch(sample, partition_coefficients(sample, np.arange(sample.size)), node_values)
    for x in starts:
        search.add_start(x)
    if search.candidates:
        search.add_global_starts()
        search.add_crossover_starts()
    return [candidate.position.x for candidate in search.candidates if not candidate.is_saddle][:MAX_SAMPLE_MODE_COUNT]


def is_log_concave(model: LatentGaussianModel) -> bool:
    """Whether p(x | θ, y) is known to be log-concave, and so to have a single mode."""
    chunks = [*model.row_pass.chunks, *list_sampled_chunks(model.row_pass)]
    return all(chunk.likelihood.is_log_concave for chunk in chunks)


def smooth_model(model: LatentGaussianModel) -> LatentGaussianModel:
    """Return the model with twice-differentiable likelihoods, which is `model` itself if it has no others."""
    return replace_likelihoods(model, [chunk.likelihood.smooth_density() for chunk in model.row_pass.chunks])


def replace_likelihoods(model: LatentGaussianModel, likelihoods: Sequence[Likelihood]) -> LatentGaussianModel:
    """Return the model with other `likelihoods` for its chunks, which is `model` itself if they are the same."""
    row_pass = model.row_pass
    pairs = list(zip(row_pass.chunks, likelihoods, strict=True))
    if all(chunk.likelihood is likelihood for chunk, likelihood in pairs):
        return model
    chunks = [replace(chunk, likelihood=likelihood) for chunk, likelihood in pairs]
    return replace(model, row_pass=RowPass(chunks, row_pass.column_count, row_pass.wide_designs))


@dataclass(eq=False)
class _Candidate:
    """A stationary point of the log density."""

    position: Position
    surrogate: GaussianLikelihood
    factors: list[Factor]  # of the surrogate's precision, one for each block
    log_mass: float  # not normalized
    is_saddle: bool
    tried_starts: list[Position] = field(default_factory=list)
    is_expanded: bool = False


class _ModeSearch:
    """The stationary points found so far at one θ, by decreasing mass."""

    def __init__(self, model: LatentGaussianModel, blocks: Sequence[Block], node_values: Floats) -> None:
        self.model, self.blocks, self.node_values = model, blocks, node_values
        self.chunks = model.row_pass.chunks
        self.candidates: list[_Candidate] = []
        self._widened: Position | None = None  # the mode with all heavy-tailed rows widened
        self._mixture_indices = [
            index
            for index, chunk in enumerate(self.chunks)
            if chunk.likelihood.fix_weights(np.ones(chunk.designs[0].row_count)) is not chunk.likelihood
        ]
        self._iteration_count = 0
        self._disjoint_blocks = _make_disjoint(model, blocks)

    def add_start(self, x: Floats) -> None:
        """Run Newton's method from `x`, and record its end point unless that is a known one."""
        position = Position(self.node_values, x)
        if not math.isfinite(position.compute_log_density(self.model)):
            return
        for tolerance in (COARSE_TOLERANCE, FINE_TOLERANCE):
            position, surrogate, _, iteration_count = find_mode(self.model, self.blocks, position, tolerance, 100)
            self._iteration_count += iteration_count + 1
            if self._is_known(position, surrogate):
                return
        if (factors := self._factorize_blocks(surrogate)) is None:
            return
        exact_factors = self._factorize_blocks(
            self.model.row_pass.expand_at(surrogate.center, self.node_values, WeightKind.EXACT)
        )
        log_determinant = sum(factor.log_determinant for factor in exact_factors or factors)
        # The factor of a wide design can fail on negative weights at a true mode.
        is_saddle = exact_factors is None and not self.model.row_pass.wide_designs
        log_mass = position.compute_log_density(self.model) - log_determinant
        self.candidates.append(_Candidate(position, surrogate, factors, log_mass, is_saddle))
        self.candidates.sort(key=lambda candidate: -candidate.log_mass)

    def add_global_starts(self) -> None:
        """Search from points that do not depend on the modes beyond the first."""
        first, rng = self.candidates[0], np.random.default_rng(0)
        if self._mixture_indices:
            self._add_weighted_starts(first.position, rng)
            for candidate in self.candidates.copy():
                for flipped in self._generate_flips(candidate):
                    self.add_start(flipped.x)
        if sum(not chunk.likelihood.is_log_concave for chunk in self.chunks) > len(self._mixture_indices):
            for start in self._generate_dispersed_starts(first, rng):
                self.add_start(start)
            for candidate in self.candidates.copy():
                for moved in self._generate_peak_moves(candidate):
                    self.add_start(moved.x)

    def _generate_dispersed_starts(self, first: _Candidate, rng: np.random.Generator) -> Iterator[Floats]:
        """Yield the reflection of `first`, and antithetic pairs of draws: around it, and on the scale of the prior."""
        model, origin = self.model, np.append(np.zeros(self.model.size), 1.0)
        yield 2 * origin - first.position.x
        for scale in DISPERSION_SCALES:
            step = scale * self._draw_step(first.factors, rng)
            yield from (first.position.x + step, first.position.x - step)
        etas = first.position.get_etas(model)
        weights = [
            rows * (1.0 if chunk.likelihood.is_log_concave else WIDENED_WEIGHTS[-1])
            for chunk, rows in zip(self.chunks, model.row_pass.compute_curvature(etas, self.node_values), strict=True)
        ]
        if factors := self._factorize_blocks(
            model.row_pass.expand_likelihood(first.surrogate.center, first.surrogate.score, weights)
        ):
            step = 2 * self._draw_step(factors, rng)
            moved = Position(self.node_values, first.position.x + step).get_etas(model)
            change = max(np.abs(new - old).max(initial=0) for new, old in zip(moved, etas, strict=True))
            # A wide prior would put the start where the likelihood overflows.
            step *= min(1, max(MIN_PREDICTOR_RANGE, *(2 * np.abs(eta).max(initial=0) for eta in etas)) / change)
            yield from (origin + step, origin - step)

    def _draw_step(self, factors: Sequence[Factor], rng: np.random.Generator) -> Floats:
        return self._solve_upper(factors, [rng.standard_normal(block.size) for block in self._disjoint_blocks])

    def _add_weighted_starts(self, first: Position, rng: np.random.Generator) -> None:
        """Start with all heavy-tailed rows widened, none widened, the fitted ones widened, and random ones widened."""
        ones = [np.ones(chunk.designs[0].row_count) for chunk in self.chunks]
        is_outlier = [weights[0] < 0 for weights in self._compute_exact_curvatures(first)]
        has_outlier = any(map(np.any, is_outlier))
        # From `first`, Newton's method would stop at once along directions that only widened rows constrain.
        start = Position(self.node_values, np.append(np.zeros(self.model.size), 1.0)) if has_outlier else first
        widened = self._solve_widened(start, ones)
        if not has_outlier and all((weights >= 0).all() for weights in self._compute_exact_curvatures(widened)):
            return  # no row is in its tail, even when the others alone decide where it lies
        if self._is_concave_with_margin(first) and self._is_concave_with_margin(widened):
            return
        self._widened = widened
        self.add_start(widened.x)
        patterns = [[0 * row for row in ones], [1.0 - row for row in is_outlier]]
        for _ in range(RANDOM_WEIGHT_PAIR_COUNT):
            exponents = [rng.random(len(row)) for row in ones]
            patterns += [exponents, [1 - row for row in exponents]]
        for exponents in patterns:
            self.add_start(self._solve_widened(start, exponents).x)

    def _is_concave_with_margin(self, position: Position) -> bool:
        """Whether the other rows at `position` outweigh any negative curvature that the heavy-tailed ones can have."""
        row_pass, etas = self.model.row_pass, position.get_etas(self.model)
        weights = row_pass.compute_curvature(etas, self.node_values)
        for index in self._mixture_indices:
            central_weights = self.chunks[index].likelihood.compute_curvature(
                np.zeros_like(etas[index]), self.node_values
            )
            weights[index] = -NEGATIVE_CURVATURE_BOUND * central_weights
        u = position.get_u(self.model)
        return self._factorize_blocks(row_pass.expand_likelihood(u, np.zeros(len(u)), weights)) is not None

    def _solve_widened(self, start: Position, exponents: Sequence[Floats]) -> Position:
        """Find the mode with fixed weights: 1 for a row whose exponent is 0, and almost 0 where it is 1."""
        for weight in WIDENED_WEIGHTS:
            pairs = zip(self.chunks, exponents, strict=True)
            model = replace_likelihoods(self.model, [chunk.likelihood.fix_weights(weight**row) for chunk, row in pairs])
            mode = find_mode(model, self.blocks, Position(self.node_values, start.x), COARSE_TOLERANCE, 30)
            if mode.status is NewtonStatus.CONVERGED:
                break
        return Position(self.node_values, mode.position.x)

    def add_crossover_starts(self) -> None:
        """Expand the modes in order of mass, moving on as soon as a larger one appears."""
        while len(self.candidates) > 1 and self._iteration_count < MAX_ITERATION_COUNT:
            pending = (mode for mode in (self.candidates[0], *self.select_modes()) if not mode.is_expanded)
            if (mode := next(pending, None)) is None:
                return
            best = self.candidates[0]
            for start in self._generate_crossovers(mode):
                self.add_start(start.x)
                if self.candidates[0] is not best or self._iteration_count >= MAX_ITERATION_COUNT:
                    break
            else:
                mode.is_expanded = True

    def _generate_crossovers(self, mode: _Candidate) -> Iterator[Position]:
        """Yield starts at which one row's η has its value at another mode, or has changed its role."""
        for chunk_index, flat_index, change in self._find_conflicting_rows(mode):
            direction, _ = self._regress_on_row(mode, chunk_index, flat_index)
            yield from self._filter_start(mode, change * direction)
        yield from self._generate_flips(mode)
        yield from self._generate_peak_moves(mode)

    def _generate_flips(self, mode: _Candidate) -> Iterator[Position]:
        """Yield starts at which one heavy-tailed row has changed from fitted to outlier, or the reverse.

        Usually the other rows determine a row's η. It then has one role only, and no search is needed.
        """
        if self._widened is None:
            return
        for index in self._mixture_indices:
            eta = mode.position.get_etas(self.model)[index]
            weights, eta = self.chunks[index].likelihood.compute_curvature(eta, self.node_values)[0], eta[0]
            is_outlier = np.abs(eta) > MIN_OUTLIER_DISTANCE
            has_clusters = is_outlier.sum() >= MIN_CLUSTER_FRACTION * len(eta)
            distances = np.maximum(np.abs(eta), np.abs(self._widened.get_etas(self.model)[index][0] - eta))
            for row in np.argsort(-distances)[:MAX_FLIP_ROW_COUNT]:
                direction, variance = self._regress_on_row(mode, index, row)
                leverage = min(weights[row] * variance, 1 - 1e-12)
                released_change = eta[row] * leverage / (1 - leverage)  # to the mean of η without this row
                if is_outlier[row] and (variance > 1 or has_clusters):
                    yield from self._filter_start(mode, -eta[row] * direction)
                elif not is_outlier[row] and leverage > 0.5 and abs(released_change) > MIN_OUTLIER_DISTANCE:
                    yield from self._filter_start(mode, released_change * direction)

    def _generate_peak_moves(self, mode: _Candidate) -> Iterator[Position]:
        """Yield starts at which one row, of a mixture for example, has moved to another peak of its own density."""
        for index, (chunk, eta) in enumerate(zip(self.chunks, mode.position.get_etas(self.model), strict=True)):
            if chunk.likelihood.is_log_concave or index in self._mixture_indices:
                continue
            rows = np.random.default_rng(0).permutation(eta.shape[1])[:MAX_FLIP_ROW_COUNT]
            changes = chunk.likelihood[rows].find_other_peaks(eta[:, rows], self.node_values)
            has_clusters = changes.any(axis=0).mean() >= MIN_CLUSTER_FRACTION
            for k, position in zip(*np.nonzero(changes), strict=True):
                direction, variance = self._regress_on_row(mode, index, k * eta.shape[1] + rows[position])
                if has_clusters or changes[k, position] ** 2 < MAX_SQUARED_PEAK_DISTANCE * variance:
                    yield from self._filter_start(mode, changes[k, position] * direction)

    def _regress_on_row(self, mode: _Candidate, chunk_index: int, flat_index: int) -> tuple[Floats, float]:
        """Return the slope of x on one element of η, and that element's variance, under the surrogate."""
        unit = np.zeros(mode.position.get_etas(self.model)[chunk_index].shape)
        unit.flat[flat_index] = 1
        score = self.chunks[chunk_index].multiply_transposed(unit, self.model.row_pass.column_count)
        pairs, zero_gradient = zip(self._disjoint_blocks, mode.factors, strict=True), np.zeros(self.model.size + 1)
        whitened = [block.whiten_gradient(factor, self.node_values, zero_gradient, score)[0] for block, factor in pairs]
        variance = float(sum(vector @ vector for vector in whitened))
        return self._solve_upper(mode.factors, whitened) / variance, variance

    def _filter_start(self, mode: _Candidate, step: Floats) -> Iterator[Position]:
        """Yield `mode` plus `step`, unless that is near a known mode or an earlier start."""
        start = Position(self.node_values, mode.position.x + step)
        known = [*mode.tried_starts, *(candidate.position for candidate in self.candidates)]
        known = [known[index] for index in self._find_neighbors(start, known)]
        if self._iteration_count < MAX_ITERATION_COUNT and not any(
            self._is_near(mode.surrogate, other, start) for other in known
        ):
            mode.tried_starts.append(start)
            yield start

    def _find_conflicting_rows(self, mode: _Candidate) -> Iterator[tuple[int, int, float]]:
        """Yield (chunk index, flat index into η, largest change to another mode) for the rows that differ."""
        for index, chunk in enumerate(self.chunks):
            if chunk.likelihood.is_log_concave:
                continue
            eta = mode.position.get_etas(self.model)[index].ravel()
            changes = np.array([other.position.get_etas(self.model)[index].ravel() - eta for other in self.candidates])
            max_change = np.abs(changes).max(initial=0)
            changes[[other.is_saddle for other in self.candidates]] = 0
            change = changes[np.abs(changes).argmax(axis=0), np.arange(len(eta))]
            if self._widened is not None:
                # A row that every mode fits, but that moves when widened, may be collinear with an outlier.
                widened_change = self._widened.get_etas(self.model)[index].ravel() - eta
                is_substitute = (np.abs(change) <= 1) & (np.abs(widened_change) > 1)
                change = np.where(is_substitute, np.sign(widened_change) * max_change, change)
            rows = np.random.default_rng(len(self.candidates)).permutation(np.flatnonzero(np.abs(change) > 1))
            yield from ((index, row, float(change[row])) for row in rows[:MAX_CONFLICT_ROW_COUNT])

    def select_modes(self, max_count: int = MAX_MODE_COUNT) -> list[_Candidate]:
        """Return the largest candidates that are not negligible, and saddle points only if there is nothing else."""
        modes = [candidate for candidate in self.candidates if not candidate.is_saddle] or self.candidates
        min_log_mass = modes[0].log_mass + math.log(MIN_MASS_RATIO)
        return [mode for mode in modes[:max_count] if mode.log_mass >= min_log_mass]

    def _is_known(self, position: Position, surrogate: GaussianLikelihood) -> bool:
        """Whether `position` is near a candidate in the metrics of both, since a narrow mode can lie in a wide one."""
        neighbors = self._find_neighbors(position, [candidate.position for candidate in self.candidates])
        return any(
            self._is_near(known.surrogate, known.position, position)
            and self._is_near(surrogate, known.position, position)
            for known in map(self.candidates.__getitem__, neighbors)
        )

    def _find_neighbors(self, position: Position, others: Sequence[Position]) -> Iterable[int]:
        """Return the indices of the few `others` with the most similar η, which are worth an exact comparison."""
        if len(others) <= NEIGHBOR_COUNT or list_sampled_chunks(self.model.row_pass):
            return range(len(others))
        distances = np.zeros(len(others))
        for index, chunk in enumerate(self.chunks):
            if not chunk.likelihood.is_log_concave:
                etas = np.arcsinh([other.get_etas(self.model)[index] for other in (position, *others)])
                distances += np.square(etas[1:] - etas[0]).sum(axis=(1, 2))
        return np.argsort(distances)[:NEIGHBOR_COUNT].tolist()

    def _is_near(self, surrogate: GaussianLikelihood, first: Position, second: Position) -> bool:
        """Compare the squared distance, in the metric of the posterior under `surrogate`, with its threshold."""
        model = self.model
        u_step = second.get_u(model) - first.get_u(model)
        score_change = (
            surrogate.compute_value_and_score(first.get_u(model))[1]
            - surrogate.compute_value_and_score(second.get_u(model))[1]
        )
        gradient_change = first.get_prior_terms(model)[1] - second.get_prior_terms(model)[1]
        return float(u_step @ score_change + (second.x - first.x) @ gradient_change) < MAX_SQUARED_DISTANCE

    def _compute_exact_curvatures(self, position: Position) -> list[Floats]:
        pairs = zip(self.chunks, position.get_etas(self.model), strict=True)
        return [chunk.likelihood.compute_exact_curvature(eta, self.node_values) for chunk, eta in pairs]

    def _factorize_blocks(self, surrogate: GaussianLikelihood) -> list[Factor] | None:
        factors = [
            factor
            for block in self._disjoint_blocks
            if (factor := block.factorize_precision(surrogate, self.node_values))
        ]
        return factors if len(factors) == len(self._disjoint_blocks) else None

    def _solve_upper(self, factors: Sequence[Factor], whitened: Sequence[Floats]) -> Floats:
        """Return L⁻ᵀ `whitened`, where L is block diagonal, as a step in x."""
        step = Position(self.node_values, np.zeros(self.model.size + 1))
        for block, factor, part in zip(self._disjoint_blocks, factors, whitened, strict=True):
            step = block.add_whitened_step(factor, step, part)
        return step.x


def _make_disjoint(model: LatentGaussianModel, blocks: Sequence[Block]) -> list[Block]:
    """Remove from each block the coefficients of earlier ones, so that the determinants count each once."""
    disjoint, covered = list(blocks[:1]), np.zeros(model.size, bool)
    for block in blocks[1:]:
        covered[disjoint[-1].elements] = True
        if len(elements := np.sort(block.elements[~covered[block.elements]])):
            disjoint.append(Block(model, compute_ordering(model, elements)))
    return disjoint
