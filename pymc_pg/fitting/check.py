"""The check of every approximation: its marginals against the posterior's, and the evidence.

The posterior is the importance sample if enough of its draws are effective. Those weights degenerate with the dimension
even where every marginal is right, and the posterior is then a short run of the exact sampler. A large model
is spared both if the terms that its fit omits are small.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np

from pymc_pg.approximation.importance import estimate_log_mean, resample_indices
from pymc_pg.errors import UnsupportedModelError
from pymc_pg.fitting.bridge import MAX_BRIDGE_DIMENSION, estimate_by_bridge
from pymc_pg.fitting.marginal_errors import LEVELS, MIN_EFFECTIVE_DRAWS, ErrorCategory, MarginalCheck, MarginalError
from pymc_pg.fitting.methods import Fit
from pymc_pg.fitting.psis import PsisDiagnostics
from pymc_pg.fitting.reference_run import CHAIN_COUNT, ReferenceRun
from pymc_pg.frontend.labels import build_variable_labels
from pymc_pg.results.convergence import compute_ess_and_r_hat
from pymc_pg.results.transforms import constrain_draws

MAX_START_CANDIDATE_COUNT = 50
MONITORED_ELEMENT_COUNT = 8  # of each variable, for its effective sample size
MIN_CHAIN_EFFECTIVE_DRAWS = 40  # with fewer, the sampler confirms nothing
MAX_UNBUDGETED_LENGTH = 400  # up to which chains grow toward enough effective draws whatever their cost
MAX_ESTIMATED_ERROR = 0.25
MAX_EVIDENCE_ERROR = 0.045  # of its logarithm, so that it is within 0.1


class FitCheck:
    """What importance sampling and the exact sampler say about an approximation."""

    def __init__(self, fit: Fit, values: Mapping[str, np.ndarray], rng: np.random.Generator) -> None:
        """`values` holds the value variables of all draws of `fit`."""
        self.target, self.sample, self.values, self.rng = fit.target, fit.sample, values, rng
        self.diagnostics = PsisDiagnostics.from_sample(fit.sample)
        self._can_use_weights = self.diagnostics.is_reliable and not fit.is_truncated
        self._estimated_error = fit.estimated_error
        self.reference_name = "importance sampling"

    @cached_property
    def _run(self) -> ReferenceRun | None:
        """None if the sampler refuses the model."""
        count = min(MAX_START_CANDIDATE_COUNT, self.sample.approximation_count)
        points = ({name: array[index] for name, array in self.values.items()} for index in range(count))
        with suppress(UnsupportedModelError):
            return ReferenceRun(self.target.assign_to_sampler(), points, self.rng)
        return None

    @np.errstate(all="ignore")
    def _constrain_values(self, values: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Return the continuous free variables, which do not depend on the missing outcomes."""
        model, count = self.target.model, len(next(iter(values.values())))
        initial = {name: np.broadcast_to(x, (count, *x.shape)) for name, x in self.target.graph.initial_point.items()}
        rvs = [rv for rv in model.free_RVs if model.rvs_to_values[rv].name in self.values]
        return constrain_draws(model, initial | dict(values), rvs)

    def list_warnings(self) -> list[str]:
        """Return the reasons not to trust the approximation."""
        if self._estimated_error < MAX_ESTIMATED_ERROR:
            self.reference_name = "expansion"
            return []
        draws, diagnostics = self._constrain_values(self.values), self.diagnostics
        check = MarginalCheck({name: array[: self.sample.approximation_count] for name, array in draws.items()})
        errors = None
        if self._can_use_weights:
            indices = resample_indices(diagnostics.weights, len(diagnostics.weights), self.rng)
            reference = {name: array[indices] for name, array in draws.items()}
            errors = check.compute_errors(reference, dict.fromkeys(draws, diagnostics.effective_draws))
        if (errors is None or not _is_decided(errors)) and self._run is not None:
            errors, min_count = self._compare_with_sampler(check, self._run)
            self.reference_name = "sampler"
            # On a cluster the budget allows only the shortest run, and a nested fit lacks its correction.
            if (min_count < MIN_CHAIN_EFFECTIVE_DRAWS or self._run.lowered.is_distributed) and not _is_decided(errors):
                return [f"it could not be confirmed, since a short exact run gave only {min_count:.0f} effective draws"]
        if errors is None:
            return [f"it could not be confirmed, since {diagnostics.describe_failure()}"]
        poor = [error for error in errors if error.is_poor]
        return [
            error.format_message(
                build_variable_labels(self.target.model, error.name, draws[error.name].shape[1:])[error.flat_index]
            )
            for error in poor[:2]
        ]

    def _compare_with_sampler(self, check: MarginalCheck, run: ReferenceRun) -> tuple[list[MarginalError], float]:
        """Extend `run` until the result is clear. Return the errors, and the smallest effective sample size."""
        while True:
            reference = self._constrain_values(run.compute_values())
            counts = _estimate_effective_counts({name: reference[name] for name in check.quantiles})
            errors, min_count = check.compute_errors(reference, counts), min(counts.values())
            if _is_decided(errors) and min_count >= MIN_CHAIN_EFFECTIVE_DRAWS:
                return errors, min_count
            # An undecided run that is shorter could miss an error of half a standard deviation.
            is_too_short = min_count < (
                MIN_CHAIN_EFFECTIVE_DRAWS if run.lowered.is_distributed else MIN_EFFECTIVE_DRAWS
            )
            if not (run.is_within_budget or (is_too_short and run.length < MAX_UNBUDGETED_LENGTH)):
                return errors, min_count
            run.double_length()

    def estimate_evidence(self) -> tuple[float, float, str]:
        """Return the log evidence, its standard error and the method. If none is accurate: NaN, ∞ and the reason."""
        if not self.target.has_exact_determinants:
            return math.nan, math.inf, "No accurate estimate is available: the determinant is itself estimated."
        estimate, error = estimate_log_mean(self.sample.log_ratios)
        error = math.hypot(error, self.sample.normalizer_error)
        if self._can_use_weights and error < MAX_EVIDENCE_ERROR:
            return estimate, error, "importance sampling"
        reason = self.diagnostics.describe_failure()
        if (dimension := self.target.effect_count + len(self.target.initial_theta)) > MAX_BRIDGE_DIMENSION:
            reason += f", and {dimension:,} parameters are too many for bridge sampling"
        elif (run := self._run) is not None:
            estimate, error = estimate_by_bridge(run, MAX_EVIDENCE_ERROR / 2, self.rng)
            if error < MAX_EVIDENCE_ERROR:
                return estimate, error, "bridge sampling"
            reason += f", and bridge sampling has a standard error of {error:.2g}"
        return math.nan, math.inf, f"No accurate estimate is available: {reason}."


