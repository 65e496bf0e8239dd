"""The propriety check and `diagnose`, for likelihoods other than the logistic."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from densities import name_cases

import pymc_pg as pg

GROUP = np.repeat([0, 1, 2], 4)
X = np.linspace(-1, 1.3, 12)
COUNTS = np.array([2, 0, 1, 4, 1, 0, 3, 0, 0, 2, 0, 1])
TIMES = np.linspace(0.3, 2.5, 12)


def add_censored(distribution, is_event):
    return pm.Censored("y", distribution, lower=None, upper=np.where(is_event, np.inf, TIMES), observed=TIMES)


# Each gets the predictor and counts. With only zeros in a level, that level's effect runs to the given side.
ONE_SIDED = {
    "poisson": (lambda eta, y: pm.Poisson("y", TIMES * pt.exp(eta), observed=y), -1),
    "probit": (lambda eta, y: pm.Bernoulli("y", pm.math.invprobit(eta), observed=y > 0), -1),
    "cloglog": (lambda eta, y: pm.Bernoulli("y", 1 - pt.exp(-pt.exp(eta)), observed=y > 0), -1),
    "ordered logistic": (lambda eta, y: pm.OrderedLogistic("y", eta, [0, 1], observed=y.clip(0, 2)), -1),
    "ordered probit": (lambda eta, y: pm.OrderedProbit("y", eta, [0, 1], observed=y.clip(0, 2)), -1),
    "weibull": (lambda eta, y: add_censored(pm.Weibull.dist(pm.HalfNormal("s"), pt.exp(eta)), y > 0), 1),
    "tobit": (lambda eta, y: add_censored(pm.Normal.dist(eta, 0.8), y > 0), 1),
    "zero-inflated": (lambda eta, y: pm.ZeroInflatedPoisson("y", 0.7, pt.exp(eta), observed=y), -1),
    "general": (lambda eta, y: pm.Poisson("y", pt.softplus(eta), observed=y), -1),
}


@pytest.mark.parametrize(**name_cases(ONE_SIDED))
def test_a_level_without_events_is_separated(case):
    define, sign = case
    with pm.Model() as bounded:
        define(pm.Flat("b", shape=3)[GROUP], COUNTS)
    pg.PolyaGammaGibbs(model=bounded)
    report = pg.diagnose(bounded)
    assert (report.separation, report.infinite, report.unidentified) == ("none", {}, [])
    with pm.Model() as separated:
        define(pm.Flat("b", shape=3)[GROUP], COUNTS * (GROUP != 1))
    with pytest.raises(pg.ImproperPosteriorError, match=r"(separated|fall to zero).*b\[1\]"):
        pg.PolyaGammaGibbs(model=separated)
    assert pg.diagnose(separated).infinite == {"b[1]": sign}


IMPROPER = {
    "guessing floor": lambda: pm.Bernoulli("y", 0.2 + 0.8 * pt.sigmoid(pm.Flat("b")), observed=COUNTS > 0),
    "zero inflation": lambda: pm.ZeroInflatedPoisson(
        "y", pt.sigmoid(pm.Flat("b")), pt.exp(pm.Normal("c")), observed=COUNTS
    ),
    "collinear normal": lambda: pm.Normal("y", pm.Flat("a") * X + pm.Flat("b") * 2 * X, observed=TIMES),
    "two flat predictors": lambda: pm.Normal(
        "y", pm.Flat("a"), pt.exp(np.c_[X, X**2] @ pm.Flat("b", shape=2) + pm.Normal("c", shape=12)), observed=TIMES
    ),
    "growing Potential": lambda: (
        pm.Poisson("y", pt.exp(b := pm.Normal("b")), observed=COUNTS),
        pm.Potential("p", b**4),
    ),
}


@pytest.mark.parametrize(**name_cases(IMPROPER))
def test_what_cannot_be_shown_proper_is_refused(case):
    with pm.Model(), pytest.raises(pg.ImproperPosteriorError, match=r"'[ab]'"):
        case()
        pg.PolyaGammaGibbs()


@pytest.mark.parametrize("prior", [pm.Flat, pm.Normal])
@pytest.mark.parametrize("is_empty", [False, True])
def test_an_empty_ordinal_category_is_separated(prior, is_empty):
    with pm.Model() as model:
        cutpoints = prior("c", shape=2, transform=pm.distributions.transforms.ordered, initval=[-1, 1])
        pm.OrderedLogistic("y", pm.Normal("b") * X, cutpoints, observed=COUNTS.clip(0, 1 if is_empty else 2))
    report = pg.diagnose(model)
    assert report.infinite == ({"c[1]": 1} if is_empty else {})
    assert (report.improper is not None) == (is_empty and prior is pm.Flat)


def test_collinear_columns_of_a_normal_model_are_reported():
    with pm.Model() as model:
        mean = np.c_[X, 2 * X, X**2] @ pm.Normal("b", shape=3)
        pm.Normal("y", mean, pm.HalfNormal("s"), observed=TIMES)
    (direction,) = pg.diagnose(model).unidentified
    assert set(direction.steps) == {"b[0]", "b[1]"}


def test_the_cutpoints_of_an_ordered_probit_are_collinear_only_with_an_intercept():
    for has_intercept in (False, True):
        with pm.Model() as model:
            cutpoints = pm.Normal("c", [-1, 0, 1], 2, transform=pm.distributions.transforms.ordered)
            eta = pm.Normal("b") * X + (pm.Normal("a") if has_intercept else 0)
            pm.OrderedProbit("y", eta, cutpoints, observed=COUNTS.clip(0, 3))
        report = pg.diagnose(model)
        assert (len(report.unidentified), report.collinear) == (has_intercept, [])


def test_diagnose_takes_a_likelihood_that_only_pytensor_computes():
    with pm.Model():
        pm.VonMises("y", kappa=pt.exp(pm.Normal("b") * X), observed=TIMES)
        report = pg.diagnose()
    assert (report.separation, report.improper) == ("none", None)
    assert "no coefficients to examine" in str(report)
