"""One Markov chain: where it starts, and the calls into the compiled loop."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pymc_pg.errors import UnsupportedModelError
from pymc_pg.latent.model import Position, evaluate_prior
from pymc_pg.latent.modes import ConditionalMode, find_conditional_modes
from pymc_pg.mcmc.adaptation import Adaptation
from pymc_pg.mcmc.kernels.directional_slice import UnboundedElements, find_unbounded_elements
from pymc_pg.mcmc.kernels.mode_jump import MAX_SEARCHED_MODE_COUNT
from pymc_pg.mcmc.kernels.reflective_hmc import Polyhedron, find_polyhedron
from pymc_pg.mcmc.plan import Plan
from pymc_pg.mcmc.schedule import KernelSet
from pymc_pg.mcmc.state import STALE, ChainContext, ChainState, TransitionInfo, Workspace
from pymc_pg.mcmc.transforms import transform_draws
from pymc_pg.mcmc.transition import ILL_CONDITIONED_MESSAGE, Status, Trace, run_transitions
from pymc_pg.numerics.arrays import Ints
from pymc_pg.numerics.random import create_rng
from pymc_pg.runtime.jit import link_functions

DISPERSION = 1.5  # of a start, in posterior standard deviations
MODE_TEMPERING = 0.25  # the power of a mode's mass that gives the probability of starting there


class PosteriorShape(NamedTuple):
    """What a search finds out about the coefficients at one θ."""

    modes: list[ConditionalMode]
    unbounded: UnboundedElements | None
    polyhedron: Polyhedron | None = None


@dataclass(frozen=True)
class Sampler:
    """What all chains of a run share."""

    plan: Plan
    initial_position: Position
    boost: bool  # whether to apply the kernels with ω integrated out
    requires_scan: bool  # whether every transition draws ω, and then the coefficients in closed form
    draw_ns: float  # the time that a draw costs outside the transition

    def find_shape(self, position: Position) -> PosteriorShape:
        """Search at the θ of `position`. Without any θ, all chains share one search."""
        return self._search_modes(position) if len(self.plan.model.tape.inputs) else self._initial_shape

    def share_search(self) -> None:
        """Run the search now if chains can share it, so that their threads do not each run it."""
        if not len(self.plan.model.tape.inputs):
            self.find_shape(self.initial_position)

    @cached_property
    def _initial_shape(self) -> PosteriorShape:
        return self._search_modes(self.initial_position)

    def _search_modes(self, position: Position) -> PosteriorShape:
        model, blocks = self.plan.model, self.plan.blocks
        modes = find_conditional_modes(model, blocks, position, MAX_SEARCHED_MODE_COUNT)
        if not self.boost:
            return PosteriorShape(modes, None)
        if (polyhedron := find_polyhedron(blocks[0], modes[0])) is not None:
            return PosteriorShape(modes, None, polyhedron)
        return PosteriorShape(modes, find_unbounded_elements(model, blocks, modes[0]))

    def build_chain(self, shape: PosteriorShape, start: Position, tune: int | None, rng: np.random.Generator) -> Chain:
        return Chain(self, shape, start, tune, rng)

    def precompile_transition(self) -> None:
        """Compile or load the kernels, once, so that worker processes find them ready."""
        if "_initial_shape" not in vars(self):
            Chain(self, self._initial_shape, self.initial_position, 0, np.random.default_rng(0))
            link_functions(run_transitions, *[transform_draws] * len(self.plan.inputs))

    def jitter_theta(self, position: Position, nodes: Ints, rng: np.random.Generator) -> Position:
        """Return `position` with random changes of the elements of θ at `nodes`, unless they make its density zero."""
        model = self.plan.model
        for size in (1.5, 0.5, 0.1, 0.01) if len(nodes) else ():
            theta = position.node_values[nodes] + rng.uniform(-size, size, len(nodes))
            jittered = Position(model.tape.update_inputs(position.node_values, nodes, theta), position.x)
            if jittered.compute_log_density(model) > -math.inf:
                return jittered
        return position

    def draw_dispersed_start(self, shape: PosteriorShape, rng: np.random.Generator) -> Position:
        """Return a random position near one of the modes, more widely spread than the posterior."""
        model, log_masses = self.plan.model, np.array([mode.log_mass for mode in shape.modes])
        position, surrogate, _ = shape.modes[np.argmax(MODE_TEMPERING * log_masses + rng.gumbel(size=len(log_masses)))]
        for block in self.plan.blocks:
            if (factor := block.factorize_precision(surrogate, position.node_values)) is not None:
                step = rng.normal(0, DISPERSION, block.size)
                # Where the posterior is skewed, a draw can land where its density is far below the surrogate's.
                min_log_density = position.compute_log_density(model) - DISPERSION**2 * (block.size + 10)
                trials = (block.add_whitened_step(factor, position, step / 2**k) for k in range(10))
                position = next(
                    (trial for trial in trials if trial.compute_log_density(model) > min_log_density), position
                )
        return position


class Chain:
    """Makes transitions that leave the posterior invariant, once warmup has ended."""

    def __init__(
        self, sampler: Sampler, shape: PosteriorShape, start: Position, tune: int | None, rng: np.random.Generator
    ) -> None:
        """With `tune` None, windows double until the caller ends warmup."""
        self.model = model = sampler.plan.model
        kernels = KernelSet(sampler.plan, sampler.boost, *shape)
        point, proposal = (model.allocate_point(start.node_values.copy(), start.x.copy()) for _ in range(2))
        workspace = Workspace(
            proposal=proposal,
            rows=model.row_pass.allocate_workspace(rng),
            gaussian_work=kernels.target.surrogate.allocate_work(),
            gradient=np.empty(model.row_pass.column_count),
        )
        state = ChainState(point=point, rng=create_rng(rng))
        self.context = ChainContext(prior=model.prior_data, state=state, workspace=workspace, info=TransitionInfo())
        self.set_position(start)
        self.adaptation = Adaptation(
            kernels, self.context, tune, sampler.requires_scan, sampler.draw_ns, sampler.plan.target_acceptance
        )

    @property
    def iteration(self) -> int:
        return self.context.state.iteration

    @property
    def is_settled(self) -> bool:
        """Whether automatic warmup may end."""
        return self.adaptation.is_settled

    def set_position(self, position: Position) -> None:
        state = self.context.state
        state.point.node_values[:], state.point.x[:] = position.node_values, position.x
        evaluate_prior(self.context.prior, state.point)
        state.version += 1
        state.theta_version, state.target_version = state.version, STALE

    def append_transitions(self, trace: Trace, count: int, is_warmup: bool) -> None:
        """Append `count` transitions to `trace`, or fewer if another thread stops it."""
        adaptation, stop = self.adaptation, self.iteration + count
        while self.iteration < stop and not trace.is_stopped:
            start, end = trace.length, int(min(stop, adaptation.next_window_end)) if is_warmup else stop
            previous_inputs = self.context.state.point.node_values[trace.input_nodes]
            with self.model.row_pass.share_chunks(self.context.workspace.rows):
                status = run_transitions(
                    adaptation.schedule, self.context, adaptation.sums, is_warmup, trace, end - self.iteration
                )
            if status == Status.ILL_CONDITIONED:
                raise UnsupportedModelError(ILL_CONDITIONED_MESSAGE)
            if (slowest := adaptation.slowest_input) is not None:
                trace.theta_jumps[start : trace.length] = slowest.compute_jumps(
                    previous_inputs, trace.inputs[start : trace.length]
                )
            if is_warmup:
                adaptation.record_draws(trace, start)
                if self.iteration == adaptation.next_window_end:
                    adaptation.finish_window()
