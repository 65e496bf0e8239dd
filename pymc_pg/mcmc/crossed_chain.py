"""A Gibbs scan for large crossed factors that reads the design once for each transition.

After a draw of ω, each factor in turn is integrated out while its scale and then the fixed effects move, and is then
drawn itself (Papaspiliopoulos, Roberts and Zanella 2020). Every update is over-relaxed (Adler 1981), which offsets
the positive autocorrelation that ω and the other factors leave. Unlike a Hamiltonian trajectory, none takes more
passes as the levels grow in number.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from scipy import linalg

from pymc_pg.latent.crossed import CrossedFactor, CrossedStructure, find_crossed_structure
from pymc_pg.latent.model import LatentGaussianModel, Position
from pymc_pg.latent.modes import ConditionalMode
from pymc_pg.mcmc.chain import Chain, PosteriorShape, Sampler
from pymc_pg.mcmc.kernels.collapsed_scale import CollapsedScale, evaluate_collapsed_scale
from pymc_pg.mcmc.metropolis import accept_proposal
from pymc_pg.mcmc.slice import sample_slice
from pymc_pg.mcmc.slowest_input import SlowestInput
from pymc_pg.mcmc.state import ChainContext, ChainState, TransitionInfo
from pymc_pg.mcmc.transition import Trace
from pymc_pg.numerics.arrays import Floats
from pymc_pg.numerics.random import create_rng
from pymc_pg.rows.level_sums import (
    FIRST_DENSE,
    SCORE,
    WEIGHT,
    WORK_STRIDE,
    LevelSums,
    add_crossed_product,
    draw_level_sums,
)
from pymc_pg.runtime.resources import map_parallel, use_serial_blas

MIN_ROW_COUNT = 50_000  # below this, the time in Python matters
RELAXATION = -0.65
MAX_CONFOUNDED_FRACTION = 0.7  # of a direction's precision that is left once a factor is integrated out
BURN_IN_LENGTH = 10  # transitions without over-relaxation, which would overshoot from a distant start
SETTLED_LENGTH = 25
MIN_CURVATURE_RATIO = 0.45  # of the likelihood's curvature to that given ω, in every direction of the fixed effects
MAX_CONDITION_NUMBER = 1e9  # of their scaled Gram matrix
MAX_RELAXED_SCALE = 0.1  # of an element of θ. A wider conditional may be far from Gaussian
SLICE_PERIOD, SLICE_WIDTH = 8, 4.0


class CrossedChain(Chain):
    """Its scan runs in NumPy, in place of a schedule. `node_values` and `x` are the arrays of its context's point."""

    def __init__(
        self, model: LatentGaussianModel, structure: CrossedStructure, start: Position, rng: np.random.Generator
    ) -> None:
        self.model, self.structure, self._rng = model, structure, rng
        self._warmup_inputs: list[Floats] = []
        self.node_values, self.x = start.node_values.copy(), start.x.copy()
        self.context = ChainContext(
            prior=model.prior_data,
            state=ChainState(point=model.allocate_point(self.node_values, self.x), rng=create_rng(rng)),
            workspace=None,  # type: ignore[arg-type]
            info=TransitionInfo(),
        )
        count, self.chunk_sums = len(structure.fixed_columns), []
        for chunk in model.row_pass.allocate_workspace(rng).chunks:
            own_columns = chunk.designs[0].columns[:count].tolist()
            self.chunk_sums.append(
                LevelSums(
                    chunk=chunk,
                    dense_order=np.array([own_columns.index(column) for column in structure.fixed_columns], np.int64),
                    omega=np.empty(chunk.designs[0].row_count),
                    dense_gram=np.empty((count, count)),
                    dense_score=np.empty(count),
                    work=np.empty((count, WORK_STRIDE)),
                )
            )
        self._tables = np.empty((len(self.chunk_sums), model.row_pass.column_count + 1, FIRST_DENSE + count))
        # For each element of θ, where to fit a parabola to its log density, and over what distance.
        self._anchors = {node: (start.node_values[node], MAX_RELAXED_SCALE) for node in model.tape.inputs.tolist()}

    @property
    def is_settled(self) -> bool:
        return self.iteration >= SETTLED_LENGTH

    def append_transitions(self, trace: Trace, count: int, is_warmup: bool) -> None:
        for _ in range(count):
            if trace.is_stopped:
                break
            previous_inputs, row = self.node_values[trace.input_nodes], trace.length
            self.apply_transition(is_warmup)
            trace.coefficients[row], trace.inputs[row] = self.x[:-1], self.node_values[trace.input_nodes]
            trace.acceptances[row], trace.step_counts[row], trace.divergences[row] = 1.0, 0, 0
            if is_warmup and self.iteration > BURN_IN_LENGTH:
                self._warmup_inputs.append(trace.inputs[row].copy())
            elif len(self._warmup_inputs) > 1 and len(previous_inputs):
                trace.theta_jumps[row : row + 1] = self._slowest_input.compute_jumps(
                    previous_inputs, trace.inputs[row : row + 1]
                )
            trace.length = row + 1

    @cached_property
    def _slowest_input(self) -> SlowestInput:
        return SlowestInput(np.array(self._warmup_inputs), np.arange(len(self.model.tape.inputs)))

    def apply_transition(self, is_warmup: bool) -> None:
        loading, self._tables[:] = self.model.loading, 0
        u = self.node_values[loading.entries["node"]] * self.x[loading.entries["column"]]
        for sums in self.chunk_sums:
            sums.dense_gram[:] = sums.dense_score[:] = 0
        # Each chunk has its own table and random stream, so the result does not depend on the number of threads.
        map_parallel(draw_level_sums, [(sums, u, own) for sums, own in zip(self.chunk_sums, self._tables, strict=True)])
        table = self._tables.sum(axis=0)
        self.dense_gram = np.sum([sums.dense_gram[:, sums.dense_order] for sums in self.chunk_sums], axis=0)
        self._dense_score = np.sum([sums.dense_score[sums.dense_order] for sums in self.chunk_sums], axis=0)
        relaxation = RELAXATION * (self.iteration >= BURN_IN_LENGTH)
        changes, fixed_change = np.zeros(len(table)), np.zeros(len(self._dense_score))  # since ω was drawn
        for index, factor in enumerate(self.structure.factors):
            products = np.zeros(len(table))
            for sums in self.chunk_sums:
                layers = sums.chunk.designs[0].layers
                for earlier in layers[:index]:
                    add_crossed_product(earlier, layers[index], sums.omega, changes, products)
            rows = np.ascontiguousarray(table[factor.columns].T)
            rows[SCORE] -= products[factor.columns] + np.einsum("j,jl->l", fixed_change, rows[FIRST_DENSE:])
            changes[factor.columns], step = self._update_factor(factor, rows, relaxation, is_warmup)
            fixed_change += step
        self.context.state.iteration += 1

    def _update_factor(
        self, factor: CrossedFactor, rows: Floats, relaxation: float, is_warmup: bool
    ) -> tuple[Floats, Floats]:
        """Return the changes of the factor's part of u, and of the fixed effects.

        The levels' standardized residuals are independent of all else, so they stay fixed until their own update.
        """
        structure, weights, cross = self.structure, rows[WEIGHT], rows[FIRST_DENSE:]
        scale, levels = self.node_values[factor.scale_node], self.x[factor.elements]
        effects, precisions = scale * levels, factor.precisions + scale**2 * weights
        score = rows[SCORE] + weights * effects  # at levels of zero
        residuals = (levels - scale * score / precisions) * np.sqrt(precisions)
        kernel = CollapsedScale(
            apply=None,  # type: ignore[arg-type]
            evaluate_step=evaluate_collapsed_scale,
            scale_node=factor.scale_node,
            precisions=factor.precisions,
            weights=weights,
            scores=score,
        )
        for node in factor.nodes.tolist():
            self._update_hyperparameter(kernel, node, relaxation, is_warmup)
        scale = self.node_values[factor.scale_node]
        precisions = factor.precisions + scale**2 * weights
        variances, fixed = scale**2 / precisions, self.x[structure.fixed_elements]
        gradient = self._dense_score + np.einsum("jl,l->j", cross, effects - variances * score)
        gradient -= structure.fixed_precision @ np.append(fixed, 1)
        conditional = self.dense_gram + structure.fixed_precision[:, :-1]
        schur = conditional - np.einsum("jl,kl->jk", cross * variances, cross)
        # Two over-relaxations would cancel, so a later factor moves only the directions that it confounds.
        fractions, directions = linalg.eigh(schur, conditional)
        whitened = -(gradient @ directions) / np.sqrt(fractions)
        is_moved = (fractions < MAX_CONFOUNDED_FRACTION) | (factor is structure.factors[0])
        step = directions @ (is_moved * (self._apply_relaxation(whitened, relaxation) - whitened) / np.sqrt(fractions))
        score -= np.einsum("j,jl->l", step, cross)
        levels = scale * score / precisions + self._apply_relaxation(residuals, relaxation) / np.sqrt(precisions)
        self.x[factor.elements], self.x[structure.fixed_elements] = levels, fixed + step
        change = scale * levels - effects
        self._dense_score -= self.dense_gram @ step + np.einsum("jl,l->j", cross, change)
        return change, step

    def _apply_relaxation(self, z: Floats, relaxation: float) -> Floats:
        """Apply an autoregression that leaves the standard normal invariant."""
        return relaxation * z + math.sqrt(1 - relaxation**2) * self._rng.standard_normal(z.shape)

    def _update_hyperparameter(self, kernel: CollapsedScale, node: int, relaxation: float, is_warmup: bool) -> None:
        """Over-relax about a Gaussian that is fitted at the anchor, with a Metropolis test, or else slice-sample."""
        value, (anchor, distance) = self.node_values[node], self._anchors[node]
        kernel.node, kernel.origin = node, value
        evaluate_step = partial(evaluate_collapsed_scale, kernel, self.context)
        lower, middle, upper = (evaluate_step(anchor + sign * distance - value) for sign in (-1, 0, 1))
        curvature, log_density = (2 * middle - lower - upper) / distance**2, evaluate_step(0.0)
        is_narrow = MAX_RELAXED_SCALE**-2 < curvature < math.inf
        if is_narrow and not is_warmup and self.iteration % SLICE_PERIOD:
            mean, scale = anchor + (upper - lower) / (2 * distance * curvature), curvature**-0.5
            z = np.array((value - mean) / scale)
            proposed_z = self._apply_relaxation(z, relaxation)
            step = scale * (proposed_z - z)
            step *= accept_proposal(self.context, evaluate_step(step) - log_density + (proposed_z**2 - z**2) / 2)
        else:
            step = sample_slice(kernel, self.context, log_density, SLICE_WIDTH)
        self.node_values[:] = self.model.tape.update_inputs(
            self.node_values, np.array([node]), np.array([value + step])
        )
        if is_warmup:
            self._anchors[node] = value + step, 2 * curvature**-0.5 if is_narrow else MAX_RELAXED_SCALE


