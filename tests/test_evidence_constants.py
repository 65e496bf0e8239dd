"""The evidence includes the normalizing constants that PyMC omits, or is NaN with the reason."""

import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor.tensor as pt
import pytest
from pymc.distributions import transforms
from scipy import integrate, special, stats

import pymc_pg as pg
from pymc_pg.diagnostics.normalization import compute_evidence_offset
from pymc_pg.frontend.model_graph import ModelGraph

pytestmark = pytest.mark.filterwarnings("ignore::pymc_pg.PoorFitWarning")

PATH = np.eye(4, k=1, dtype=int) + np.eye(4, k=-1, dtype=int)
ISLANDS = np.kron(np.eye(2, dtype=int), [[0, 1], [1, 0]])
ORDERED = {"transform": transforms.ordered, "initval": [0.5, 1, 2]}
LOG_EVIDENCE = np.log(
    integrate.quad(lambda b: stats.norm.pdf(b, 1, 2) * stats.binom.pmf(7, 20, special.expit(b)), -9, 9)[0]
)


def fit_with_extra_variable(add_variable):
    with pm.Model():
        pm.Binomial("y", 20, logit_p=pm.Normal("b", 1, 2), observed=7)
        add_variable()
        return pg.fit_laplace(random_seed=1)["fit"]


UNUSED = {
    "CAR": lambda: pm.CAR("u", np.ones(4), PATH, alpha=0.5, tau=2.0),
    "ICAR": lambda: pm.ICAR("u", W=PATH + np.eye(4, k=2, dtype=int) + np.eye(4, k=-2, dtype=int), sigma=0.3),
    "ordered": lambda: pm.Normal("u", 1, 2, shape=3, **ORDERED),
    "ordered, unequal": lambda: pm.Normal("u", [1, 0, 2], [1, 2, 1.5], **ORDERED),
    "log of a normal": lambda: pm.Normal("u", -1, 2, transform=transforms.log, initval=1),
    "constant Potential": lambda: pm.Potential("u", pt.zeros(())),
}


@pytest.mark.parametrize("name", UNUSED)
def test_an_unused_variable_does_not_change_the_evidence(name):
    fit = fit_with_extra_variable(UNUSED[name])
    error = float(fit["log_marginal_likelihood_is_se"])
    assert error < 0.03
    assert float(fit["log_marginal_likelihood_is"]) == pytest.approx(LOG_EVIDENCE, abs=4.5 * error)
    assert float(fit["log_marginal_likelihood"]) == pytest.approx(LOG_EVIDENCE, abs=0.35)


# The mass of each density over its value variable.
MASSES = {
    "half-normal": (lambda: pm.HalfNormal("u", pm.Exponential("s")), 1),
    "uniform with learned bounds": (lambda: pm.Uniform("u", -1, pm.Exponential("s")), 1),
    "truncated": (lambda: pm.Truncated("u", pm.Laplace.dist(0, 1), lower=0.5), 1),
    "other transform": (lambda: pm.Gamma("u", 2, pm.Exponential("s"), default_transform=transforms.log_exp_m1), 1),
    "no transform": (lambda: pm.HalfNormal("u", default_transform=None), 1),
    "Dirichlet": (lambda: pm.Dirichlet("u", np.ones(3)), 1),
    "LKJ": (lambda: pm.LKJCholeskyCov("u", n=2, eta=2, sd_dist=pm.Exponential.dist(1)), 1),
    "random walk": (lambda: pm.GaussianRandomWalk("u", init_dist=pm.Normal.dist(), shape=3), 1),
    "named dimensions": (lambda: (pmd.HalfNormal("s"), pmd.Uniform("t"), pmd.ZeroSumNormal("u", core_dims="k")), 1),
    "ordered, learned": (lambda: pm.Normal("u", pm.Normal("m"), pm.HalfNormal("s"), shape=3, **ORDERED), 1 / 6),
    "ordered, batch": (
        lambda: pm.Normal("u", [[0], [3]], shape=(2, 2), transform=transforms.ordered, initval=[[0, 1]] * 2),
        1 / 4,
    ),
    "ordered half-normal": (lambda: pm.HalfNormal("u", shape=3, **ORDERED), 1 / 6),
    "positive ordered": (
        lambda: pm.Normal("u", shape=3, transform=transforms.Ordered(positive=True), initval=[1, 2, 3]),
        1 / 48,
    ),
    "descending": (
        lambda: pm.Normal("u", [1e3, 1e3 + 1e-3], 1e-3, transform=transforms.Ordered(ascending=False), initval=[1, 0]),
        stats.norm.cdf(-(0.5**0.5)),
    ),
    "ordered exponentials": (lambda: pm.Exponential("u", [1, 2, 3], **ORDERED), 1 / 6 * 2 / 5),
    "interval": (
        lambda: pm.Exponential("u", 2, shape=2, default_transform=transforms.Interval(-1, 1)),
        (1 - np.exp(-2)) ** 2,
    ),
    "CAR, batch": (lambda: pm.CAR("u", np.zeros(4), PATH, 0.5, pm.HalfNormal("t"), shape=(2, 4)), (2 * np.pi) ** 4 / 4),
}


