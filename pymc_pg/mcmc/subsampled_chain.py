"""Chains that read a random few of the rows in each transition, and the decision to use them.

Warmup runs on the reduced model alone. After it, each transition of that model is a proposal for an exact test.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from pymc_pg.latent.model import Position
from pymc_pg.mcmc.chain import Chain, PosteriorShape, Sampler
from pymc_pg.mcmc.kernels.directional_slice import slice_along_lines
from pymc_pg.mcmc.kernels.hyperparameter_metropolis import update_by_slices, update_coordinate, update_jointly
from pymc_pg.mcmc.kernels.mode_jump import jump_along_line, jump_between_modes
from pymc_pg.mcmc.kernels.nuts import apply_nuts
from pymc_pg.mcmc.kernels.sparse_columns import allocate_sparse_sweep
from pymc_pg.mcmc.kernels.split_hmc import apply_split_hmc
from pymc_pg.mcmc.kernels.subsampled_acceptance import (
    BatchMatrix,
    BatchPart,
    SubsampledAcceptance,
    apply_subsampled_acceptance,
)
from pymc_pg.mcmc.plan import Plan
from pymc_pg.mcmc.reduction import Reduction, estimate_tail_remainder, find_center, reduce_model
from pymc_pg.mcmc.schedule import Category
from pymc_pg.mcmc.transition import Schedule, ScheduleEntry, Trace
from pymc_pg.numerics.arrays import Ints
from pymc_pg.rows.remainder import SampledRows, draw_rows
from pymc_pg.rows.row_pass import Chunk
from pymc_pg.rows.shards import LocalShards, RowShards, concatenate_rows, find_promoted_nodes, group_row_sets
from pymc_pg.rows.summed import find_cluster_shards
from pymc_pg.runtime import cost_model
from pymc_pg.runtime.callback import Callback

REVERSIBLE_UPDATES = (
    apply_split_hmc,
    apply_nuts,
    update_jointly,
    update_coordinate,
    slice_along_lines,
    jump_between_modes,
    jump_along_line,
)
MIN_PASS_NS = 200_000.0  # for a cheaper pass, the trial would cost too large a part of the run
MIN_ROWS_PER_COLUMN, MIN_CLUSTER_ROWS_PER_COLUMN = 200, 20
MAX_COLUMN_COUNT = 1500  # the bounds need a dense eigendecomposition
TRIAL_WARMUP_LENGTH, TRIAL_LENGTH = 62, 64
MAX_TRIAL_COUNT = 3
MIN_ACCEPTANCE = 0.4
MAX_TAIL_REMAINDER = 1.4  # as for 15 events. A chain would enter a heavier tail too rarely, and then stay too long
MIN_SKEWED_REJECTION = 0.025  # such a tail causes more rejections than this
MAX_REJECTION = 0.2  # of all the tests in a transition
MAX_TEST_COUNT = MAX_PROPOSAL_COUNT = 4
SETUP_PASSES_PER_DRAW = 0.02  # in a default run
PASSES_PER_DRAW = 3.0  # of the sampler that reads all rows
BURN_IN_LENGTH = 32  # exact transitions that take a chain from the reduced model's posterior to the true one
MIN_BATCH_ROW_COUNT = 2000


@dataclass(frozen=True)
class SubsampledSampler(Sampler):
    """`plan` is that of the reduced model."""

    full_plan: Plan
    reduction: Reduction
    test_count: int = 1  # in each transition
    rows_per_test: float = math.inf

    @property
    def proposal_count(self) -> int:
        """How many transitions of the reduced model make one proposal: as many as cost no more than the rest."""
        row_pass, block = self.full_plan.model.row_pass, self.plan.blocks[0]
        test_ns = self.rows_per_test * cost_model.estimate_sampled_row_ns(row_pass.column_count)
        step_ns = (
            self.plan.model.row_pass.pass_cost + block.solve_cost_ns + block.factor_cost_ns * len(self.plan.inputs)
        )
        budget_ns = self.draw_ns + SETUP_PASSES_PER_DRAW * row_pass.pass_cost + test_ns
        return (
            1 if test_ns == math.inf else int(np.clip(budget_ns / (PASSES_PER_DRAW * step_ns), 1, MAX_PROPOSAL_COUNT))
        )

    def jitter_theta(self, position: Position, nodes: Ints, rng: np.random.Generator) -> Position:
        """The reduced model holds only near its center in a promoted parameter, so that element starts there."""
        tape, center, promoted_node = self.plan.model.tape, self.reduction.center, self.reduction.promoted_node
        held = tape.inputs[tape.list_inputs(np.array([] if promoted_node is None else [promoted_node], int))]
        node_values = tape.update_inputs(position.node_values, held, center.node_values[held])
        return super().jitter_theta(Position(node_values, center.x), np.setdiff1d(nodes, held), rng)

    def build_chain(self, shape: PosteriorShape, start: Position, tune: int | None, rng: np.random.Generator) -> Chain:
        return SubsampledChain(self, shape, start, tune, rng)


class SubsampledChain(Chain):
    def __init__(
        self,
        sampler: SubsampledSampler,
        shape: PosteriorShape,
        start: Position,
        tune: int | None,
        rng: np.random.Generator,
    ) -> None:
        super().__init__(sampler, shape, start, tune, rng)
        self.sampler, self._rng, self._batch_row_count = sampler, rng, MIN_BATCH_ROW_COUNT
        self._errors: list[BaseException] = []
        self.test: SubsampledAcceptance | None = None

    def append_transitions(self, trace: Trace, count: int, is_warmup: bool) -> None:
        if not is_warmup and self.test is None:
            # Far out in a tail, the test would reject every move toward the center, so an untested run comes first.
            iteration, burn_in = self.iteration, Trace.allocate_arrays(self.model, 2 * BURN_IN_LENGTH)
            super().append_transitions(burn_in, BURN_IN_LENGTH, is_warmup=False)
            self.add_test(count + BURN_IN_LENGTH, is_trial=False)
            super().append_transitions(burn_in, BURN_IN_LENGTH, is_warmup=False)
            self.context.state.iteration = iteration
        super().append_transitions(trace, count, is_warmup)
        if self._errors:
            raise self._errors[0]
        if self.test is not None:
            self.test.parts, self.test.remaining_count = [], 0  # free the batch

    def add_test(self, transition_count: int, is_trial: bool) -> SubsampledAcceptance:
        """End warmup, and make the chain exact. Batches of rows are sized for `transition_count` transitions."""
        sampler, reduction, point = self.sampler, self.sampler.reduction, self.context.state.point
        full_model, size = sampler.full_plan.model, len(reduction.ball.center)
        expected_count = 1.2 * transition_count * sampler.test_count * sampler.rows_per_test + MIN_BATCH_ROW_COUNT
        self._batch_row_count = int(min(expected_count, reduction.shards.batch_bytes / (12 * min(size, 100) + 40)))
        self.test = test = SubsampledAcceptance(
            apply=apply_subsampled_acceptance,
            entries=[*chain(*map(_split_into_reversible, self.adaptation.schedule.entries))] * sampler.proposal_count,
            center=reduction.ball.center,
            root=reduction.root,
            radius=reduction.ball.radius,
            total_bound=reduction.total_bounds.sum(),
            has_single_predictors=not reduction.shards.has_several_predictors,
            max_row_count=compute_max_row_count(sampler.full_plan),
            all_rows=full_model.row_pass.allocate_workspace(),
            is_trial=is_trial,
            parts=[],
            order=np.zeros(0, np.int64),
            fetch_rows=Callback(self._fetch_rows, 0, self._errors),
            previous_node_values=np.empty(len(point.node_values)),
            previous_x=np.empty(len(point.x)),
            previous_u=np.empty(size),
            deviations=np.empty(2 * size),
            zs=np.empty(2 * size),
            score=np.empty(size),
        )
        entries = [ScheduleEntry(kernel=test, category=Category.OTHER, repeat_count=sampler.test_count)]
        if not is_trial:
            self.context.workspace.rows.chunks[0].max_last_deviation = math.inf
            # These updates read their own few rows of the original model, so they need no test.
            if (sweep := allocate_sparse_sweep(full_model, sampler.full_plan.sparse_directions)) is not None:
                entries.append(ScheduleEntry(kernel=sweep, category=Category.OTHER))
        self.adaptation.schedule = Schedule(entries=entries)
        return test

    def _fetch_rows(self) -> None:
        """Draw a batch of rows. They do not depend on the chain's state, so they can be drawn ahead."""
        reduction, rng, test = self.sampler.reduction, self._rng, self.test
        test.parts = []  # type: ignore[union-attr]
        counts = rng.multinomial(self._batch_row_count, reduction.total_bounds / reduction.total_bounds.sum())
        seeds = rng.integers(2**63, size=len(counts))
        arguments = [
            (reduction.ball, exact_rows, count, seed) if count else None
            for exact_rows, count, seed in zip(reduction.exact_rows, counts, seeds, strict=True)
        ]
        samples = [*chain(*reduction.shards.map_shards(draw_rows, arguments))]
        groups = group_row_sets([sample.rows for sample in samples])
        parts = [_build_part([samples[index] for index in group]) for group in groups]
        order = np.concatenate([np.arange(len(part.bounds)) * len(parts) + k for k, part in enumerate(parts)])
        test.parts, test.order, test.remaining_count = parts, rng.permutation(order), len(order)  # type: ignore[union-attr]


