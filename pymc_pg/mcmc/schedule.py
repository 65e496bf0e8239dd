"""The kernels of one chain, and their order in a transition."""

import math
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from pymc_pg.latent.modes import ConditionalMode
from pymc_pg.mcmc.joint_density import JointDensity
from pymc_pg.mcmc.kernels import hyperparameter_metropolis as theta_updates
from pymc_pg.mcmc.kernels.directional_slice import (
    MAX_LINE_COUNT,
    DirectionalSlice,
    UnboundedElements,
    evaluate_line_step,
    slice_along_lines,
)
from pymc_pg.mcmc.kernels.gibbs import AuxiliaryDraw, BlockDraw, draw_auxiliary_variables, draw_block
from pymc_pg.mcmc.kernels.local_scales import (
    JointRescaling,
    LocalScaleSweep,
    evaluate_scale_step,
    rescale_jointly,
    sweep_local_scales,
)
from pymc_pg.mcmc.kernels.mode_jump import MAX_MAPPED_MODE_COUNT, ModeJump, build_line_jumps, jump_between_modes
from pymc_pg.mcmc.kernels.nuts import Nuts, apply_nuts
from pymc_pg.mcmc.kernels.reflective_hmc import Polyhedron, ReflectiveHmc, apply_reflective_hmc
from pymc_pg.mcmc.kernels.sparse_columns import allocate_sparse_sweep
from pymc_pg.mcmc.kernels.split_hmc import SplitHmc, apply_split_hmc
from pymc_pg.mcmc.plan import BlockUpdate, GibbsScan, Plan
from pymc_pg.mcmc.proposals import HistogramProposal, StudentProposal
from pymc_pg.mcmc.state import STALE, Kernel
from pymc_pg.mcmc.target import Target
from pymc_pg.mcmc.transforms import ThetaTransform
from pymc_pg.mcmc.transition import Schedule, ScheduleEntry
from pymc_pg.mcmc.whitening import WhitenedBlock
from pymc_pg.numerics.arrays import Floats, Ints, as_unsigned
from pymc_pg.rows.chunks import RowSelection
from pymc_pg.rows.gaussian import GaussianLikelihood

RELAXATION = -0.5
RESCALING_COUNT = 3
SCREENED_SWEEP_COUNT = 16  # columns enter and leave a sparse fit rarely, and these sweeps cost little
COORDINATE_PERIOD = 4  # of single-site updates with ω integrated out, unless θ has a long tail
SCREENED_SLICE_WIDTH = 20.0  # in a log scale, enough to reach a column's inclusion from its exclusion
MAX_SCANNED_CLASS_COUNT = 5  # in one transition with the boost. The scan of each class reads every class's logits
REFINEMENT_PROBABILITY = 0.1  # for rows whose curvature may be unbounded


class Category(IntEnum):
    """The groups of kernels whose repeat counts warmup chooses."""

    GIBBS = 0
    THETA = 1
    BLOCK = 2
    NUTS = 3
    FIXED_NUTS = 4  # a cheaper alternative, whose factor does not follow θ
    REFLECTION = 5
    OTHER = 6


NUTS_CATEGORIES = (Category.NUTS, Category.FIXED_NUTS)


class RepeatCounts(NamedTuple):
    """A transition is `scan_count` Gibbs scans, then `round_count` rounds with ω integrated out, then the rest."""

    scan_count: int = 1
    scan_period: int = 1  # the scans run in every so many transitions
    sweep_count: int = 1  # through the local scales and the blocks, for each draw of ω
    round_count: int = 1
    proposal_count: int = 1  # of θ, for each block in each round
    line_period: int = 1  # of the directional slices
    nuts_counts: tuple[int, int] = (0, 0)  # for the `NUTS_CATEGORIES`
    reflection_count: int = 1
    thinning: int = 1  # all of that is repeated so many times