def _is_decided(errors: Sequence[MarginalError]) -> bool:
    """Weights and short chains can miss a tail with no sign of it, so a fit that seems too wide needs more draws."""
    is_poor = any(error.category is ErrorCategory.POOR and not (error.is_width and error.value > 0) for error in errors)
    return is_poor or all(error.category is ErrorCategory.ACCURATE for error in errors)


@np.errstate(all="ignore")
def _estimate_effective_counts(draws: Mapping[str, np.ndarray]) -> dict[str, float]:
    """Return each variable's effective sample size: the smallest, in the bulk or a tail, of a few elements."""
    chains = [array.reshape(CHAIN_COUNT, len(array) // CHAIN_COUNT, -1) for array in draws.values()]
    chains = [array[..., :: math.ceil(array.shape[2] / MONITORED_ELEMENT_COUNT)] for array in chains]
    joined = np.concatenate(chains, axis=2, dtype=float)
    lower, upper = np.quantile(joined, LEVELS[::2], axis=(0, 1))
    statistics = np.dstack([joined, joined <= lower, joined >= upper])
    counts = compute_ess_and_r_hat(statistics)[0].reshape(3, -1).min(axis=0)
    counts = np.clip(np.nan_to_num(counts), 1, joined[..., 0].size)
    starts = np.cumsum([0, *(array.shape[2] for array in chains[:-1])])
    return dict(zip(draws, np.minimum.reduceat(counts, starts).tolist(), strict=True))
