"""Priors whose scale depends on θ are stored non-centered, and stay exact as the scale tends to 0."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from densities import GROUP, UNCOMPILED, X, add_bernoulli, analyze_model, assert_same_density, build_model, name_cases
from pymc.step_methods import CompoundStep
from scipy import special

import pymc_pg as pg
from pymc_pg.frontend.analysis import lower_model
from pymc_pg.frontend.coefficients import NonCentered
from pymc_pg.latent.dependencies import find_dependencies
from pymc_pg.latent.model import Position

RING = np.roll(np.eye(4), 1, 0) + np.roll(np.eye(4), -1, 0)
COVARIANCE = 1.5 * np.eye(4) + 0.4 * RING
BAND = 2.5 * np.eye(16) - np.eye(16, k=1) - np.eye(16, k=-1)
WIDTHS = np.array([0.5, 1.0, 2.0, 3.0])


def build_lkj_prior(location, scale):
    factor = pm.LKJCholeskyCov("factor", n=2, eta=2, sd_dist=pm.Exponential.dist(1.0))[0]
    return pm.MvNormal("b", location, chol=scale * factor, shape=(2, 2)).ravel()


def build_correlated_prior(location, scale):
    widths = scale * pm.HalfNormal("widths", 1.0, shape=4)
    return pm.MvNormal("b", location, cov=pt.diag(widths) @ COVARIANCE @ pt.diag(widths))


def build_autoregression(rho, location, scale, **kwargs):
    return pm.AR("b", rho, scale, init_dist=pm.Normal.dist(location, 2 * scale.sum()), **kwargs)


PRIORS = {
    "normal": lambda location, scale: pm.Normal("b", location, scale, shape=4),
    "precision": lambda location, scale: pm.Normal("b", location, tau=1 / scale**2, shape=4),
    "regression": lambda location, scale: pm.Normal("b", location * WIDTHS + 1, scale * WIDTHS),
    "nested": lambda location, scale: pm.Normal("b", pm.Normal("c", location, scale, shape=2)[[0, 0, 1, 1]], scale),
    "student": lambda location, scale: pm.StudentT("b", pm.Gamma("nu", 2, 0.1), location, sigma=scale, shape=4),
    "cauchy": lambda location, scale: pm.Cauchy("b", location, scale, shape=4),
    "laplace": lambda location, scale: pm.Laplace("b", location, scale, shape=4),
    "logistic": lambda location, scale: pm.Logistic("b", location, scale, shape=4),
    "summed": lambda location, scale: pm.Normal("b", location / 40, scale, shape=40).cumsum()[::10],
    "zero sum": lambda location, scale: location + pm.ZeroSumNormal("b", scale, shape=4),
    "zero sum matrix": lambda _, scale: pm.ZeroSumNormal("b", scale, n_zerosum_axes=2, shape=(4, 3))[:, 0],
    "zero sum batch": lambda _, scale: pm.ZeroSumNormal("b", scale * WIDTHS[:, None], shape=(4, 3))[:, 0],
    "cholesky": lambda location, scale: pm.MvNormal("b", location, chol=scale * COVARIANCE),
    "lkj": build_lkj_prior,
    "covariance": lambda location, scale: pm.MvNormal("b", location, cov=scale**2 * COVARIANCE),
    "large covariance": lambda location, scale: pm.MvNormal("b", location, cov=scale**2 * BAND)[:4],
    "correlation": build_correlated_prior,
    "precision matrix": lambda location, scale: pm.MvNormal("b", location, tau=COVARIANCE / scale**2),
    "sparse precision": lambda location, scale: pm.MvNormal("b", location, tau=BAND / scale**2)[:4],
    "matrix normal": lambda location, scale: pm.MatrixNormal(
        "b", location * np.ones((4, 2)), rowchol=np.tril(COVARIANCE), colchol=scale * np.tril(COVARIANCE[:2, :2])
    )[:, 1],
    "car": lambda location, scale: pm.CAR("b", location * np.ones(4), RING, pm.Beta("alpha", 2, 2), scale**-2),
    "walk": lambda location, scale: pm.GaussianRandomWalk(
        "b", location, scale, init_dist=pm.Normal.dist(1, 2), steps=3
    ),
    "walk batch": lambda location, scale: pm.GaussianRandomWalk(
        "b", 0.1, scale * WIDTHS, init_dist=pm.StudentT.dist(4, location, sigma=scale), shape=(4, 5)
    )[:, -1],
    "multivariate walk": lambda location, scale: pm.MvGaussianRandomWalk(
        "b", WIDTHS, chol=scale * COVARIANCE, init_dist=pm.MvNormal.dist(location, COVARIANCE), steps=2
    )[-1],
    "autoregression": lambda location, scale: build_autoregression(
        pm.Uniform("rho", -1, 1, shape=1), location, scale, shape=4
    ),
    "autoregression batch": lambda location, scale: build_autoregression(
        pt.stack([location, 0.5, -0.2]), 0.3, scale * WIDTHS, constant=True, shape=(4, 6)
    )[:, -1],
}


def build_hierarchy(prior):
    return build_model(lambda: add_bernoulli(prior(pm.Normal("mu", 0.4, 2), pm.Gamma("sigma", 0.01, 0.01))[GROUP]))


def evaluate_at_log_scale(lowered, log_scale):
    """A position with the same x for every `log_scale`, and its log density."""
    point = {**lowered.graph.initial_point, "sigma_log__": np.array(log_scale)}
    x = np.append(np.random.default_rng(0).normal(size=lowered.latent.size), 1.0)
    position = Position(lowered.build_position(point).node_values, x)
    return position, position.compute_log_density(lowered.latent)


@pytest.mark.parametrize(**name_cases(PRIORS))
def test_noncentered_density_is_exact_for_any_scale(case):
    lowered = lower_model(build_hierarchy(case))
    assert isinstance(lowered.coefficients[-1], NonCentered)
    assert_same_density(lowered)
    # Once the scale is negligible, only its Gamma prior, of slope 0.01 in log sigma, changes the density.
    _, reference = evaluate_at_log_scale(lowered, -50.0)
    for log_scale in (-400.0, -700.0, -3000.0):
        position, log_density = evaluate_at_log_scale(lowered, log_scale)
        assert log_density - reference == pytest.approx(0.01 * (log_scale + 50), abs=1e-9)
        point = lowered.build_point(position)
        assert np.isfinite(lowered.build_position(point).x).all()
        for name, value in lowered.build_point(lowered.build_position(point, position)).items():
            np.testing.assert_allclose(value, point[name], atol=1e-12)
        np.testing.assert_allclose(lowered.build_position(point, position).x, position.x, atol=1e-12)


@pytest.mark.parametrize("name", ["nested", "zero sum batch", "summed", "lkj", "autoregression"])
def test_batch_of_values_equals_single_points(name):
    lowered, rng = analyze_model(build_hierarchy(PRIORS[name])), np.random.default_rng(0)
    xs, inputs = rng.normal(size=(5, lowered.latent.size)), rng.normal(size=(5, len(lowered.latent.tape.inputs)))
    values = lowered.compute_values(xs, inputs)
    for draw in range(5):
        position = Position(lowered.latent.tape.evaluate_nodes(inputs[draw]), np.append(xs[draw], 1.0))
        for value_name, expected in lowered.build_point(position).items():
            np.testing.assert_allclose(values[value_name][draw], expected, strict=True)


# Each has the log density of u = log(sigma), without its constant.
SCALE_PRIORS = {
    "gamma": (lambda: pm.Gamma("sigma", 0.001, 0.5), lambda u: 0.001 * u - 0.5 * np.exp(u)),
    "inverse gamma": (lambda: pm.InverseGamma("sigma", 0.001, 0.5), lambda u: -0.001 * u - 0.5 * np.exp(-u)),
    "half normal": (lambda: pm.HalfNormal("sigma", 2), lambda u: u - np.exp(2 * u) / 8),
    "half cauchy": (lambda: pm.HalfCauchy("sigma", 2), lambda u: u - np.logaddexp(0, 2 * u - np.log(4))),
    "exponential": (lambda: pm.Exponential("sigma", 3), lambda u: u - 3 * np.exp(u)),
    "log normal": (lambda: pm.LogNormal("sigma", 1, 1000), lambda u: -((u - 1) ** 2) / 2e6),
    "weibull": (lambda: pm.Weibull("sigma", 0.001, 2), lambda u: 0.001 * u - np.exp(0.001 * (u - np.log(2)))),
}


@pytest.mark.parametrize("parameter", ["sigma", "tau"])
@pytest.mark.parametrize(**name_cases(SCALE_PRIORS))
def test_scale_priors_are_exact_in_the_log_scale(case, parameter):
    build_scale, compute_expected = case

    def define_model():
        scale = build_scale()
        pm.Normal("unobserved", 1, **{parameter: scale}, shape=2)
        add_bernoulli(pm.Normal("a"))

    lowered = analyze_model(build_model(define_model))
    _, reference = evaluate_at_log_scale(lowered, 0.0)
    for log_scale in (-3000.0, -700.0, -20.0, 20.0, 300.0):
        with np.errstate(over="ignore"):
            expected = compute_expected(log_scale) - compute_expected(0.0)
        actual = evaluate_at_log_scale(lowered, log_scale)[1] - reference
        assert actual == pytest.approx(expected, rel=1e-9) or max(actual, expected) < -1e13


def test_vague_scale_keeps_the_mass_of_its_lower_tail():
    with pm.Model() as model:
        logits = pm.Normal("logits", pm.Normal("mu", 0, 2), pm.Gamma("sigma", 0.01, 0.01), shape=4)
        pm.Binomial("y", 50, logit_p=logits, observed=[5, 10, 15, 23])
    sigma = pg.sample(model=model, draws=20_000, chains=2, random_seed=1, quiet=True)["posterior"]["sigma"].values
    # The expected values are by quadrature.
    assert sigma.mean() == pytest.approx(0.658, abs=0.05)
    assert np.mean(sigma < 0.01) == pytest.approx(0.30, abs=0.04)


def test_centered_horseshoe_has_one_loading_for_each_coefficient():
    def define_model():
        scales = pm.HalfCauchy("tau", 1) * pm.HalfCauchy("local", 1, shape=6)
        add_bernoulli(np.hstack([X, X**2]) @ pm.Normal("b", 0, 0.5 * scales))

    latent = lower_model(build_model(define_model)).latent
    assert np.array_equal(np.sort(latent.loading.columns), np.arange(6))
    assert find_dependencies(latent).is_local.sum() == 6


def test_long_series_have_sparse_precisions():
    def define_model():
        scale, initial = pm.HalfNormal("sigma"), pm.Normal.dist(0, 2)
        walk = pm.GaussianRandomWalk("walk", sigma=scale, init_dist=initial, shape=300)
        series = pm.AR("series", pm.Uniform("rho", -1, 1, shape=1), scale, init_dist=initial, shape=300)
        pm.Bernoulli("y", logit_p=walk + series, observed=np.arange(300) % 2)

    assert lower_model(build_model(define_model)).latent.pattern.nnz < 10 * 600


@pytest.mark.parametrize("parameter", ["chol", "cov"])
def test_large_fixed_matrix_times_a_scale_is_not_expanded(parameter):
    times = np.linspace(0, 10, 300)
    kernel = np.exp(-np.abs(times[:, None] - times))

    def define_model():
        scale = pm.HalfNormal("sigma")
        matrix = scale * np.linalg.cholesky(kernel) if parameter == "chol" else scale**2 * kernel
        pm.Bernoulli("y", logit_p=pm.MvNormal("f", 0.2, **{parameter: matrix}), observed=np.arange(300) % 2)

    lowered = lower_model(build_model(define_model))
    assert lowered.latent.size == 300
    assert len(lowered.latent.tape.program) < 50


def test_a_large_learned_covariance_leaves_its_variable_a_coefficient():
    def define_model():
        covariance = np.eye(100) + pm.Beta("rho", 2, 2) * np.ones((100, 100))
        add_bernoulli(pm.Normal("a") + pm.MvNormal("f", 0, cov=covariance)[:12])

    explanation = str(pg.explain(build_model(define_model)))
    assert "closed form\n  a: 1 element\n  f: 100 elements" in explanation


def test_location_stays_a_coefficient_if_only_its_child_is_nonlinear():
    def define_model():
        effects = pm.Normal("b", pm.Normal("mu"), pm.HalfNormal("sigma"), shape=4)
        add_bernoulli(pm.Normal("a") + pt.tanh(effects)[GROUP])

    assert {variable.rv.name for variable in lower_model(build_model(define_model)).coefficients} == {"a", "mu"}


def test_step_is_valid_when_another_sampler_moves_the_scale():
    with pm.Model() as model:
        sigma = pm.LogNormal("sigma", 0.2, 0.5)
        b = pm.Normal("b", 0.5, sigma)
        pm.Binomial("y", 10, logit_p=b, observed=9)
        steps = [pg.PolyaGammaGibbs([b]), pm.Slice([sigma], compile_kwargs={"mode": UNCOMPILED})]
    step, point, draws = CompoundStep(steps), model.initial_point(), []
    step.setup_chain(np.random.default_rng(0), 0, 1500)
    for _ in range(1500):
        point, _ = step.step(point)
        draws.append([point["sigma_log__"], point["b"]])
    u, b = np.meshgrid(np.linspace(-3, 3, 300), np.linspace(-5, 15, 600))
    log_density = -2 * (u - 0.2) ** 2 - u - 0.5 * ((b - 0.5) / np.exp(u)) ** 2 + 9 * b - 10 * np.logaddexp(0, b)
    weights = special.softmax(log_density)
    for grid, column in zip((u, b), np.transpose(draws), strict=True):
        mean = (weights * grid).sum()
        sd = np.sqrt((weights * (grid - mean) ** 2).sum())
        assert column.mean() == pytest.approx(mean, abs=4 * sd / np.sqrt(700))
        assert column.std() == pytest.approx(sd, rel=0.12)
