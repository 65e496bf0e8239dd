"""The Gibbs scan for large crossed factors matches the general sampler, and runs only where it mixes."""

import numpy as np
import pymc as pm
import pytest
from reference import assert_same_posterior, sample_on_threads

from pymc_pg.latent import partition
from pymc_pg.mcmc import crossed_chain

ROW_COUNT, LEVEL_COUNTS = 1500, (150, 100)


@pytest.fixture
def chains(monkeypatch):
    """Treat small factors as large ones, and record the chains that use the scan."""
    recorded, build_chain = [], crossed_chain.CrossedSampler.build_chain
    monkeypatch.setattr(crossed_chain, "MIN_ROW_COUNT", 0)
    monkeypatch.setattr(partition, "compute_block_budget_ns", lambda *_: 2e4)
    monkeypatch.setattr(
        crossed_chain.CrossedSampler, "build_chain", lambda *values: recorded.append(1) or build_chain(*values)
    )
    return recorded


def build_model(intercept=-0.3, trials=2, define_second=None):
    """The last level of each factor has no rows."""
    rng = np.random.default_rng(0)
    X, weights = rng.normal(0.4, 1, (ROW_COUNT, 2)), rng.uniform(0.5, 1.5, ROW_COUNT)
    first, second = (rng.integers(count - 1, size=ROW_COUNT) for count in LEVEL_COUNTS)
    logit = intercept + X @ [0.5, -0.3] + rng.normal(0, 0.8, 150)[first] + weights * rng.normal(0, 0.4, 100)[second]
    with pm.Model() as model:
        fixed = pm.Normal("a", 0.5, 2) + X @ pm.MvNormal("b", [0.3, 0.1], [[0.02, 0.01], [0.01, 0.5]])
        u = pm.Normal("u", 0, pm.HalfNormal("u_scale", 0.7), shape=150)
        v = define_second() if define_second else pm.Gamma("v_scale", 3, 10) * pm.Normal("v", 0, 1.7, shape=100)
        outcomes = rng.binomial(trials, 1 / (1 + np.exp(-logit)))
        pm.Binomial("y", trials, logit_p=fixed + u[first] + weights * v[second], observed=outcomes)
    return model


def test_the_posterior_is_that_of_the_general_sampler(chains, monkeypatch):
    monkeypatch.setattr(crossed_chain, "MAX_RELAXED_SCALE", 0.5)  # so that scales are over-relaxed too
    monkeypatch.setattr("pymc_pg.frontend.lowering.MIN_SORTED_LEVEL_COUNT", 0)
    actual = sample_on_threads(build_model(), 1000)
    assert len(chains) == 2
    assert 0.05 < actual.sample_stats["pg_hyperparameter_jump"].mean() < 5
    monkeypatch.undo()
    expected = sample_on_threads(build_model(), 2000)
    for result in (actual, expected):
        result.posterior["levels"] = result.posterior["u"][..., -12:].rename(u_dim_0="level")
    assert_same_posterior(actual, expected, ["a", "b", "u_scale", "v_scale", "levels"])


@pytest.mark.parametrize(
    "settings",
    [
        {"intercept": -6},
        {"define_second": lambda: pm.GaussianRandomWalk("v", 0, 0.1, init_dist=pm.Normal.dist(), shape=100)},
        {"define_second": lambda: pm.Normal("v", 0, pm.modelcontext(None)["u_scale"], shape=100)},
        {"define_second": lambda: pm.StudentT("v", 4, shape=100)},
    ],
    ids=["rare events", "dependent levels", "shared scale", "heavy tails"],
)
def test_other_models_keep_the_general_sampler(chains, settings):
    sample_on_threads(build_model(**settings), 2, tune=2, chains=1)
    assert not chains
