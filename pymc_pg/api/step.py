"""The PyMC step method."""

import inspect
import multiprocessing
import multiprocessing.forkserver
import pickle
import traceback
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import pymc as pm
from pymc.step_methods.compound import BlockedStep, StepMethodState
from pymc.step_methods.state import dataclass_state
from pymc.util import get_random_generator, get_value_vars_from_user_vars
from pytensor.graph.basic import Variable

from pymc_pg.api.chains import (
    Point,
    build_sampler,
    compute_draws,
    initialize_chain,
    list_initialized_names,
    list_statistics,
    read_model,
)
from pymc_pg.api.change_detection import ModelSnapshot
from pymc_pg.frontend.assignment import VariableAssignment
from pymc_pg.frontend.bambi_adapter import ModelLike, resolve_model
from pymc_pg.latent.model import Position
from pymc_pg.mcmc.chain import Chain
from pymc_pg.mcmc.driver import run_automatic_warmup
from pymc_pg.mcmc.plan import DEFAULT_TARGET_ACCEPTANCE
from pymc_pg.mcmc.transition import Trace
from pymc_pg.progress import log_progress
from pymc_pg.runtime import cost_model
from pymc_pg.runtime.resources import count_cores, limit_threads

DEFAULT_TUNE = 120
LONG_TUNE = 400  # beside other samplers, where warmup cannot extend itself, if θ needs NUTS
LAST_VISIBLE_WINDOW_END = 100
MAX_BATCH_SIZE = 256
BATCH_NS = 2e7  # of passes over the rows
PRELOADED_MODULE = "pymc_pg.api.worker_preload"


@dataclass_state
class PolyaGammaGibbsState(StepMethodState):
    """What `sampling_state` saves. `checkpoint` is for resuming within one release, not for storage."""

    tune: bool
    checkpoint: bytes


class DrawBuffer:
    """A chain, and the draws that it has made ahead of `step`'s calls.

    Transitions are made a batch at a time, because PyMC's work between draws would evict them from the CPU's caches.
    """

    def __init__(self, chain: Chain, batch_size: int, can_extend_warmup: bool) -> None:
        self.can_extend_warmup, self.hidden_count = can_extend_warmup, 0
        self.chain, self.batch_size = chain, batch_size
        self.trace, self.next_index = Trace.allocate_arrays(chain.model, batch_size), 0
        self.draws: Point = {}
        self.statistics: dict[str, list[Any]] = {}
        self.serialized_point: list[bytes] = []  # the last one returned

    def extend_warmup(self) -> None:
        """Make further warmup transitions, which `step` does not return, until adaptation has settled."""
        chain, start = self.chain, self.chain.iteration
        run_automatic_warmup(chain, self.trace, keeps_draws=False)
        self.can_extend_warmup, self.hidden_count = False, chain.iteration - start

    def get_last_position(self) -> Position:
        """Return the position of the last draw that was returned."""
        row = self.next_index - 1
        return Position(
            self.chain.model.tape.evaluate_nodes(self.trace.inputs[row]), np.append(self.trace.coefficients[row], 1.0)
        )


