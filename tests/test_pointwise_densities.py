"""The groups `log_likelihood` and `log_prior`, and predictions from each method's result."""

import arviz as az
import numpy as np
import pymc as pm
import pytensor
import pytest
import xarray as xr
from scipy import stats
from scipy.special import expit, log_expit

import pymc_pg as pg

SETTINGS = {"chains": 2, "random_seed": 1, "quiet": True}
DENSITIES = {"log_likelihood": True, "log_prior": True}
X = np.random.default_rng(0).normal(1, 2, 40)
Y = np.random.default_rng(1).binomial(1, expit(X - 0.5))


def build_regression():
    with pm.Model(coords={"row": np.arange(40)}) as model:
        logits = pm.Normal("a", 0.5, 2) + pm.Normal("b", 0.2, 1.5) * pm.Data("x", X, dims="row")
        pm.Bernoulli("y", logit_p=logits, observed=Y, dims="row")
    return model


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
def test_densities_equal_those_of_pymc():
    with pm.Model(coords={"row": [3, 5, 9], "class": list("abc")}) as model:
        sigma, shares = pm.HalfNormal("sigma", 2), pm.Dirichlet("shares", [1, 2, 3], dims="class")
        effects = pm.ZeroSumNormal("effects", sigma, dims="class")
        counts = [[1, 2, 2], [0, 4, 1], [3, 1, 1]]
        pm.Multinomial("counts", 5, pm.math.softmax(effects + shares), observed=counts, dims=("row", "class"))
        pm.Poisson("partial", pm.math.exp(effects), observed=np.array([1, np.nan, 2]))
        pm.Normal("scalar", 1, sigma, observed=0.3)
    actual = pg.sample(5, tune=5, model=model, idata_kwargs=DENSITIES, discard_tuned_samples=False, **SETTINGS)
    options = {"model": model, "extend_inferencedata": False, "progressbar": False}
    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        xr.testing.assert_allclose(
            actual["log_likelihood"].to_dataset(), pm.stats.compute_log_likelihood(actual, **options)
        )
        xr.testing.assert_allclose(actual["log_prior"].to_dataset(), pm.stats.compute_log_prior(actual, **options))


RNG = np.random.default_rng(2)
GROUP, COUNTS = RNG.integers(4, size=600), RNG.poisson(2, 600)  # with many equal rows, which the sampler merges
TRENDS = RNG.normal(0, 0.3, (600, 3))
OUTCOMES = {
    "binomial": lambda eta: pm.Binomial("y", 20, logit_p=eta, observed=COUNTS),
    "normal": lambda eta: pm.Normal("y", eta, pm.HalfNormal("noise", 2), observed=np.float32(COUNTS / 3)),
    "negative binomial": lambda eta: pm.NegativeBinomial("y", pm.math.exp(eta), pm.Gamma("a", 3, 1), observed=COUNTS),
    "transposed": lambda eta: pm.Poisson("y", pm.math.exp(eta).reshape((20, 30)).T, observed=COUNTS.reshape(30, 20)),
    "missing": lambda eta: pm.Poisson("y", pm.math.exp(eta), observed=np.where(COUNTS == 3, np.nan, COUNTS)),
    "softmax": lambda eta: pm.Categorical("y", logit_p=eta[:, None] * np.arange(3), observed=COUNTS % 3),
    "censored": lambda eta: pm.Censored("y", pm.Normal.dist(eta, 2), 0, 4, observed=COUNTS.clip(0, 4)),
    "slopes": lambda eta: pm.Poisson(
        "y", pm.math.exp(eta + (TRENDS * pm.Normal("w", shape=(60, 3))[np.arange(600) % 60]).sum(1)), observed=COUNTS
    ),
    "constant": lambda eta: pm.Normal("y", 1, pm.HalfNormal("noise", 2), observed=COUNTS),
}


def compare_with_pymc(outcome):
    with pm.Model() as model:
        OUTCOMES[outcome](pm.Normal("b", 0.5, 2) + pm.ZeroSumNormal("z", pm.HalfNormal("s", 0.5), shape=4)[GROUP])
    actual = pg.sample(10, tune=5, model=model, idata_kwargs={"log_likelihood": True}, **SETTINGS)
    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        expected = pm.compute_log_likelihood(actual, model=model, extend_inferencedata=False, progressbar=False)
    xr.testing.assert_allclose(actual["log_likelihood"].to_dataset(), expected, rtol=1e-9)


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
@pytest.mark.parametrize("outcome", OUTCOMES)
def test_compiled_rows_give_the_log_likelihood_of_pymc(outcome, monkeypatch):
    monkeypatch.delattr("pymc_pg.results.inference_data.compute_pointwise_densities")
    monkeypatch.setattr("pymc_pg.results.row_densities.BATCH_ELEMENTS", 1)
    compare_with_pymc(outcome)