def _build_part(samples: list[SampledRows]) -> BatchPart:
    _, likelihood, matrices, offsets = concatenate_rows([sample.rows for sample in samples])
    return BatchPart(
        density=likelihood.density,
        tile=likelihood.allocate_tile(len(matrices)),
        matrices=[
            BatchMatrix(
                indptr=matrix.indptr.astype(np.uint32),
                indices=matrix.indices.astype(np.int32, copy=False).view(np.uint32),
                values=matrix.data,
                offset=offset,
            )
            for matrix, offset in zip(matrices, offsets, strict=True)
        ],
        bounds=np.concatenate([sample.bounds for sample in samples]),
        changes=np.empty(3 * len(matrices)),
    )


def _split_into_reversible(entry: ScheduleEntry) -> Iterator[ScheduleEntry]:
    kernel = entry.kernel
    if kernel.apply is update_by_slices:
        yield from (entry.replace(kernel=kernel.replace(nodes=node)) for node in kernel.nodes.reshape(-1, 1))  # type: ignore[attr-defined]
    elif kernel.apply in REVERSIBLE_UPDATES:
        yield entry
    else:
        raise TypeError(f"{kernel.apply} is not known to be reversible, which a subsampled test requires.")


def compute_max_row_count(plan: Plan) -> float:
    """Return how many sampled rows cost as much as a test on all rows, which takes two passes."""
    row_pass = plan.model.row_pass
    return 2 * row_pass.pass_cost / cost_model.estimate_sampled_row_ns(row_pass.column_count)