@dataclass(frozen=True)
class CrossedSampler(Sampler):
    """`initial_position` is where the trial ended, so no chain searches for a mode."""

    structure: CrossedStructure

    def find_shape(self, position: Position) -> PosteriorShape:
        start = Position(position.node_values, self.initial_position.x)
        return PosteriorShape([ConditionalMode(start, self.plan.model.row_pass.allocate_gaussian(), 0.0)], None)

    def draw_dispersed_start(self, shape: PosteriorShape, rng: np.random.Generator) -> Position:
        """Draw the levels from their prior."""
        start = shape.modes[0].position
        x = start.x.copy()
        for factor in self.structure.factors:
            x[factor.elements] = rng.normal(0, factor.precisions**-0.5)
        return Position(start.node_values, x)

    def build_chain(self, shape: PosteriorShape, start: Position, tune: int | None, rng: np.random.Generator) -> Chain:
        return CrossedChain(self.plan.model, self.structure, start, rng)


def choose_crossed_scan(sampler: Sampler) -> Sampler:
    """Return a sampler for this scan if the model suits it, and otherwise `sampler`.

    The scan mixes slowly where ω overstates the curvature, as with rare events or separation. A short trial shows that.
    """
    plan, model, start = sampler.plan, sampler.plan.model, sampler.initial_position
    row_count = sum(design.row_count for design in model.row_pass.designs)
    if (
        sampler.requires_scan
        or len(plan.blocks) < 2
        or row_count < MIN_ROW_COUNT
        or len(plan.inputs) < len(model.tape.inputs)
    ):
        return sampler
    structure = find_crossed_structure(model)
    # With more factors than blocks, some are nested, and must move together.
    if structure is None or len(structure.factors) != len(plan.blocks) or start.compute_log_density(model) == -math.inf:
        return sampler
    trial = CrossedChain(model, structure, start, np.random.default_rng(0))
    try:
        with np.errstate(invalid="raise"):
            for _ in range(BURN_IN_LENGTH):
                trial.apply_transition(is_warmup=True)
    except np.linalg.LinAlgError, FloatingPointError:  # the general sampler reports ill-conditioning
        return sampler
    end = Position(trial.node_values, trial.x)
    with use_serial_blas():
        is_mixing = _has_similar_curvature(trial, end)
    return CrossedSampler(**vars(replace(sampler, initial_position=end)), structure=structure) if is_mixing else sampler


def _has_similar_curvature(chain: CrossedChain, position: Position) -> bool:
    """Compare the true curvature with that given ω, in total and for the fixed effects."""
    model, prior = chain.model, chain.structure.fixed_precision[:, :-1]
    all_weights = model.row_pass.compute_curvature(position.get_etas(model), position.node_values)
    gram, total, omega_total = prior.copy(), 0.0, 0.0
    for sums, (weights,) in zip(chain.chunk_sums, all_weights, strict=True):
        dense = sums.chunk.designs[0].dense
        gram += ((dense * weights) @ dense.T)[np.ix_(sums.dense_order, sums.dense_order)]
        total, omega_total = total + weights.sum(), omega_total + sums.omega.sum()
    norms = np.sqrt(gram.diagonal())
    if len(gram) and not np.linalg.cond(gram / np.outer(norms, norms)) < MAX_CONDITION_NUMBER:
        return False
    ratios = linalg.eigvalsh(gram, chain.dense_gram + prior)
    return bool(np.min(ratios, initial=total / omega_total) > MIN_CURVATURE_RATIO)