@pytest.mark.parametrize("name", MASSES)
def test_masses(name):
    add_variable, mass = MASSES[name]
    with pm.Model(coords={"k": range(3)}) as model:
        add_variable()
    assert compute_evidence_offset(ModelGraph(model)) == (pytest.approx(-np.log(mass), abs=1e-4), None)


UNDEFINED = {
    "flat": (lambda: pm.Normal("v", pm.Flat("u")), "is improper"),
    "flat, named dimensions": (lambda: pmd.Flat("u"), "is improper"),
    "flat start": (lambda: pm.GaussianRandomWalk("u", init_dist=pm.Flat.dist(), shape=4), "is improper"),
    "custom": (lambda: pm.CustomDist("u", logp=lambda value: -(value**2)), "not known to integrate"),
    "islands": (lambda: pm.ICAR("u", W=ISLANDS), "not connected"),
    "ICAR with a learned sigma": (lambda: pm.ICAR("u", W=PATH, sigma=pm.HalfNormal("s")), "depends on 's'"),
    "ordered, learned": (lambda: pm.Normal("u", pm.Normal("m", shape=3), **ORDERED), "ordered transform"),
    "ordered, correlated": (lambda: pm.MvNormal("u", np.arange(3), np.eye(3) + 1, **ORDERED), "ordered transform"),
    "log, learned": (lambda: pm.Normal("u", pm.Normal("m"), transform=transforms.log, initval=1), "log transform"),
    "simplex": (lambda: pm.Normal("u", shape=2, transform=transforms.simplex, initval=[0.5, 0.5]), "simplex"),
    "circular": (lambda: pm.VonMises("u", 0, 1), "circular"),
    "LKJ": (lambda: pm.LKJCholeskyCov("u", n=2, eta=2, sd_dist=pm.Normal.dist()), "sd_dist"),
}


@pytest.mark.parametrize("name", UNDEFINED)
def test_unknown_masses(name):
    add_variable, cause = UNDEFINED[name]
    with pm.Model() as model:
        add_variable()
    offset, reason = compute_evidence_offset(ModelGraph(model))
    assert np.isnan(offset)
    assert cause in reason
    assert reason.count("the density of") == reason.count("the density of 'u'") == 1


def compute_log_binomial(logit):
    return pm.logp(pm.Binomial.dist(20, logit_p=logit), 7)


def test_a_logistic_likelihood_in_a_potential_has_evidence():
    with pm.Model():
        pm.Potential("y", compute_log_binomial(pm.Normal("b", 1, 2)))
        fit = pg.fit_laplace(random_seed=1)["fit"]
    assert float(fit["log_marginal_likelihood_is"]) == pytest.approx(LOG_EVIDENCE, abs=0.02)


@pytest.mark.parametrize("is_separate", [True, False])
@pytest.mark.parametrize("fit", [pg.fit_laplace, pg.fit_variational])
def test_a_potential_that_flattens_a_prior_leaves_no_evidence(fit, is_separate):
    with pm.Model():
        log_likelihood = compute_log_binomial(b := pm.Normal("b"))
        if is_separate:
            pm.Potential("y", log_likelihood)
        pm.Potential("tilt", b**2 / 2 + (0 if is_separate else log_likelihood))
        estimate = fit(random_seed=1)["fit"]["log_marginal_likelihood_is"]
    assert np.isnan(estimate)
    assert "Potential 'tilt'" in estimate.attrs["reason"]
