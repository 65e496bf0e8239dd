"""Subsampling is exact: its bounds hold, and its draws match quadrature where the posterior is visibly skewed."""

import numpy as np
import pymc as pm
import pytest
from reference import (
    MAX_Z_SCORE,
    assert_cdf,
    assert_matches_quadrature,
    assert_same_posterior,
    log_binomial,
    sample_on_threads,
)
from scipy import special, stats

from pymc_pg.latent.model import Position
from pymc_pg.likelihoods.log_linear import LogLinear
from pymc_pg.likelihoods.logistic import Logistic, NegativeBinomial
from pymc_pg.likelihoods.probit import Probit
from pymc_pg.likelihoods.softmax import Softmax
from pymc_pg.mcmc import reduction, subsampled_chain
from pymc_pg.mcmc.transition import Trace
from pymc_pg.rows import remainder
from pymc_pg.rows.likelihood import PerRow

X = np.random.default_rng(0).normal(0.3, 1, 120)
EXPOSURE = np.random.default_rng(1).uniform(0.5, 2, len(X))


@pytest.fixture
def chains(monkeypatch):
    """The chains that have been given an exact subsampled test."""
    recorded, add_test = [], subsampled_chain.SubsampledChain.add_test

    def record_chain(chain, transition_count, is_trial):
        recorded.extend([] if is_trial else [chain])
        return add_test(chain, transition_count, is_trial)

    monkeypatch.setattr(subsampled_chain.SubsampledChain, "add_test", record_chain)
    return recorded


@pytest.fixture
def forced_chains(monkeypatch, chains):
    """Subsample every row, however few there are."""
    monkeypatch.setattr(subsampled_chain, "MIN_PASS_NS", 0)
    monkeypatch.setattr(subsampled_chain, "MIN_ROWS_PER_COLUMN", 1)
    monkeypatch.setattr(subsampled_chain, "is_subsampling_better", lambda *_: True)
    monkeypatch.setattr(subsampled_chain, "compute_max_row_count", lambda _: 2000.0)
    monkeypatch.setattr(remainder, "MIN_EXACT_BOUND", np.inf)
    monkeypatch.setattr(remainder, "MIN_EXACT_SCALE", np.inf)
    return chains


def define_priors():
    return pm.Normal("a", -1, 3), pm.Normal("b", 0.5, 2)


def add_priors(compute_rows):
    def compute_log_density(a, b):
        rows = compute_rows(a[..., None], b[..., None])
        return rows.sum(axis=-1) + stats.norm.logpdf(a, -1, 3) + stats.norm.logpdf(b, 0.5, 2)

    return compute_log_density


def define_binomial(rng):
    trials = rng.integers(1, 4, len(X))
    y, (a, b) = rng.binomial(trials, special.expit(X - 3.2)), define_priors()
    pm.Binomial("y", trials, logit_p=a + b * X, observed=y)
    return add_priors(lambda a, b: log_binomial(y, trials, a + b * X)), (-9, 0), (-2, 4)


def define_poisson(rng):
    y, (a, b) = rng.poisson(EXPOSURE * np.exp(X - 2.6)), define_priors()
    pm.Poisson("y", EXPOSURE * pm.math.exp(a + b * X), observed=y)
    return add_priors(lambda a, b: y * (a + b * X) - EXPOSURE * np.exp(a + b * X)), (-9, 0), (-2, 4)


def define_probit(rng):
    y, (a, b) = rng.normal(size=len(X)) < X - 1.6, define_priors()
    pm.Bernoulli("y", pm.math.invprobit(a + b * X), observed=y)
    return add_priors(lambda a, b: special.log_ndtr((2 * y - 1) * (a + b * X))), (-7, 0), (-1, 5)


def define_negative_binomial(rng):
    y, (a, b) = rng.poisson(np.exp(X - 2.4) * rng.gamma(2, 0.5, len(X))), define_priors()
    pm.NegativeBinomial("y", mu=pm.math.exp(a + b * X), alpha=2, observed=y)
    return add_priors(lambda a, b: log_binomial(y, y + 2, a + b * X - np.log(2))), (-8, 0), (-2, 4)


def define_learned_dispersion(rng):
    y = rng.poisson(np.exp(X / 2 + 0.5) * rng.gamma(1.5, 1 / 1.5, len(X)))
    a, b = pm.Normal("a", -1, 3), pm.Gamma("b", 3, 1.5)
    pm.NegativeBinomial("y", mu=pm.math.exp(a + X / 2), alpha=b, observed=y)

    def compute_log_density(a, b):
        alpha, mean = b[..., None], np.exp(a[..., None] + X / 2)
        rows = stats.nbinom.logpmf(y, alpha, alpha / (alpha + mean))
        return rows.sum(axis=-1) + stats.norm.logpdf(a, -1, 3) + stats.gamma.logpdf(b, 3, scale=1 / 1.5)

    return compute_log_density, (-0.5, 1.5), (0.3, 8)