class PolyaGammaGibbs(BlockedStep):
    """Pólya-Gamma Gibbs sampling, with further exact kernels, for regressions and hierarchical models.

    For logistic, negative binomial and softmax rows, every transition draws a weight ω for each row, moves the
    hyperparameters with the coefficients integrated out, and draws the coefficients in closed form (Polson, Scott and
    Windle 2013). Other likelihoods get Hamiltonian proposals from a Gaussian approximation.

    Parameters
    ----------
    vars : list of variables, optional
        The variables to sample. By default the step takes all that it can, and PyMC gives the rest to its
        usual samplers. `explain` shows the division.
    model : pymc.Model or bambi.Model, optional
        By default, the model of the enclosing `with` block.
    boost : bool, default True
        Add exact moves that keep rare events and separated data mixing. `False` is the textbook sampler.
    target_accept : float, default 0.8
        The acceptance rate of NUTS, where the step uses it. Raise it if there are divergences.
    rng : seed or numpy.random.Generator, optional
        For calling `step` yourself. `pm.sample` replaces it with a stream from `random_seed`.

    Raises
    ------
    UnsupportedModelError
        If the model, or one of `vars`, does not have a form that can be sampled exactly.
    ImproperPosteriorError
        If flat priors leave the posterior without a finite mass.
    ValueError
        If the data or a parameter is invalid.

    Examples
    --------
    >>> with model:
    ...     idata = pm.sample(step=pg.PolyaGammaGibbs())
    """

    name = "polya_gamma_gibbs"
    _state_class = PolyaGammaGibbsState

    def __new__(cls, *args: Any, **kwargs: Any) -> PolyaGammaGibbs:
        # BlockedStep's own would keep the arguments, and add some that `__init__` does not take.
        return object.__new__(cls)

    def __getnewargs_ex__(self) -> tuple[tuple, dict]:
        return (), {}

    def __init__(
        self,
        vars: Sequence[Variable] | Variable | None = None,
        *,
        model: ModelLike | None = None,
        boost: bool = True,
        target_accept: float = DEFAULT_TARGET_ACCEPTANCE,
        rng: Any = None,
    ) -> None:
        self.model, self.boost, self.tune = resolve_model(model), boost, True
        self.target_accept, self._requested = target_accept, None
        if vars is not None:
            self._requested = [
                self.model.values_to_rvs[value] for value in get_value_vars_from_user_vars(vars, self.model)
            ]
        self._initvals_names: set[str] | None = None  # known only within a run of `pm.sample`
        self._buffer: DrawBuffer | None = None
        self._tune_count: int | None = None
        self._remaining_count = 0  # of that run's transitions
        self.rng = get_random_generator(rng, copy=False)
        self._read_model()

    def _read_model(self) -> None:
        """Read the model. If that raises, the step is unchanged."""
        assignment = read_model(self.model, self._requested, self.boost)
        sampler = build_sampler(
            assignment,
            self.boost,
            requires_scan=True,
            draw_ns=cost_model.STEP_DRAW_NS,
            target_accept=self.target_accept,
        )
        self._assignment, self._sampler, self._snapshot = assignment, sampler, ModelSnapshot(assignment.lowered.graph)
        self._vars = [self.model.rvs_to_values[rv] for rv in self.model.free_RVs if rv not in assignment.unassigned]
        imputed = [missing.value for missing in assignment.lowered.missing]
        self._tracked_names = [value.name for value in self.model.value_vars if value not in imputed]
        self._buffer = None
        is_long = assignment.plan.requires_nuts and assignment.unassigned
        self.default_tune_steps = LONG_TUNE if is_long else DEFAULT_TUNE
        self._statistics = list_statistics(assignment)
        dtypes = {name: dtype for name, (_, dtype) in self._statistics.items()}
        self.stats_dtypes = [dtypes]
        self.stats_dtypes_shapes: dict[str, Any] = {name: (dtype, []) for name, dtype in dtypes.items()}

    def _follow_model(self, is_thorough: bool = True) -> None:
        """Read the model again if it or its data have changed."""
        if not self._snapshot.is_current(self.model, is_thorough):
            self._read_model()

    @property
    def assignment(self) -> VariableAssignment:
        """The current model, divided between the step and PyMC's other samplers."""
        self._follow_model()
        return self._assignment

    @property
    def vars(self) -> list[Variable]:
        """The value variables that the step samples.

        `pm.sample` reads this before it starts any worker, so it is also where the step prepares for a run.
        """
        self._follow_model()
        if (arguments := _find_sample_arguments()) is not None:
            self._prepare_run(arguments)
        return self._vars

    def _prepare_run(self, arguments: dict[str, Any]) -> None:
        # PyMC passes a step its start alone, which cannot show that `initvals` asked for the default point.
        self._initvals_names = list_initialized_names(self.model, arguments["initvals"])
        with log_progress("Compiling the Markov kernels, which happens only on the first run"):
            self._sampler.precompile_transition()
        if "forkserver" in multiprocessing.get_all_start_methods():
            modules = multiprocessing.forkserver._forkserver._preload_modules  # type: ignore[attr-defined]
            multiprocessing.set_forkserver_preload(list(dict.fromkeys([PRELOADED_MODULE, *modules])))

    def setup_chain(self, rng: Any, tune: int, draws: int) -> None:
        """Begin a new chain, of `tune` warmup transitions and then `draws` others."""
        self._follow_model()
        self.rng, self.tune, self._buffer = get_random_generator(rng, copy=False), True, None
        self._tune_count, self._remaining_count = tune, tune + draws

    def step(self, point: Point) -> tuple[Point, list[dict[str, Any]]]:
        """Return the next draw."""
        self._follow_model(is_thorough=self._remaining_count <= 0)
        if (buffer := self._buffer) is None:
            with _limit_worker_threads():
                buffer = self._buffer = self._start_chain(point)
        elif self._serialize_point(point) != buffer.serialized_point:  # batches end once anything else moves the point
            buffer.chain.set_position(self._assignment.lowered.build_position(point, buffer.get_last_position()))
            buffer.batch_size, buffer.next_index = 1, buffer.trace.length
        if buffer.next_index == buffer.trace.length:
            with _limit_worker_threads():
                self._fill_buffer(buffer)
        row = buffer.next_index
        point = point | {name: draws[row, ...] for name, draws in buffer.draws.items()}
        buffer.next_index, buffer.serialized_point = row + 1, self._serialize_point(point)
        self._remaining_count -= 1
        return point, [{name: values[row] for name, values in buffer.statistics.items()}]

    def _fill_buffer(self, buffer: DrawBuffer) -> None:
        chain, trace, count = buffer.chain, buffer.trace, buffer.batch_size
        if self.tune:
            if buffer.can_extend_warmup and chain.iteration == LAST_VISIBLE_WINDOW_END:
                buffer.extend_warmup()
            count = min(
                count,
                (LAST_VISIBLE_WINDOW_END if buffer.can_extend_warmup else self._tune_count or 0)
                - chain.iteration
                + buffer.hidden_count,
            )
        if self._remaining_count > 0:
            count = min(count, self._remaining_count)
        trace.length = buffer.next_index = 0
        chain.append_transitions(trace, max(count, 1), self.tune)
        rows = slice(trace.length)
        draws = compute_draws(self._assignment.lowered, trace.coefficients[rows], trace.inputs[rows], self.rng)
        buffer.draws = {value.name: draws[value.name] for value in self._vars}
        buffer.statistics = {
            name: getattr(trace, field)[rows].astype(dtype).tolist()
            for name, (field, dtype) in self._statistics.items()
        }

    def _serialize_point(self, point: Point) -> list[bytes]:
        return [point[name].tobytes() for name in self._tracked_names]

    def _start_chain(self, point: Point) -> DrawBuffer:
        assignment, default = self._assignment, self._assignment.lowered.graph.initial_point
        names = self._initvals_names
        if names is None or self._remaining_count <= 0:  # PyMC's initial point can differ from ours by rounding
            names = {name for name in default if not np.allclose(point[name], default[name], rtol=1e-6, atol=1e-12)}
            names |= list_initialized_names(self.model, None)
        tune = self.default_tune_steps if self._tune_count is None else self._tune_count
        is_automatic = self.boost and tune == DEFAULT_TUNE and not assignment.unassigned
        chain = initialize_chain(assignment, self._sampler, point, names, None if is_automatic else tune, self.rng)
        work_ns = 10 * assignment.plan.model.row_pass.pass_cost + sum(
            block.factor_cost_ns for block in assignment.plan.blocks
        )
        return DrawBuffer(
            chain, 1 if assignment.unassigned else int(min(MAX_BATCH_SIZE, 1 + BATCH_NS / (1 + work_ns))), is_automatic
        )

    @property
    def checkpoint(self) -> bytes:
        """The chain's position and all that it has adapted."""
        return b"" if self._buffer is None else pickle.dumps((self._buffer, self._tune_count, self._remaining_count))

    @checkpoint.setter
    def checkpoint(self, saved: bytes) -> None:
        self._buffer = None
        if saved:
            self._buffer, self._tune_count, self._remaining_count = pickle.loads(saved)


def _limit_worker_threads() -> AbstractContextManager[None]:
    """PyMC does not tell a step how many chains run beside it. By default it runs up to four."""
    return nullcontext() if multiprocessing.parent_process() is None else limit_threads(max(1, count_cores() // 4))


def _find_sample_arguments() -> dict[str, Any] | None:
    """Return the local variables of the enclosing call of `pm.sample`, if there is one."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return next((frame.f_locals for frame in frames if frame.f_code is inspect.unwrap(pm.sample).__code__), None)