class BlockKernels:
    """The kernels of one block and its hyperparameters, under one target."""

    def __init__(self, kernels: KernelSet, update: BlockUpdate, target: Target, relaxation: float) -> None:
        self.block, self.nodes, self.gradient_nodes = block, nodes, _ = update
        self.nuts_kernels: dict[Category, Nuts] = {}  # adaptation adds them
        self.is_fitted = False  # whether the proposals of θ are
        self.has_long_tail = False
        self.whitened = whitened = WhitenedBlock.allocate_arrays(block, target, has_spare_factor=len(nodes) > 0)
        self.block_kernel: BlockDraw | SplitHmc
        if target.selection:
            self.block_kernel = SplitHmc(
                apply=apply_split_hmc,
                whitened=whitened,
                refinement_probability=REFINEMENT_PROBABILITY if target.selection & RowSelection.GENERAL else 0.0,
                reports_conditioning=True,
                z=np.empty(block.size),
                momentum=np.empty(block.size),
                squared_z_sums=np.zeros(block.size),
            )
        else:
            self.block_kernel = BlockDraw(apply=draw_block, whitened=whitened, relaxation=relaxation)
        if len(nodes):
            self.coordinate_kernel = theta_updates.HyperparameterKernel(
                apply=theta_updates.update_coordinate,
                evaluate_step=theta_updates.evaluate_axis_step,
                whitened=whitened,
                nodes=nodes,
                student=StudentProposal.allocate_arrays(nodes, kernels.plan.factor_rows),
                histograms=[kernels.histograms[node] for node in nodes.tolist()],
                theta=np.empty(len(nodes)),
            )
            self.joint_kernel = self.coordinate_kernel.replace(
                apply=theta_updates.update_jointly, adaptation_rate=0.2, target_acceptance=0.3
            )
            self.slice_kernel = self.coordinate_kernel.replace(
                apply=theta_updates.update_by_slices,
                step_size=6.0,
                max_step_size=1e12,
                adaptation_rate=1.0,
                target_acceptance=0.1,
            )

    @property
    def can_follow_theta(self) -> bool:
        """A Woodbury factor and a dense loading have no reverse pass."""
        block = self.block
        has_reverse_pass = not (len(block.model.row_pass.wide_rows) or block.data.has_dense_loading)
        return has_reverse_pass and block.size > 0 and len(self.gradient_nodes) > 0

    def allocate_nuts(self, factor_rows: Sequence[Ints], can_follow: bool, has_tail_kernels: bool) -> Nuts:
        nodes, follows_theta = self.gradient_nodes, can_follow and self.can_follow_theta
        transform = ThetaTransform.from_nodes(nodes, factor_rows, is_softplus=True)
        density = JointDensity.allocate_arrays(self.block, self.whitened.target, nodes, transform, not follows_theta)
        return Nuts.allocate_arrays(density, apply_nuts, reports_divergences=len(nodes) > 0 or not has_tail_kernels)

    def list_theta_entries(self, category: int, joint_count: int, period: int = 1) -> list[ScheduleEntry]:
        """Return `joint_count` updates of all of θ or, while it has no fitted proposal, one sweep of slices."""
        if not len(self.nodes):
            return []
        kernel, repeat_count = (self.joint_kernel, joint_count) if self.is_fitted else (self.slice_kernel, 1)
        return [ScheduleEntry(kernel=kernel, category=category, repeat_count=repeat_count, period=period)]

    def list_coordinate_entries(self, category: int, repeat_count: int, period: int) -> list[ScheduleEntry]:
        """Return the single-site updates of θ, with more of them if it has a long tail."""
        if not self.is_fitted:
            return []
        repeat_count += 3 * len(self.nodes) * self.has_long_tail
        return [
            ScheduleEntry(kernel=self.coordinate_kernel, category=category, repeat_count=repeat_count, period=period)
        ]

    def list_block_entries(self, category: int, period: int = 1) -> list[ScheduleEntry]:
        return [ScheduleEntry(kernel=self.block_kernel, category=category, period=period)] if self.block.size else []