def choose_subsampling(sampler: Sampler) -> Sampler:
    """Return a sampler that subsamples, if a short trial finds that faster, and otherwise `sampler`."""
    plan, row_pass, position = sampler.plan, sampler.plan.model.row_pass, sampler.initial_position
    if sampler.requires_scan or row_pass.pass_cost < MIN_PASS_NS or row_pass.column_count > MAX_COLUMN_COUNT:
        return sampler
    shards, own_chunks = _divide_chunks(plan)
    if not _can_subsample(plan, shards) or not math.isfinite(position.get_prior_terms(plan.model)[0]):
        return sampler
    for _ in range(MAX_TRIAL_COUNT if len(plan.inputs) else 1):
        center = find_center(plan, shards, own_chunks, position)
        if center is None or (reduction := reduce_model(plan, shards, own_chunks, center)) is None:
            break
        candidate = SubsampledSampler(reduction.plan, reduction.center, True, False, sampler.draw_ns, plan, reduction)
        test, position = _run_trial(candidate)
        if is_subsampling_better(candidate, test, position):
            rejection, rows_per_test = 1 - test.acceptance_sum / TRIAL_LENGTH, test.sampled_row_count / TRIAL_LENGTH
            test_count = math.ceil(math.log(MAX_REJECTION) / math.log(max(rejection, 1e-9)))
            return replace(candidate, test_count=min(test_count, MAX_TEST_COUNT), rows_per_test=rows_per_test)
        if not test.full_test_count:  # otherwise θ may have taken the chain far from the center
            break
    return sampler


