"""Which blocks and hyperparameters the kernels act on. A plan follows from a model's structure, and never changes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pymc_pg.latent.adjoints import add_form_adjoints
from pymc_pg.latent.conditional import Block
from pymc_pg.latent.dependencies import HyperparameterDependencies
from pymc_pg.latent.model import LatentGaussianModel
from pymc_pg.latent.partition import partition_coefficients
from pymc_pg.mcmc.kernels.local_scales import ScaleDependencies, find_rescalings
from pymc_pg.mcmc.kernels.sparse_columns import SparseDirections, find_sparse_directions
from pymc_pg.numerics.adjoints import add_adjoints
from pymc_pg.numerics.arrays import Bools, Floats, Ints, as_unsigned
from pymc_pg.rows.chunks import RowSelection
from pymc_pg.rows.row_pass import Chunk

DEFAULT_TARGET_ACCEPTANCE = 0.8
MIN_TAIL_SLOPE = 0.3  # of the log prior of a log scale, at TAIL_OFFSET
TAIL_OFFSET = -25.0
SCREENED_COUNT, MIN_SCREENED_RATIO = 16, 10  # of local scales, and the least ratio of all of them to those


class BlockUpdate(NamedTuple):
    """A block, and the tape nodes of the hyperparameters that move with it."""

    block: Block
    nodes: Ints  # for gradient-free updates
    gradient_nodes: Ints  # for NUTS


class GibbsScan(NamedTuple):
    """What is updated after one draw of ω. A softmax needs a scan for each class.

    A model with no augmented rows has a scan only for its local scales.
    """

    class_index: int
    local_scales: ScaleDependencies | None
    screened_scales: ScaleDependencies | None  # those of the columns that best predict the outcomes of a wide design
    rescalings: list[tuple[Ints, Floats]]  # tape nodes, and a direction in them
    updates: list[BlockUpdate]


@dataclass(frozen=True)
class Plan:
    """The structure of the transition for a model, and for the elements of θ that the sampler is assigned."""

    model: LatentGaussianModel
    inputs: Ints  # the indices of those elements among the tape's inputs
    scans: list[GibbsScan]
    updates: list[BlockUpdate]  # with ω integrated out. They cover every coefficient
    fixed_nodes: Ints  # the elements of θ that no scan can move
    fixed_coefficients: Ints  # likewise: those that feed several classes of one row
    requires_nuts: bool  # whether some elements of θ have no gradient-free update
    factor_rows: Sequence[Ints]  # the nodes of each row of a Cholesky factor in θ; see `ThetaTransform`
    log_nodes: Ints  # the elements of θ that are logarithms of positive variables
    target_acceptance: float = DEFAULT_TARGET_ACCEPTANCE  # of NUTS

    @property
    def nodes(self) -> Ints:
        return self.model.tape.inputs[self.inputs]

    @property
    def blocks(self) -> list[Block]:
        return [update.block for update in self.updates]

    @cached_property
    def selection(self) -> int:
        """The kinds of row that the model has, as a `RowSelection`."""
        return sum({chunk.selection for chunk in self.model.row_pass.chunks})

    @property
    def is_augmented(self) -> bool:
        return bool(self.selection & RowSelection.AUGMENTED)

    @property
    def has_local_scales(self) -> bool:
        return any(scan.local_scales is not None for scan in self.scans)

    @cached_property
    def sparse_directions(self) -> SparseDirections | None:
        """Finding these takes passes over the data, and the textbook sampler does not need them."""
        return find_sparse_directions(self.model)


def build_plan(
    model: LatentGaussianModel,
    dependencies: HyperparameterDependencies | None,
    inputs: Ints,
    gradient_inputs: Ints,
    factor_rows: Sequence[Ints],
    log_nodes: Ints,
) -> Plan:
    """Plan the transition. `inputs` indexes the tape's inputs; without any, `dependencies` is not needed.

    Those among them in `gradient_inputs` get no gradient-free update, unless NUTS cannot explore their tails.
    """
    is_gradient_free = np.ones(len(model.tape.inputs), bool)
    is_gradient_free[gradient_inputs] = False
    has_gradient = np.zeros_like(is_gradient_free) if dependencies is None else ~dependencies.is_shape
    if len(gradient_inputs):
        has_gradient &= ~_mark_flat_tails(model, np.setdiff1d(log_nodes, np.concatenate([log_nodes[:0], *factor_rows])))
        is_gradient_free |= ~has_gradient
    elements = np.arange(model.size)
    blocks = partition_coefficients(model, elements)
    augmented = [chunk for chunk in model.row_pass.chunks if chunk.selection == RowSelection.AUGMENTED]
    scans, is_drawn, is_moved = [], np.zeros(model.size, bool), np.zeros(len(model.tape.inputs), bool)
    for class_index in range(max((len(chunk.designs) for chunk in augmented), default=1)):
        is_fixed_column = _find_fixed_columns(model, augmented, class_index)
        is_free = np.ones(model.size + 1, bool)
        is_free[model.loading.columns[is_fixed_column[model.loading.rows]]] = False
        is_free = is_free[: model.size]
        if not (is_free & ~is_drawn).any():
            continue
        is_drawn |= is_free
        movable, scales, screened, rescalings = inputs[is_gradient_free[inputs]], None, None, []
        if dependencies is not None:
            is_outside = dependencies.is_local & (dependencies.coefficients @ ~is_free > 0)
            movable = movable[
                ~(dependencies.is_shape | is_outside | (dependencies.columns @ is_fixed_column > 0))[movable]
            ]
            is_moved[movable] = True
            if (is_local := dependencies.is_local[movable]).any():
                local_inputs, movable = movable[is_local], movable[~is_local]
                scales = ScaleDependencies.from_model(model, dependencies, local_inputs)
                rescalings = list(find_rescalings(model, dependencies, scales, movable.tolist()))
                if model.row_pass.wide_designs and len(local_inputs) > MIN_SCREENED_RATIO * SCREENED_COUNT:
                    screened_inputs = local_inputs[_screen_scales(model, scales)]
                    screened = ScaleDependencies.from_model(model, dependencies, screened_inputs)
        if augmented or scales is not None:
            free_blocks = blocks if is_free.all() else partition_coefficients(model, elements[is_free])
            scans.append(
                GibbsScan(
                    class_index,
                    scales,
                    screened,
                    rescalings,
                    _assign_to_blocks(model, dependencies, free_blocks, movable, is_gradient_free, has_gradient),
                )
            )
    global_inputs = inputs if dependencies is None else inputs[~(dependencies.is_local & is_moved)[inputs]]
    updates = _assign_to_blocks(model, dependencies, blocks, global_inputs, is_gradient_free, has_gradient)
    fixed_nodes = model.tape.inputs[inputs[~is_moved[inputs]]]
    return Plan(
        model,
        inputs,
        scans,
        updates,
        fixed_nodes,
        elements[~is_drawn],
        not is_gradient_free.all(),
        factor_rows,
        log_nodes,
    )


def _screen_scales(model: LatentGaussianModel, scales: ScaleDependencies) -> Ints:
    """Return the indices of the `scales` whose columns have the largest score statistics at u = 0."""
    column_count, node_values = model.row_pass.column_count, model.tape.evaluate_nodes(np.zeros(len(model.tape.inputs)))
    expansion = model.row_pass.expand_at(np.zeros(column_count), node_values)
    variances = np.square(expansion.root).sum(axis=0)
    statistics = np.divide(expansion.score**2, variances, out=np.zeros(column_count), where=variances > 0)
    by_coefficient = model.loading_transposed.build_pattern(column_count) @ statistics
    return np.sort(np.argsort(-by_coefficient[scales.coefficients], stable=True)[:SCREENED_COUNT])


def _mark_flat_tails(model: LatentGaussianModel, log_nodes: Ints) -> Bools:
    """For each input of the tape, whether it is among `log_nodes`, with a prior that is almost flat far below 0."""
    tape, x = model.tape, np.append(np.zeros(model.size), 1.0)
    is_log, adjoints = np.isin(tape.inputs, log_nodes), np.zeros(len(tape.stored))
    add_form_adjoints(model.precision_by_node, -0.5, x, x, adjoints)
    add_adjoints(model.prior_data.program, tape.evaluate_nodes(np.where(is_log, TAIL_OFFSET, 0.0)), adjoints)
    return is_log & (abs(adjoints[tape.inputs]) < MIN_TAIL_SLOPE)


def _find_fixed_columns(model: LatentGaussianModel, augmented: Sequence[Chunk], class_index: int) -> Bools:
    """Return which columns of Z feed an augmented predictor other than the one that ω makes Gaussian."""
    is_fixed = np.zeros(model.row_pass.column_count, bool)
    for chunk in augmented:
        for k, design in enumerate(chunk.designs):
            is_fixed[design.columns] |= k != class_index % len(chunk.designs)
    return is_fixed


def _assign_to_blocks(
    model: LatentGaussianModel,
    dependencies: HyperparameterDependencies | None,
    blocks: Sequence[Block],
    inputs: Ints,
    is_gradient_free: Bools,
    has_gradient: Bools,
) -> list[BlockUpdate]:
    """Give each hyperparameter to the block that holds the most of the coefficients it acts on.

    Between equals, choose the one with the factor that nests in them: fixing that would determine them.
    """
    block_indices = np.zeros(len(inputs), int)
    if dependencies is not None and len(blocks) > 1:
        is_affected = (dependencies.coefficients[inputs] != 0).astype(float)
        is_nested = (is_affected @ (model.pattern != 0).astype(float)) == 1
        scores = (model.size + 1) * is_affected + is_nested.multiply(is_affected.sum(axis=1)[:, None] > 1)
        block_indices = np.argmax([scores.tocsr()[:, block.elements].sum(axis=1) for block in blocks], axis=0)
    nodes = as_unsigned(model.tape.inputs[inputs])
    return [
        BlockUpdate(
            block,
            nodes[(block_indices == k) & is_gradient_free[inputs]],
            nodes[(block_indices == k) & has_gradient[inputs]],
        )
        for k, block in enumerate(blocks)
    ]
