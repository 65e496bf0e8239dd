"""For each row-wise likelihood, a transition must leave exact posterior draws distributed as they were."""

from functools import partial

import numpy as np
import pymc as pm
import pytest
import test_joint_distribution as harness
from reference import MAX_Z_SCORE
from test_row_posteriors import PRIORS, WITH_ONE_PREDICTOR, WITH_SHAPE, WITH_TWO_PREDICTORS, X, Z, add_predictor

PROPOSAL_COUNT = 60_000
DRAW_COUNT = 1200


def define_model(name, data):
    if name in WITH_SHAPE:
        WITH_SHAPE[name][0](add_predictor(), pm.LogNormal("s", *PRIORS["c"]))
    elif name in WITH_TWO_PREDICTORS:
        eta = add_predictor()
        WITH_TWO_PREDICTORS[name][0](eta, pm.Normal("c", *PRIORS["c"]) + pm.modelcontext(None)["b"] * Z)
    else:
        WITH_ONE_PREDICTOR[name][0](add_predictor())


def draw_by_rejection(name, rng, _):
    """Return posterior draws, each beside the same placeholder for the data."""
    a, b, c = (rng.normal(*prior, (PROPOSAL_COUNT, 1)) for prior in PRIORS.values())
    draws, eta = {"a": a, "b": b}, a + b * X
    with np.errstate(divide="ignore"):
        if name in WITH_SHAPE:
            draws["s_log__"], rows = c, WITH_SHAPE[name][1](eta, np.exp(c))
        elif name in WITH_TWO_PREDICTORS:
            draws["c"], rows = c, WITH_TWO_PREDICTORS[name][1](eta, c + b * Z)
        else:
            rows = WITH_ONE_PREDICTOR[name][1](eta)
    log_likelihoods = rows.sum(axis=1)
    accepted = np.flatnonzero(rng.exponential(size=PROPOSAL_COUNT) > log_likelihoods.max() - log_likelihoods)[
        :DRAW_COUNT
    ]
    assert len(accepted) > DRAW_COUNT / 4
    return {key: values[accepted, 0] for key, values in draws.items()}, np.zeros((len(accepted), 1))


@pytest.mark.parametrize(
    ("name", "boost"),
    [(name, True) for name in WITH_SHAPE | WITH_TWO_PREDICTORS | WITH_ONE_PREDICTOR]
    + [(name, False) for name in ["normal", "gamma", "ordered logistic", "zero-inflated"]],
)
def test_the_posterior_is_invariant(name, boost, monkeypatch):
    key = f"rows: {name}"
    monkeypatch.setitem(harness.MODELS, key, (partial(define_model, name), partial(draw_by_rejection, name)))
    assert harness.compute_max_z_score(key, boost) < MAX_Z_SCORE