def is_subsampling_better(sampler: SubsampledSampler, trial: SubsampledAcceptance, end: Position) -> bool:
    """Compare the costs of an effective draw, in passes over all rows, and require proposals that reach the tails."""
    acceptance = trial.acceptance_sum / TRIAL_LENGTH
    pass_count = 2 * (trial.sampled_row_count / trial.max_row_count + trial.full_test_count) / TRIAL_LENGTH
    pass_count += PASSES_PER_DRAW * sampler.plan.model.row_pass.pass_cost / sampler.full_plan.model.row_pass.pass_cost
    if acceptance < MIN_ACCEPTANCE or pass_count * (2 - acceptance) / acceptance > PASSES_PER_DRAW:
        return False
    if 1 - acceptance < MIN_SKEWED_REJECTION and not trial.full_test_count:
        return True
    return estimate_tail_remainder(sampler.full_plan.model, sampler.reduction, end) < MAX_TAIL_REMAINDER


def _divide_chunks(plan: Plan) -> tuple[RowShards, list[Chunk]]:
    """Return the rows to subsample, and the chunks that every transition reads."""
    model, bounded, own_chunks = plan.model, [], []
    shards = find_cluster_shards(model.row_pass)
    for chunk in model.row_pass.chunks:
        if shards is None and find_promoted_nodes([chunk]) is not None:
            bounded.append(chunk)
        elif not chunk.is_summed:
            own_chunks.append(replace(chunk, can_augment=False))
    return shards or LocalShards(bounded, model.row_pass.column_count, len(model.tape.stored)), own_chunks


def _can_subsample(plan: Plan, shards: RowShards) -> bool:
    """A sweep through local scales is not reversible, and effects with few rows each have large remainders."""
    row_pass = plan.model.row_pass
    min_rows_per_column = MIN_CLUSTER_ROWS_PER_COLUMN if row_pass.has_summed_rows else MIN_ROWS_PER_COLUMN
    return (
        shards.promoted_nodes is not None
        and len(shards.promoted_nodes) <= 1
        and shards.row_count >= min_rows_per_column * row_pass.column_count > 0
        and len(plan.blocks) == 1
        and not (plan.has_local_scales or row_pass.wide_designs)
    )


def _run_trial(sampler: SubsampledSampler) -> tuple[SubsampledAcceptance, Position]:
    """Return the test of a short chain, with its counts, and where that chain ended."""
    start, tune = sampler.initial_position, TRIAL_WARMUP_LENGTH
    trial = SubsampledChain(sampler, sampler.find_shape(start), start, tune, np.random.default_rng(0))
    trace, point = Trace.allocate_arrays(trial.model, tune + TRIAL_LENGTH), trial.context.state.point
    trial.append_transitions(trace, tune, is_warmup=True)
    test = trial.add_test(TRIAL_LENGTH, is_trial=True)
    trial.append_transitions(trace, TRIAL_LENGTH, is_warmup=False)
    return test, Position(point.node_values.copy(), point.x.copy())
