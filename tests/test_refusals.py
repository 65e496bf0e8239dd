"""A refusal names the variable, the cause and the remedy, and `explain` says what the step would do."""

import pickle
import re

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from densities import COLUMN, COUNTS, GROUP, N, X, Y, add_bernoulli, add_slopes, build_model, build_predictor
from pytensor.compile.builders import OpFromGraph

import pymc_pg as pg


def add_binary(p):
    return pm.Bernoulli("y", p, observed=Y)


def define_minibatch():
    design, outcomes = pm.Minibatch(X, Y.astype(float), batch_size=4)
    pm.Bernoulli("y", logit_p=design @ add_slopes(), observed=outcomes, total_size=N)


def test_a_refusal_gives_the_cause_and_the_remedy():
    model = build_model(lambda: add_binary(0.2 + 0.5 * pm.Bernoulli("z", 0.5)))
    with pytest.raises(pg.UnsupportedModelError) as raised:
        pg.PolyaGammaGibbs(model=model)
    message = str(raised.value)
    assert re.search(r"  - .*no continuous free variable(?s:.*)without `step`", message), message
    assert pg.explain(model) == message == str(pickle.loads(pickle.dumps(raised.value)))


def define_hidden_noise():
    rng = pt.random.type.random_generator_type()
    noise = OpFromGraph([rng], pt.random.normal(size=N, rng=rng).owner.outputs)
    pm.Potential("y", -pt.softplus(build_predictor() + noise(pytensor.shared(np.random.default_rng(0)))[1]))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("define", [define_minibatch, define_hidden_noise])
def test_random_densities_are_refused(define):
    with pytest.raises(pg.UnsupportedModelError, match=r"'y'.*minibatch.*needs all the data"):
        pg.PolyaGammaGibbs(model=build_model(define))


def define_mixed():
    effects = pm.Normal("u", 0, pm.HalfNormal("s"), shape=4)
    logit = build_predictor() + effects[GROUP] * pm.Bernoulli("on", 0.5) + pt.i0(pm.Normal("c"))
    pm.Binomial("y", 7, logit_p=logit, observed=np.ma.masked_array(COUNTS, GROUP == 2))
    pm.Normal("z", effects, observed=COLUMN[:4])
    pm.Poisson("w", pm.Gamma("rate", 2, 1), observed=3)


@pytest.fixture(scope="module")
def model():
    with pytest.warns(pm.exceptions.ImputationWarning):
        return build_model(define_mixed)


@pytest.mark.parametrize("names", ["b", "s", "a b u s", "u s y_unobserved", "a rate"])
def test_vars_are_taken_exactly(model, names):
    chosen = [model[name] for name in names.split()]
    assert set(pg.PolyaGammaGibbs(chosen, model=model).vars) == {model.rvs_to_values[rv] for rv in chosen}


def test_vars_that_cannot_be_taken_are_refused(model):
    with pytest.raises(pg.UnsupportedModelError, match="'on': it is discrete\nLeave them out of `vars`"):
        pg.PolyaGammaGibbs([model["b"], model["on"]], model=model)


def test_explain_accounts_for_every_variable(model):
    with model:
        report = pg.explain()
    assert repr(report) == report
    assert report.splitlines() == [
        "Likelihoods",
        "  y_observed: Binomial, 9 rows (logistic, Pólya-Gamma weights)",
        "  z: Normal, Gaussian in the coefficients",
        "  w: Poisson, free of the coefficients",
        "Coefficients, drawn in closed form",
        "  u: 4 elements",
        "  a: 1 element",
        "  b: 3 elements",
        "Hyperparameters, moved by the step",
        "  s: 1 element, by Metropolis updates; its HalfNormal prior is constrained (the log transform)",
        "  c: 1 element, by Metropolis updates; the Binomial likelihood of 'y_observed' depends on 'c' through `I0`",
        "  rate: 1 element, by Metropolis updates; its Gamma prior is constrained (the log transform)",
        "Missing outcomes, drawn by the step",
        "  y_unobserved: 3 elements",
        "Left to PyMC's other samplers",
        "  on: it is discrete",
    ]


def test_many_hyperparameters_are_assigned_to_the_step():
    model = build_model(lambda: add_bernoulli(build_predictor() + pm.Beta("c", 2, 2, shape=(N, 9)).sum(axis=1)))
    assert pg.PolyaGammaGibbs(model=model).vars == model.value_vars
    assert "Left to" not in pg.explain(model)


def test_explain_gives_the_route_of_each_likelihood():
    def define_model():
        eta = build_predictor()
        pm.ZeroInflatedPoisson("y", 0.8, pt.exp(eta), observed=COUNTS * Y)
        pm.StudentT("z", 4, mu=eta, observed=COLUMN)
        pm.Normal("w", eta, observed=COLUMN)

    zero_count = np.sum(COUNTS * Y == 0)
    assert pg.explain(build_model(define_model)).splitlines()[1:4] == [
        f"  y: Mixture, {zero_count} rows (general, Gaussian surrogate), "
        f"{N - zero_count} rows (log-linear, Gaussian surrogate)",
        "  z: StudentT, 12 rows (Student, scale mixture of normals)",
        "  w: Normal, Gaussian in the coefficients",
    ]