def define_softmax(rng):
    y, (a, b) = rng.choice(3, len(X), p=[0.88, 0.05, 0.07]), define_priors()
    pm.Categorical("y", logit_p=pm.math.stack([0 * X, a * EXPOSURE, b + a * X / 4], axis=1), observed=y)

    def compute_rows(a, b):
        logits = np.stack(np.broadcast_arrays(0 * X, a * EXPOSURE, b + a * X / 4))
        return np.choose(y, logits) - special.logsumexp(logits, axis=0)

    return add_priors(compute_rows), (-7, 0), (-6, 0)


def define_learned_scale(rng):
    y, b = rng.logistic(size=len(X)) < X - 2.5, pm.Gamma("b", 6, 2)
    pm.Bernoulli("y", logit_p=pm.Normal("a", -1, b) + X, observed=y)

    def compute_log_density(a, b):
        rows = log_binomial(y, 1, a[..., None] + X)
        return rows.sum(axis=-1) + stats.norm.logpdf(a, -1, b) + stats.gamma.logpdf(b, 6, scale=0.5)

    return compute_log_density, (-7, 0), (0.05, 14)


def assert_exact(define, **settings):
    with pm.Model() as model:
        compute_log_density, *ranges = define(np.random.default_rng(2))
    posterior = sample_on_threads(model, 4000, **settings).posterior
    assert_matches_quadrature([posterior["a"], posterior["b"]], compute_log_density, *ranges, point_count=90)


@pytest.mark.parametrize(
    "define",
    [
        define_binomial,
        define_poisson,
        define_probit,
        define_negative_binomial,
        define_learned_dispersion,
        define_softmax,
        define_learned_scale,
    ],
)
def test_draws_match_quadrature(define, forced_chains):
    assert_exact(define)
    first, _ = forced_chains
    assert first.test.sampled_row_count > 200
    assert first.test.full_test_count < 2000 * first.sampler.test_count


def test_draws_from_a_distant_start_without_warmup_match_quadrature(forced_chains):
    assert_exact(define_learned_scale, tune=0, initvals={"a": -30.0})
    assert forced_chains


def test_moves_outside_the_ball_read_all_rows(forced_chains, monkeypatch):
    monkeypatch.setattr(reduction, "RADIUS_MARGIN", 0.0)
    assert_exact(define_binomial)
    assert forced_chains[0].test.full_test_count > 2000


@pytest.mark.parametrize("define", [define_binomial, define_poisson])
def test_a_bound_that_is_too_small_is_detected(define, forced_chains, monkeypatch):
    monkeypatch.setattr(remainder, "ROUNDING_MARGIN", 0.25)
    with pytest.raises(AssertionError, match="not 0"):
        assert_exact(define)


def test_one_transition_leaves_the_posterior_invariant(forced_chains):
    with pm.Model() as model:
        compute_log_density, *ranges = define_binomial(rng := np.random.default_rng(2))
    sample_on_threads(model, 1, chains=1)
    grids = np.meshgrid(*(np.linspace(*ends, 200) for ends in ranges))
    points = np.stack(grids, axis=-1).reshape(-1, 2)
    starts = rng.choice(points, 6000, p=special.softmax(compute_log_density(*grids).ravel())) - [-1, 0.5]
    (chain,) = forced_chains
    trace = Trace.allocate_arrays(chain.model, len(starts))
    for start in starts:
        chain.set_position(Position(chain.context.state.point.node_values, np.append(start, 1)))
        super(subsampled_chain.SubsampledChain, chain).append_transitions(trace, 1, is_warmup=False)

    assert np.mean(trace.coefficients != starts) > 0.5
    for power in (1, 2, 3):
        changes = (trace.coefficients - starts.mean(axis=0)) ** power - (starts - starts.mean(axis=0)) ** power
        assert (abs(changes.mean(axis=0)) < MAX_Z_SCORE * stats.sem(changes)).all()