class ScanKernels:
    """The kernels of one Gibbs scan."""

    def __init__(self, kernels: KernelSet, scan: GibbsScan) -> None:
        row_pass, self.auxiliary_draw = kernels.plan.model.row_pass, None
        target = kernels.target if kernels.conditional_target is None else kernels.conditional_target
        if kernels.conditional_target is not None:
            self.auxiliary_draw = AuxiliaryDraw(
                apply=draw_auxiliary_variables,
                target=target,
                turn=scan.class_index,
                general_surrogate=kernels.general_surrogate,
            )
        self.local_kernels: list[tuple[Kernel, int]] = []
        self.screened_kernels: list[Kernel] = []
        if scan.local_scales is not None:
            sweep = LocalScaleSweep(
                apply=sweep_local_scales,
                evaluate_step=evaluate_scale_step,
                target=target,
                scales=scan.local_scales,
                score=np.empty(row_pass.column_count),
                projected=np.empty(len(row_pass.wide_rows)),
            )
            self.local_kernels.append((sweep, 1))
            if (screened := scan.screened_scales) is not None:
                self.screened_kernels.append(sweep.replace(scales=screened, slice_width=SCREENED_SLICE_WIDTH))
                for nodes, direction in scan.rescalings:  # the other columns are small, and hardly resist
                    is_kept = np.isin(nodes, screened.nodes) | ~np.isin(nodes, scan.local_scales.nodes)
                    self.screened_kernels.append(
                        JointRescaling(
                            apply=rescale_jointly, target=target, nodes=nodes[is_kept], direction=direction[is_kept]
                        )
                    )
            self.local_kernels += [
                (
                    JointRescaling(apply=rescale_jointly, target=target, nodes=nodes, direction=direction),
                    RESCALING_COUNT,
                )
                for nodes, direction in scan.rescalings
            ]
        self.blocks = [BlockKernels(kernels, update, target, RELAXATION * kernels.boost) for update in scan.updates]

    def list_entries(self, counts: RepeatCounts, boost: bool) -> list[ScheduleEntry]:
        """Without the boost, these are the only updates of θ, so there are more of them."""
        period = counts.scan_period
        sweep = [
            ScheduleEntry(kernel=kernel, category=Category.GIBBS, repeat_count=repeat_count, period=period)
            for kernel, repeat_count in self.local_kernels
        ]
        for block in self.blocks:
            if not boost:
                sweep += block.list_theta_entries(Category.GIBBS, len(block.nodes), period)
            sweep += block.list_coordinate_entries(Category.GIBBS, 1 if boost else len(block.nodes), period)
            sweep += block.list_block_entries(Category.GIBBS, period)
        draws, screened = (
            [ScheduleEntry(kernel=kernel, category=Category.GIBBS, period=period) for kernel in kernels if kernel]
            for kernels in ([self.auxiliary_draw], self.screened_kernels)
        )
        return [*(draws + screened) * SCREENED_SWEEP_COUNT * bool(screened), *draws, *sweep * counts.sweep_count]


