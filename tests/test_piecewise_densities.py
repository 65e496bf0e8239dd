"""Densities that change their form at a threshold, away from the initial point and so from the density check."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from densities import analyze_model, assert_same_density, name_cases
from pytensor import ifelse
from pytensor.compile.mode import Mode
from reference import assert_mean, sample_on_threads
from scipy import special, stats

from pymc_pg.frontend import analysis
from pymc_pg.frontend.model_graph import ModelGraph

X = np.array([-2.0, -1.5, 1.2, 2.0, 2.5, 3.0])
COUNTS = np.array([0, 2, 1, 0, 3, 1])
ZEROS = np.zeros(6, int)


def add_counts(eta, offset):
    pm.Poisson("y", pt.exp(eta + 0.3 * offset), observed=COUNTS)


# Each gets a linear predictor, and a variable whose initial value is 0.
VARYING_SHAPES = {
    "size of nonzero": lambda eta, t: add_counts(eta, pt.flatnonzero(t < X).size),
    "size of a range": lambda eta, t: add_counts(eta, pt.arange(t - 0.5, 6.0, 1.1).size),
    "ones like a range": lambda eta, t: add_counts(eta, pt.ones_like(pt.arange(t - 0.5, 6.0)).sum()),
    "size of unique": lambda eta, t: add_counts(eta, pt.unique(pt.maximum(X, t)).size),
    "size of a branch": lambda eta, t: add_counts(eta, ifelse(t > 1, pm.Data("u", X[:2]), pm.Data("v", X)).size),
    "initially empty": lambda eta, t: (add_counts(eta, 0), pm.Potential("p", -pt.exp(eta[3.5 + t < X]))),
}
INFINITE_OFFSETS = {
    "logit": lambda eta, t: pm.Bernoulli("y", logit_p=pt.switch(t > -1, eta, -np.inf), observed=ZEROS),
    "log mean": lambda eta, t: pm.Poisson("y", pt.exp(eta + pt.log(t > -1)), observed=ZEROS),
    "mean": lambda eta, t: pm.NegativeBinomial("y", pt.exp(eta) * (t > -1), 2, observed=ZEROS),
    "class": lambda eta, t: pm.Categorical(
        "y", logit_p=pt.stack([eta[0], 0, pt.switch(t > -1, 0, -np.inf)]), observed=COUNTS > 0
    ),
    "comparison": lambda eta, t: (add_counts(eta, 0), pm.Potential("p", 2 * (pt.exp(pt.log(t > -1)) > 0))),
}


@pytest.mark.parametrize(**name_cases(VARYING_SHAPES | INFINITE_OFFSETS))
@pytest.mark.parametrize("is_bounded", [False, True])
def test_the_density_is_right_on_both_sides_of_a_threshold(case, is_bounded):
    with pm.Model() as model:
        case(pm.Normal("b", 0.1, 0.5) * X, pm.Uniform("t", -3, 3) if is_bounded else pm.Normal("t", 0, 2))
    lowered = analysis.analyze_model(ModelGraph(model), model.free_RVs, can_call_out=True)
    compute_expected = model.compile_fn(model.logp(), mode=Mode("py", None))
    for value in (-2.2, 0.1, 1.7):
        point = {"b": np.array(0.3), model.rvs_to_values[model["t"]].name: np.array(value)}
        actual = lowered.build_position(point).compute_log_density(lowered.latent) + lowered.compute_log_residual(point)
        with np.errstate(all="ignore"):
            assert actual == pytest.approx(compute_expected(point), rel=1e-6)


def test_the_posterior_of_an_indicator_that_makes_the_outcomes_certain():
    with pm.Model() as model:
        INFINITE_OFFSETS["logit"](pm.Normal("b", -2, 0.5) + 0.1 * X, pm.Uniform("t", -3, 3))
    likelihood = stats.norm(-2, 0.5).expect(lambda b: special.expit(-b - 0.1 * X).prod())
    assert_mean(sample_on_threads(model).posterior["t"] < -1, 1 / (1 + 2 * likelihood))


def test_a_term_that_fails_as_a_polynomial_is_counted_once():
    with pm.Model() as model:
        effects = pm.CustomDist("u", logp=lambda value: 0.3 * pt.softplus(value) - value**2, shape=20)
        add_counts(effects[:6], 0)
    assert_same_density(analyze_model(model))


def test_cutpoints_from_a_simplex_keep_the_coefficients():
    with pm.Model() as model:
        cutpoints = pm.math.logit(pt.cumsum(pm.Dirichlet("w", np.ones(4)))[:-1])
        pm.OrderedLogistic("y", pm.Normal("b") * X, cutpoints, observed=COUNTS)
    lowered = analyze_model(model)
    assert [variable.rv.name for variable in lowered.coefficients] == ["b"]
    assert_same_density(lowered)