def test_compiled_rows_in_a_wrong_order_are_discarded(monkeypatch):
    monkeypatch.setattr("pymc_pg.results.row_densities.as_unsigned", lambda rows: np.uint32(rows[::-1]))
    compare_with_pymc("normal")


@pytest.mark.parametrize("offset", [0, 30, 60])
def test_outliers_keep_their_digits_without_compilation(offset, monkeypatch):
    monkeypatch.delattr("pymc_pg.results.transforms.compile_function")
    with pm.Model() as model:
        logits = pm.Normal("b", 0.5, 0.1) + np.array([offset, -offset])
        pm.Bernoulli("logit", logit_p=logits, observed=[0, 1])
        pm.Bernoulli("p", p=pm.math.sigmoid(logits), observed=[0, 1])
    result = pg.sample(20, model=model, idata_kwargs=DENSITIES, **SETTINGS)
    b = result["posterior"]["b"].to_numpy()
    for densities in result["log_likelihood"].data_vars.values():
        np.testing.assert_allclose(densities, log_expit(np.dstack([-b - offset, b - offset])), rtol=1e-10)
    np.testing.assert_allclose(result["log_prior"]["b"], stats.norm(0.5, 0.1).logpdf(b))


def test_densities_are_selected_and_independent_of_var_names():
    model = build_regression()
    expected = pg.sample(20, model=model, idata_kwargs=DENSITIES, **SETTINGS)
    actual = pg.sample(20, model=model, var_names=["a"], idata_kwargs=DENSITIES | {"log_prior": ["b"]}, **SETTINGS)
    xr.testing.assert_equal(actual["log_likelihood"].dataset, expected["log_likelihood"].dataset)
    assert list(actual["log_prior"].data_vars) == ["b"]
    with pytest.raises(ValueError, match=r"\['log_likelihood'\] has \['a'\]"):
        pg.sample(model=model, idata_kwargs={"log_likelihood": ["a"]})


def test_loo_equals_quadrature_and_prior_sensitivity_runs():
    result = pg.sample(model=build_regression(), idata_kwargs=DENSITIES, **SETTINGS)
    a, b = (axis.reshape(-1, 1) for axis in np.meshgrid(*[np.linspace(-5, 6, 120)] * 2))
    likelihoods = expit((2 * Y - 1) * (a + b * X))
    weights = stats.norm(0.5, 2).pdf(a) * stats.norm(0.2, 1.5).pdf(b) * likelihoods.prod(axis=1, keepdims=True)
    expected = -np.log((weights / likelihoods).sum(axis=0) / weights.sum()).sum()
    assert az.loo(result).elpd == pytest.approx(expected, abs=0.3)
    assert (az.psense_summary(result)[["prior", "likelihood"]] > 0).all(axis=None)


@pytest.mark.filterwarnings("ignore::pymc_pg.PoorFitWarning")
@pytest.mark.parametrize("method", [pg.sample, pg.fit_laplace, pg.fit_ep, pg.fit_variational])
def test_every_result_predicts_new_data(method):
    new_x = np.array([-1.0, 0.5, 2.0])
    with build_regression(), pytensor.config.change_flags(mode="FAST_COMPILE"):
        result = method(draws=500, random_seed=1)
        assert pm.compute_log_likelihood(result, progressbar=False)["log_likelihood"]["y"].shape[1:] == (500, 40)
        pm.set_data({"x": new_x}, coords={"row": [7, 8, 9]})
        predictions = pm.sample_posterior_predictive(result, predictions=True, progressbar=False, random_seed=1)
    a, b = (result["posterior"][name].to_numpy().reshape(-1, 1) for name in "ab")
    actual = predictions["predictions"]["y"].sel(row=[7, 8, 9]).mean(["chain", "draw"])
    np.testing.assert_allclose(actual, expit(a + b * new_x).mean(axis=0), atol=0.08)