class KernelSet:
    """Every kernel that a chain may apply, with its parameters."""

    def __init__(
        self,
        plan: Plan,
        boost: bool,
        modes: Sequence[ConditionalMode],
        unbounded: UnboundedElements | None,
        polyhedron: Polyhedron | None,
    ) -> None:
        self.plan, self.boost, row_pass = plan, boost, plan.model.row_pass
        self._last_version = STALE
        self.target = self._build_target(modes[0].surrogate)
        self.general_surrogate, self.conditional_target = modes[0].surrogate, None
        if plan.is_augmented:
            conditional, selection = row_pass.allocate_gaussian(), plan.selection & RowSelection.GENERAL
            surrogate = row_pass.allocate_gaussian() if selection else conditional
            self.conditional_target = Target(
                selection=selection, has_conditional=True, conditional=conditional, surrogate=surrogate, version=0
            )
        self.histograms = {
            node: HistogramProposal(edges=np.zeros(0), cumulative=np.zeros(0), scale=1.0)
            for update in plan.updates
            for node in update.nodes.tolist()
        }
        self.scans = [ScanKernels(self, scan) for scan in plan.scans]
        # The classes of a large softmax take turns, so that the time of a transition is linear in their number.
        can_rotate = boost and not plan.has_local_scales
        self.scan_stride = max(1, can_rotate * math.ceil(len(self.scans) / MAX_SCANNED_CLASS_COUNT))
        self.blocks = [BlockKernels(self, update, self.target, RELAXATION * boost) for update in plan.updates]
        self.set_surrogate(modes[0].surrogate, modes[0].position.node_values)
        self.set_modes(modes)
        self.sparse_sweep = allocate_sparse_sweep(plan.model, plan.sparse_directions) if boost else None
        self.reflection = (
            None
            if polyhedron is None
            else ReflectiveHmc.allocate_arrays(plan.blocks[0], polyhedron, apply_reflective_hmc)
        )
        self.directional_slice, self.unbounded = None, unbounded
        if unbounded is not None:
            self.directional_slice = DirectionalSlice(
                apply=slice_along_lines,
                evaluate_step=evaluate_line_step,
                target=self.target,
                elements=as_unsigned(unbounded.elements),
                history=unbounded.history.copy(),
                line_count=1 + min(2 * len(unbounded.elements), MAX_LINE_COUNT),
                direction=np.empty(len(unbounded.elements)),
            )

    @property
    def has_tail_kernels(self) -> bool:
        """Whether kernels cross the tails that separation or a sparse column gives x, where trajectories diverge."""
        return bool(self.directional_slice or self.reflection or self.sparse_sweep)

    def _build_target(self, surrogate: GaussianLikelihood) -> Target:
        """Return the posterior as a target. Its version is negative, and those that compiled code gives are not."""
        self._last_version = version = self._last_version - 1
        return Target(
            selection=self.plan.selection,
            has_conditional=False,
            conditional=surrogate,
            surrogate=surrogate,
            version=version,
        )

    def set_surrogate(self, surrogate: GaussianLikelihood, node_values: Floats) -> None:
        """Replace the surrogate of all rows, and that of the rows without ω."""
        self.target.surrogate, self.target.version = surrogate, self._build_target(surrogate).version
        if self.plan.selection == RowSelection.ALL:
            general = self.plan.model.row_pass.expand_at(surrogate.center, node_values, selection=RowSelection.GENERAL)
            for scan in self.scans:
                scan.auxiliary_draw.general_surrogate = general  # type: ignore[union-attr]

    def set_modes(self, modes: Sequence[ConditionalMode]) -> None:
        """Replace the modes between which the chain jumps."""
        targets = (
            [self._build_target(mode.surrogate) for mode in modes[:MAX_MAPPED_MODE_COUNT]] if len(modes) > 1 else []
        )
        self.line_jumps = list(build_line_jumps(self.plan.model, modes, self.target))
        self.mode_jumps = [
            ModeJump(
                apply=jump_between_modes,
                target=self.target,
                modes=[WhitenedBlock.allocate_arrays(block, target, False) for target in targets],
            )
            for block in (self.plan.blocks if targets else ())
        ]

    def build_schedule(self, counts: RepeatCounts) -> Schedule:
        entries, period = [], counts.scan_period * self.scan_stride
        for index, scan in enumerate(self.scans):
            for entry in scan.list_entries(counts._replace(scan_period=period), self.boost):
                entry.phase = index % self.scan_stride * counts.scan_period
                entries.append(entry)
        entries *= counts.scan_count
        for block in self.blocks:
            if isinstance(block.block_kernel, SplitHmc):
                block.block_kernel.reports_conditioning = not self.plan.is_augmented or period > 1
        for block in self.blocks + [block for scan in self.scans for block in scan.blocks]:
            if isinstance(block.block_kernel, SplitHmc):
                block.block_kernel.reports_divergences = not self.has_tail_kernels
        has_rounds = self.boost or not self.plan.is_augmented
        blocks = [block for block in self.blocks if has_rounds or np.isin(block.nodes, self.plan.fixed_nodes).any()]
        for block in blocks:
            entries += block.list_coordinate_entries(Category.OTHER, 1, 1 if block.has_long_tail else COORDINATE_PERIOD)
        for block in blocks * counts.round_count:
            entries += block.list_theta_entries(Category.THETA, counts.proposal_count)
            entries += block.list_block_entries(Category.BLOCK) * has_rounds
        for category, count in zip(NUTS_CATEGORIES, counts.nuts_counts, strict=True):
            nuts_kernels = [block.nuts_kernels[category] for block in self.blocks if category in block.nuts_kernels]
            entries += [ScheduleEntry(kernel=kernel, category=category) for kernel in nuts_kernels] * count
        if self.reflection is not None:
            entries += [ScheduleEntry(kernel=self.reflection, category=Category.REFLECTION)] * counts.reflection_count
        others: list[tuple[Kernel, int]] = [(kernel, 1) for kernel in [self.sparse_sweep] if kernel is not None]
        others += [(kernel, 2) for kernel in (*self.mode_jumps, *self.line_jumps)]
        entries += [
            ScheduleEntry(kernel=kernel, category=Category.OTHER, repeat_count=repeat_count)
            for kernel, repeat_count in others
        ]
        if self.directional_slice is not None:
            entries.append(
                ScheduleEntry(kernel=self.directional_slice, category=Category.OTHER, period=counts.line_period)
            )
        return Schedule(entries=entries * counts.thinning)
