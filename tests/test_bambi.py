"""Bambi models, through `fit`, against importance sampling from the prior that uses neither Bambi nor PyMC."""

import arviz as az
import bambi as bmb
import numpy as np
import pandas as pd
import pytest
from scipy.special import gammaln, log_expit, log_softmax

import pymc_pg as pg

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning:bambi")

PRIOR_DRAW_COUNT = 200_000
GROUP = np.arange(12) % 3
DATA = pd.DataFrame(
    {
        "x": np.linspace(-1, 2, 12),
        "g": np.array(["a", "b", "c"])[GROUP],
        "y": [0, 0, 1, 0, 1, 1, 0, 0, 1, 1, 1, 1],
        "k": [0, 1, 2, 0, 1, 2, 1, 1, 3, 1, 3, 2],
        "n": [2, 3, 3, 1, 2, 3, 3, 2, 3, 2, 3, 2],
        "count": [0, 1, 3, 0, 0, 2, 1, 4, 9, 0, 2, 6],
        "label": pd.Categorical(list("uuvuwvuwvwwv")),
    }
)


def compute_bernoulli_logp(eta, draws):
    return log_expit((2 * DATA["y"].to_numpy() - 1) * eta)


def compute_binomial_logp(eta, draws):
    return DATA["k"].to_numpy() * eta + DATA["n"].to_numpy() * log_expit(-eta)


def compute_negative_binomial_logp(eta, draws):
    alpha, count = draws["alpha"][:, None], DATA["count"].to_numpy()
    logit = eta - np.log(alpha)
    return gammaln(count + alpha) - gammaln(alpha) + count * log_expit(logit) + alpha * log_expit(-logit)


def compute_categorical_logp(eta, draws):
    logits = np.concatenate([np.zeros_like(eta[:, :1]), eta], axis=1)
    return log_softmax(logits, axis=1)[:, DATA["label"].cat.codes, np.arange(len(DATA))]


def draw_weighted_prior(log_likelihood, group_terms):
    """Draws under Bambi's names, and their weights. Bambi puts the intercept's prior on centered predictors."""
    rng, x = np.random.default_rng(0), DATA["x"].to_numpy()
    shape = (PRIOR_DRAW_COUNT, 2) if log_likelihood is compute_categorical_logp else (PRIOR_DRAW_COUNT,)
    slope = rng.normal(size=shape)
    draws = {"x": slope, "Intercept": rng.normal(size=shape) - slope * x.mean()}
    eta = draws["Intercept"][..., None] + slope[..., None] * x
    for term in group_terms:
        draws[f"{term}_sigma"] = scale = abs(rng.normal(size=shape))
        effects = scale[..., None] * rng.normal(size=(*shape, 3))
        draws[term] = np.moveaxis(effects, -1, 1)
        eta += effects[..., GROUP] * (x if term == "x|g" else 1)
    if log_likelihood is compute_negative_binomial_logp:
        draws["alpha"] = rng.gamma(2, size=shape)
    weights = np.exp(log_softmax(log_likelihood(eta, draws).sum(axis=1)))
    return draws, weights


def assert_same_mean(chains, draws, weights):
    expected = weights @ draws
    variance = weights**2 @ (draws - expected) ** 2 + chains.var() / az.ess(chains, method="mean")
    assert variance < 0.06**2 * chains.var(), "too few effective draws to see a fault"
    assert abs(chains.mean() - expected) < 4.5 * np.sqrt(variance)


FAMILIES = {
    compute_bernoulli_logp: "bernoulli",
    compute_binomial_logp: "binomial",
    compute_negative_binomial_logp: "negativebinomial",
    compute_categorical_logp: "categorical",
}
MODELS = {
    "bernoulli, intercepts": ("y ~ x + (1|g)", compute_bernoulli_logp, ["1|g"], True),
    "bernoulli, slopes": ("y ~ x + (x|g)", compute_bernoulli_logp, ["1|g", "x|g"], True),
    "binomial, intercepts, centered": ("p(k, n) ~ x + (1|g)", compute_binomial_logp, ["1|g"], False),
    "binomial, slopes": ("p(k, n) ~ x + (x|g)", compute_binomial_logp, ["1|g", "x|g"], True),
    "negativebinomial": ("count ~ x + (1|g)", compute_negative_binomial_logp, ["1|g"], True),
    "categorical": ("label ~ x", compute_categorical_logp, [], True),
}
HIGH_DIMENSIONAL_MODELS = {"categorical, intercepts": ("label ~ x + (1|g)", compute_categorical_logp, ["1|g"], True)}


def build_step(model):
    step = pg.PolyaGammaGibbs(model=model)
    assert set(step.vars) == set(model.backend.model.value_vars)
    return step


@pytest.mark.parametrize("name", MODELS)
def test_fit_gives_the_posterior(name):
    formula, log_likelihood, group_terms, noncentered = MODELS[name]
    priors = {term: bmb.Prior("Normal", mu=0, sigma=bmb.Prior("HalfNormal", sigma=1)) for term in group_terms}
    priors |= {term: bmb.Prior("Normal", mu=0, sigma=1) for term in ("Intercept", "x")}
    if log_likelihood is compute_negative_binomial_logp:
        priors["alpha"] = bmb.Prior("Gamma", alpha=2, beta=1)
    model = bmb.Model(formula, DATA, family=FAMILIES[log_likelihood], priors=priors, noncentered=noncentered)
    options = {"chains": 2, "cores": 1, "progressbar": False, "compute_convergence_checks": False}
    posterior = model.fit(step=build_step(model), tune=300, draws=1200, random_seed=1, **options).posterior

    expected, weights = draw_weighted_prior(log_likelihood, group_terms)
    assert set(posterior.data_vars) == set(expected)
    for variable, draws in expected.items():
        actual = posterior[variable].transpose("chain", "draw", "g__factor_dim", ..., missing_dims="ignore").to_numpy()
        for element in np.ndindex(draws.shape[1:]):
            chains, column = actual[..., *element], draws[:, *element]
            center = weights @ column
            assert_same_mean(chains, column, weights)
            assert_same_mean(abs(chains - center), abs(column - center), weights)


@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize("name", MODELS | HIGH_DIMENSIONAL_MODELS)
def test_every_variable_is_taken_under_the_default_priors(name, is_sparse, monkeypatch):
    formula, log_likelihood, _, noncentered = (MODELS | HIGH_DIMENSIONAL_MODELS)[name]
    monkeypatch.setattr(bmb.config, "SPARSE_DOT", is_sparse)
    build_step(bmb.Model(formula, DATA, family=FAMILIES[log_likelihood], noncentered=noncentered))


def test_probit_is_read():
    assert "(probit, " in pg.explain(bmb.Model("y ~ x", DATA, family="bernoulli", link="probit"))