@pytest.mark.parametrize(
    ("likelihood", "predictor_count"),
    [
        (Logistic(PerRow(np.full(4000, 2.0)), PerRow(np.full(4000, 3.0)), PerRow(np.full(4000, 0.7))), 1),
        (LogLinear(PerRow(np.full(4000, 2.0)), PerRow(np.full(4000, 0.4))), 1),
        (Probit(PerRow(np.full(4000, 3.0))), 1),
        (NegativeBinomial(PerRow(np.arange(4000.0) % 9)), 2),
        (Softmax(np.tile([2.0, 0.0, 1.0], (4000, 1))), 3),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_bound_covers_the_third_derivative(likelihood, predictor_count):
    rng, radius, step = np.random.default_rng(0), 2.0, 1e-4
    contrasts, eta = likelihood.build_contrasts(predictor_count), rng.normal(0, 3, (predictor_count, 4000))
    scales = rng.exponential(0.3, (len(contrasts), 4000))
    offset, a, b, c = np.linalg.pinv(contrasts) @ (scales * rng.uniform(-2, 2, (4, *scales.shape)).clip(-1, 1))
    point = eta + radius * offset
    ahead, behind = (likelihood.compute_exact_curvature(point + t * c, np.zeros(0)) for t in (step, -step))
    rows, columns = np.tril_indices(predictor_count)
    products = (a[rows] * b[columns] + a[columns] * b[rows]) / (1 + (rows == columns))[:, None]
    actual = abs(((ahead - behind) * products).sum(axis=0)) / (2 * step)

    bounds = likelihood.bound_third_derivative(eta, scales, radius)

    assert (actual <= bounds * (1 + 1e-4) + 1e-9).all()
    assert (actual > 0.2 * bounds).any()


def test_rare_events_and_a_separated_rare_column_are_subsampled_by_default(chains):
    """Given the intercept, the indicator's coefficient depends on its own rows alone, so quadrature factorizes."""
    rng, row_count = np.random.default_rng(0), 150_000
    offset, is_rare = rng.normal(0, 0.5, row_count), np.arange(row_count) % 3750 == 0
    y = (rng.logistic(size=row_count) < offset - 7) & ~is_rare
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=offset + pm.Normal("a", -1, 3) + pm.Normal("b", 0.5, 10) * is_rare, observed=y)

    def compute_log_density(a, b):
        common = [log_binomial(y[~is_rare], 1, value + offset[~is_rare]).sum() for value in a[:, 0]]
        rare = log_binomial(0, 1, (a + b)[..., None] + offset[is_rare]).sum(axis=-1)
        return np.c_[common] + rare + stats.norm.logpdf(a, -1, 3) + stats.norm.logpdf(b, 0.5, 10)

    posterior = sample_on_threads(model).posterior

    assert_matches_quadrature(
        [posterior["a"], posterior["b"]], compute_log_density, (-7.6, -6.5), (-55, 9), point_count=70
    )
    assert len(chains) == 2
    assert all(chain.test.sampled_row_count < 20 * 2000 and chain.test.full_test_count < 5 for chain in chains)
    np.testing.assert_array_equal(sample_on_threads(model, cores=2).posterior["a"], posterior["a"])


def test_group_effects_match_the_sampler_that_reads_all_rows(forced_chains, monkeypatch):
    rng = np.random.default_rng(0)
    x, group = rng.normal(size=1500), rng.integers(8, size=1500)
    with pm.Model() as model:
        effects = pm.Normal("effects", pm.Normal("a", -1, 2), pm.HalfNormal("scale", 0.7), shape=8)
        pm.Poisson(
            "y", pm.math.exp(effects[group] + pm.StudentT("b", 4) * x), observed=rng.poisson(np.exp(group / 8 - 2))
        )
    actual = sample_on_threads(model)
    assert forced_chains[0].test.sampled_row_count > 2000
    monkeypatch.undo()
    assert_same_posterior(actual, sample_on_threads(model), ["effects", "a", "b", "scale"])


@pytest.mark.parametrize(("common_count", "is_subsampled"), [(3, False), (3000, True)])
def test_the_long_tail_of_a_few_events_is_reached(chains, common_count, is_subsampled):
    """Under flat priors, each group's rate has a gamma posterior. Only a small group's rows can all be read."""
    exposure, is_rare = np.random.default_rng(0).uniform(0.5, 2, 150_000), np.arange(150_000) % 150 == 1
    counts = np.zeros(len(exposure), int)
    counts[np.flatnonzero(is_rare)[:3]] = counts[np.flatnonzero(~is_rare)[:common_count]] = 1
    with pm.Model() as model:
        pm.Poisson("y", pm.math.exp(np.log(exposure) + pm.Flat("a") + pm.Flat("b") * is_rare), observed=counts)
    posterior = sample_on_threads(model, 1500 if is_subsampled else 300).posterior
    assert bool(chains) == is_subsampled
    assert_cdf(posterior["a"] + posterior["b"], np.log(stats.gamma.ppf(0.02, 3) / exposure[is_rare].sum()), 0.02)


def test_effects_with_few_rows_keep_the_full_pass(chains):
    rng = np.random.default_rng(0)
    x, group = rng.normal(size=50_000), rng.integers(1000, size=50_000)
    with pm.Model() as model:
        logit = pm.Normal("effects", 0, 1, shape=1000)[group] + pm.Normal("b") * x
        pm.Bernoulli("y", logit_p=logit, observed=rng.random(len(x)) < 0.3)
    sample_on_threads(model, 5, tune=5, chains=1)
    assert not chains
