"""Hyperparameters that are updated by gradients."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from densities import assert_same_gradient
from reference import assert_cdf, assert_moments, both_interfaces, log_binomial, sample_by_step, sample_on_threads
from scipy import sparse, stats

import pymc_pg as pg
from pymc_pg.linalg.cholesky_adjoint import reverse_factorization
from pymc_pg.mcmc.integrator import integrate_step, start_trajectory
from pymc_pg.mcmc.joint_density import evaluate_position, evaluate_start
from pymc_pg.mcmc.schedule import Category

FUNCTIONS = {
    "arithmetic": lambda a, b: a * b + a / b - b**2,
    "power": lambda a, b: a**b + pt.sqrt(a + b),
    "exponentials": lambda a, b: pt.exp(-a) + pt.expm1(b) + pt.log1p(a) + pt.log(a + b),
    "sigmoids": lambda a, b: pt.sigmoid(a) + pt.softplus(b - 1) + pt.tanh(a - b),
    "gamma": lambda a, b: pt.gammaln(a) + pt.gammaln(20 * b),
    "error functions": lambda a, b: pt.erf(a) + pt.erfc(a - b) + pt.erfcx(b),
    "trigonometry": lambda a, b: pt.sin(a) + pt.cos(b) * pt.arctan(a),
    "branches": lambda a, b: pt.abs(a - 5) + pt.maximum(a, b) + pt.switch(a > 50, pt.log(a - 50), b),
}


def start_step(model, monkeypatch, category=Category.NUTS):
    """Return a step that has warmed up with one NUTS kernel for all of θ, and its point."""
    monkeypatch.setattr("pymc_pg.frontend.assignment.MAX_GRADIENT_FREE_COUNT", 0)
    monkeypatch.setattr("pymc_pg.mcmc.nuts_adaptation.MIN_COST_RATIO", np.inf if category == Category.NUTS else 0)
    step, point = pg.PolyaGammaGibbs(model=model), model.initial_point()
    step.setup_chain(0, 60, 10)
    for _ in range(60):
        point, _ = step.step(point)
    return step, point


def start_chain(model, monkeypatch, category=Category.NUTS):
    """Return the chain of such a step, and its joint density."""
    chain = start_step(model, monkeypatch, category)[0]._buffer.chain
    return chain, chain.adaptation.kernels.blocks[0].nuts_kernels[category].integrator.density


def build_sparse_hierarchy():
    """Its factor has fill within the leading block, and dense trailing rows."""
    rng = np.random.default_rng(0)
    group, X = rng.integers(40, size=300), rng.normal(size=(300, 3))
    with pm.Model() as model:
        chol, _, _ = pm.LKJCholeskyCov("chol", n=3, eta=2, sd_dist=pm.Exponential.dist(1.3))
        effects = pm.Normal("beta", 0.3, 2, shape=3) + pm.Normal("z", shape=(40, 3)) @ chol.T
        walk = pm.Normal("walk", shape=40)
        pm.Potential("steps", -pm.Gamma("precision", 3, 2) * (pt.diff(walk) ** 2).sum())
        logit = (X * effects[group]).sum(axis=1) + walk[group] + pm.HalfNormal("offset") * X[:, 0]
        pm.Bernoulli("y", logit_p=logit, observed=rng.random(300) < 0.4)
    return model


def build_wide_simplex():
    """Its factor has a Woodbury correction."""
    rng = np.random.default_rng(0)
    with pm.Model() as model:
        beta = pm.Normal("beta", 0.1, 2 * pt.sqrt(pm.Dirichlet("share", np.full(210, 3.0))))
        pm.Bernoulli("y", logit_p=rng.normal(size=(8, 210)) @ beta, observed=np.arange(8) % 2)
    return model


@pytest.mark.parametrize(
    ("build_model", "category"),
    [
        (build_sparse_hierarchy, Category.NUTS),
        (build_sparse_hierarchy, Category.FIXED_NUTS),
        (build_wide_simplex, Category.NUTS),
    ],
)
def test_the_gradient_through_the_factorization_matches_finite_differences(build_model, category, monkeypatch):
    chain, density = start_chain(build_model(), monkeypatch, category)
    factor = density.factor if density.has_fixed_factor else density.transport.system
    assert factor.has_woodbury if build_model is build_wide_simplex else len(factor.indices) * len(factor.trailing_rows)
    assert factor.has_woodbury or not np.isnan(density.transform.locations).all()
    log_density = evaluate_start(density, chain.context)
    position, gradient = density.position.copy(), density.gradient.copy()

    def evaluate_at(shift):
        density.position[:] = position + shift
        return evaluate_position(density, chain.context, False)

    assert evaluate_at(0) == pytest.approx(log_density, abs=1e-8)
    differences = [(evaluate_at(shift) - evaluate_at(-shift)) / 2e-5 for shift in 1e-5 * np.eye(len(position))]
    np.testing.assert_allclose(gradient, differences, atol=1e-6)


def test_a_step_reports_whether_the_step_back_restores_its_start(monkeypatch):
    chain, _ = start_chain(build_sparse_hierarchy(), monkeypatch)
    integrator, outcomes = chain.adaptation.kernels.blocks[0].nuts_kernels[Category.NUTS].integrator, set()
    integrator.max_step_error = 0.3
    for _ in range(100):
        start_trajectory(integrator, chain.context)
        start = integrator.point.position.copy()
        is_reversible, is_halved = integrate_step(integrator, chain.context, 1.0), integrator.gradient_count > 1
        integrate_step(integrator, chain.context, -1.0)
        assert is_reversible == np.allclose(integrator.point.position, start, rtol=0, atol=1e-8)
        outcomes.add((is_reversible, is_halved))
    assert outcomes == {(True, False), (True, True), (False, True)}


def test_a_restored_state_repeats_the_trajectories(monkeypatch):
    monkeypatch.setattr("pymc_pg.api.step.MAX_BATCH_SIZE", 1)
    step, point = start_step(build_sparse_hierarchy(), monkeypatch)
    state = step.sampling_state
    expected, _ = step.step(point)
    step.sampling_state = state
    np.testing.assert_equal(step.step(point)[0], expected)


def test_the_reverse_factorization_gives_the_selected_inverse(monkeypatch):
    chain, density = start_chain(build_sparse_hierarchy(), monkeypatch)
    block, node_values = chain.adaptation.kernels.blocks[0].block, chain.context.state.point.node_values
    factor, out, zeros = (
        block.factorize_precision(density.target.surrogate, node_values),
        block.allocate_factor(),
        np.zeros(block.size),
    )
    reverse_factorization(factor, zeros, zeros, 2.0, out)

    def to_dense_factor(parts, diagonal):
        count = len(parts.indptr) - 1
        leading = sparse.csr_array((parts.leading_entries, parts.indices, parts.indptr), (count, block.size))
        return np.tril(np.vstack([leading.toarray() + np.diag(diagonal)[:count], parts.trailing_rows]))

    lower, actual = to_dense_factor(factor, 1 / factor.inverse_diagonal), to_dense_factor(out, out.inverse_diagonal)
    expected = np.linalg.inv(lower @ lower.T) * (2 - np.eye(block.size))
    np.testing.assert_allclose(actual[lower != 0], expected[lower != 0], atol=1e-10)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_reverse_pass_gives_the_gradient_of_pytensor(name):
    with pm.Model() as model:
        a, b = pm.Gamma("a", 3, 2), pm.LogNormal("b", -0.3, 0.5)
        value = FUNCTIONS[name](a, b)
        logit = value * pm.Normal("z", shape=3) + 0.1 * value + pm.StudentT("t", 4, mu=0.2, sigma=1.5)
        pm.Binomial("y", 5, logit_p=logit, observed=[1, 4, 2])
        pm.Normal("w", model["z"].sum(), b, observed=0.7)
    assert_same_gradient(pg.PolyaGammaGibbs(model=model).assignment.lowered)


@both_interfaces
def test_many_positive_coefficients(sample):
    successes = np.arange(24) % 11
    with pm.Model() as model:
        pm.Binomial("y", 10, logit_p=pm.Gamma("b", 2, 1.5, shape=24) - 1.2, observed=successes)
    result, grid = sample(model), np.linspace(0, 15, 20_001)
    assert result.sample_stats["diverging"].dtype == bool
    assert result.sample_stats["diverging"].mean() < 0.01
    for index in (0, 4, 10):
        weights = stats.gamma.pdf(grid, 2, scale=1 / 1.5) * np.exp(log_binomial(successes[index], 10, grid - 1.2))
        mean, draws = np.average(grid, weights=weights), result.posterior["b"][..., index]
        assert_moments(draws, mean, np.sqrt(np.average((grid - mean) ** 2, weights=weights)))
        assert_cdf(draws, np.interp(0.97, weights.cumsum() / weights.sum(), grid), 0.97)


@pytest.mark.parametrize(
    "run", [sample_on_threads, lambda model: sample_by_step(model, boost=False)], ids=["driver", "textbook"]
)
def test_a_long_simplex_that_scales_coefficients(run):
    """The outcome does not depend on the coefficients, so they and the simplex keep their priors."""
    concentration = np.linspace(0.7, 3, 20)
    with pm.Model() as model:
        b = pm.Normal("b", 0.4, pt.sqrt(pm.Dirichlet("share", concentration)))
        pm.Binomial("y", 10, logit_p=pm.Normal("a") + 1e-9 * b.sum(), observed=7)
    posterior = run(model).posterior
    for index in (0, 19):
        share = stats.beta(concentration[index], concentration.sum() - concentration[index])
        assert_moments(posterior["share"][..., index], share.mean(), share.std())
        assert_cdf(posterior["share"][..., index], share.ppf(0.05), 0.05)
        assert_moments(posterior["b"][..., index], 0.4, np.sqrt(share.mean()))


@both_interfaces
def test_many_scales_with_long_lower_tails(sample):
    """The outcome does not depend on the scales, so they keep priors whose logarithms span hundreds of units."""
    with pm.Model() as model:
        effects = pm.Gamma("vague", 0.02, 0.5, shape=(8, 1)) * pm.Normal("z", shape=(8, 2))
        effects += pm.HalfNormal("s", 2, shape=(8, 1)) * pm.Normal("w", shape=(8, 2))
        pm.Binomial("y", 10, logit_p=pm.Normal("a") + 1e-9 * effects.sum(), observed=7)
    posterior = sample(model).posterior
    for level in (0.1, 0.5, 0.95):
        assert_cdf(posterior["vague"][..., 7, 0], stats.gamma.ppf(level, 0.02, scale=2), level)
        assert_cdf(posterior["s"][..., 7, 0], stats.halfnorm.ppf(level, scale=2), level)


def build_funnel():
    """The Potential hides from the sampler that the scale multiplies `v`."""
    with pm.Model() as model:
        log_scale, v = pm.Normal("log_scale", 0, 3), pm.Uniform("v", -1e3, 1e3, shape=9)
        pm.Potential("funnel", pm.logp(pm.Normal.dist(0, pt.exp(log_scale)), v))
    return model


@both_interfaces
def test_the_statistics_show_a_funnel(sample):
    statistics = sample(build_funnel(), 300).sample_stats
    assert statistics["diverging"].any()
    assert statistics["pg_hyperparameter_jump"].mean() < 0.3


@both_interfaces
def test_the_jump_statistic_is_large_where_the_hyperparameters_mix(sample):
    statistics = sample(build_sparse_hierarchy(), 500).sample_stats
    assert 0.3 < statistics["pg_hyperparameter_jump"].mean() < 3


def test_target_accept_sets_the_acceptance_rate_of_nuts():
    with pm.Model() as model:
        pm.Binomial("y", 10, logit_p=pm.Gamma("b", 2, 1.5, shape=24) - 1.2, observed=np.arange(24) % 11)
    low, high = (
        sample_on_threads(model, 300, target_accept=rate).sample_stats["pg_acceptance"] for rate in (0.6, 0.99)
    )
    assert low.mean() < 0.9 < 0.96 < high.mean()
    with pytest.raises(ValueError, match="target_accept must be between 0 and 1, but is 80"):
        pg.sample(model=model, target_accept=80)
