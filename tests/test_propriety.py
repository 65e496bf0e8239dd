"""Improper priors, and the posteriors that they leave without finite mass."""

from functools import partial

import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor.tensor as pt
import pytest

import pymc_pg as pg
from pymc_pg.diagnostics import propriety
from pymc_pg.diagnostics.propriety import check_proper
from pymc_pg.frontend.analysis import lower_model

TWO_PAIRS = np.kron(np.eye(2, dtype=int), [[0, 1], [1, 0]])
PATH = np.eye(4, k=1, dtype=int) + np.eye(4, k=-1, dtype=int)


def add_binomial(logit, successes, trials=10):
    pm.Binomial("y", n=trials, logit_p=logit, observed=successes)


def add_bioassay(deaths=(0, 1, 3, 5), unit=1.0):
    add_binomial(pm.Flat("a") + pm.Flat("b") * unit * np.array([-0.86, -0.30, -0.05, 0.73]), np.array(deaths), 5)


def add_flat_mean(successes):
    add_binomial(pm.Normal("u", pm.Flat("mu"), pm.HalfNormal("s"), shape=len(successes)), np.array(successes))


def add_all_successes(extra):
    b = pm.Flat("b")
    add_binomial(b, 10)
    extra(b)


def add_counts(observed):
    pm.NegativeBinomial("y", mu=pt.exp(pm.Flat("b")), alpha=pm.Exponential("alpha", 1), observed=observed)


def add_classes(logits, labels):
    pm.Categorical("y", p=pm.math.softmax(logits, axis=-1), observed=labels)


def add_walk(intercept, length=300):
    steps = pm.GaussianRandomWalk("w", sigma=pm.HalfNormal("s"), init_dist=pm.Flat.dist(), shape=length)
    add_binomial(intercept + steps, np.full(length, 4))


def add_regression(*columns):
    y = np.arange(len(columns[0])) % 3 == 0
    pm.Bernoulli("y", logit_p=np.column_stack(columns) @ pm.Flat("b", shape=len(columns)), observed=y)


def add_positive_slope(successes):
    add_binomial(pm.Flat("a") + pm.HalfFlat("b") * np.array([-1, 1]), np.array(successes))


def add_groups(successes, scale, mean=0.0, centered=True):
    shape = len(successes)
    effects = pm.Normal("u", mean, scale, shape=shape) if centered else mean + scale * pm.Normal("u", shape=shape)
    add_binomial(effects, np.array(successes))


def add_scale_with_potential(log_prior):
    pm.Potential("prior", log_prior(scale := pm.HalfFlat("s")))
    return scale


def add_measurements(observed, scale):
    add_binomial(b := pm.Flat("b"), 7)
    pm.Normal("z", b, scale, observed=observed)


def add_two_scales(successes, levels):
    effects = pm.Normal("u", 0, pm.HalfFlat("s"), shape=max(levels) + 1)[levels]
    add_binomial(effects + pm.HalfFlat("t") * pm.Normal("v", shape=len(levels)), np.array(successes))


def add_flat_intercept(slope, successes):
    add_binomial(pm.Flat("a") + slope * np.array([-1, 1]), np.array(successes))


def add_horseshoe(outcomes):
    slopes = pm.HalfNormal("global") * pm.HalfCauchy("local", 1, shape=10) * pm.Normal("z", shape=10)
    pm.Bernoulli("y", logit_p=pm.Flat("a") + PREDICTORS @ slopes, observed=outcomes)


def add_potential(logit, log_factor, successes=7):
    add_binomial(logit, successes)
    pm.Potential("factor", log_factor(logit))


def add_half_cauchy_with_potential(log_factor):
    pm.Potential("factor", log_factor(scale := pm.HalfCauchy("s", 1)))
    return scale


def add_schools(count, centered=True):
    """Flat priors on the mean and the scale need three groups (Gelman 2006)."""
    mean, scale = pm.Flat("mu"), pm.HalfFlat("s")
    effects = pm.Normal("u", mean, scale, shape=count) if centered else mean + scale * pm.Normal("u", shape=count)
    pm.Normal("y", effects, 10 + np.arange(count), observed=20 * PREDICTORS[:count, 0])


def add_linear_regression(distribution, row_count, scale):
    mean = PREDICTORS[:row_count, :3] @ pm.Flat("b", shape=3)
    distribution("y", mu=mean, sigma=scale, observed=PREDICTORS[:row_count, 3])


STUDENT = partial(pm.StudentT, nu=4)
PREDICTORS = np.random.default_rng(0).normal(size=(60, 10))
ONES, TIME = np.ones(60), 1.7e9 + 10 * np.arange(60.0)

PROPER = {
    "bioassay": add_bioassay,
    "tiny units": lambda: add_bioassay(unit=1e-8),
    "huge units": lambda: add_bioassay(unit=1e8),
    "group mean": lambda: add_flat_mean([0, 10, 10]),
    "Gaussian likelihood": lambda: add_all_successes(lambda b: pm.Normal("z", b, 0.5, observed=-1)),
    "heavy-tailed likelihood": lambda: add_all_successes(lambda b: pm.StudentT("z", nu=3, mu=b, observed=-1)),
    "quadratic Potential": lambda: add_all_successes(lambda b: pm.Potential("p", -(b**2))),
    "linear Potential": lambda: add_all_successes(lambda b: pm.Potential("p", -b)),
    "counts": lambda: add_counts([0, 0, 1]),
    "reference class": lambda: add_classes(pt.concatenate([[0.0], pm.Flat("b", shape=2)]), [0, 1, 2]),
    "random walk": lambda: add_walk(pm.Normal("a")),
    "connected ICAR": lambda: add_binomial(pm.ICAR("u", W=PATH), np.array([10, 10, 0, 0])),
    "Student slope that separates": lambda: add_flat_intercept(pm.StudentT("b", nu=1.5), [0, 10]),
    "Cauchy slope": lambda: add_flat_intercept(pm.Cauchy("b", 0, 1), [1, 10]),
    "half-Cauchy slope": lambda: add_flat_intercept(pm.HalfCauchy("b", 1), [10, 0]),
    "half-Student slope that separates": lambda: add_flat_intercept(pm.HalfStudentT("b", nu=3), [0, 10]),
    "Cauchy slope and an intercept on a tie": lambda: add_binomial(
        pm.Flat("a") + pm.Cauchy("b", 0, 1) * np.array([0, 1]), np.array([4, 10])
    ),
    "half-Cauchy scale and flat mean": lambda: add_groups([0, 10, 4], pm.HalfCauchy("s", 1), pm.Flat("mu")),
    "half-Student scale and flat mean": lambda: add_groups([0, 10], pm.HalfStudentT("s", nu=2), pm.Flat("mu")),
    "horseshoe and flat intercept": lambda: add_horseshoe(np.arange(60) % 3 == 0),
    "flat times log-normal": lambda: add_binomial(pm.LogNormal("s") * pm.Flat("b"), 10, 50),
    "flat times gamma": lambda: add_binomial(pm.Gamma("s", 2, 1) * pm.Flat("b"), 10, 50),
    "flat times bounded": lambda: add_binomial(pm.Uniform("s", 1, 2) * pm.Flat("b"), 10, 50),
    "saturating dose": lambda: add_binomial(
        pm.Flat("b") / (1 + pm.HalfNormal("k") / np.array([1, 4])), np.array([3, 2])
    ),
    "Potential that widens a prior": lambda: add_potential(pm.Normal("b"), lambda b: 0.4 * b**2),
    "Potential below the likelihood": lambda: add_potential(pm.Flat("b"), lambda b: 2.5 * b),
    "Potential on a scale": lambda: add_groups([3, 6], add_half_cauchy_with_potential(lambda s: 0.5 * pt.log(s))),
    "named dimensions": lambda: add_binomial(pmd.Flat("b").values, 7),
    "named dimensions, scale": lambda: add_groups([3, 6, 5], pmd.HalfFlat("s").values),
    "named dimensions, slope": lambda: add_flat_intercept(pmd.HalfFlat("b").values, [10, 0]),
    "timestamps": lambda: add_regression(ONES, TIME),
    "positive slope": lambda: add_positive_slope([2, 7]),
    "slope that would separate if negative": lambda: add_positive_slope([10, 0]),
    "flat scale": lambda: add_groups([3, 6, 10], pm.HalfFlat("s")),
    "flat scale, not centered": lambda: add_groups([3, 6, 10], pm.HalfFlat("s"), centered=False),
    "flat scale and mean": lambda: add_groups([3, 6, 5], pm.HalfFlat("s"), pm.Flat("mu")),
    "flat variance": lambda: add_groups([3, 6, 5], pt.sqrt(pm.HalfFlat("s"))),
    "two flat scales": lambda: add_two_scales([3, 6, 5, 4, 2, 7], [0, 0, 1, 1, 2, 2]),
    "prior by Potential": lambda: add_groups(
        [0, 10], add_scale_with_potential(lambda s: pm.logp(pm.HalfNormal.dist(), s))
    ),
    "heavy prior by Potential": lambda: add_groups([0, 10], add_scale_with_potential(lambda s: -pt.log1p(s**2))),
    "Jeffreys' prior on noise": lambda: add_measurements([0.1, 0.7], add_scale_with_potential(lambda s: -pt.log(s))),
    "flat and unrelated": lambda: (add_bioassay(), pm.Poisson("z", pm.HalfFlat("rate"), observed=3)),
    "eight schools": lambda: add_schools(8),
    "eight schools, not centered": lambda: add_schools(8, centered=False),
    "three schools": lambda: add_schools(3),
    "linear regression": lambda: add_linear_regression(pm.Normal, 5, pm.HalfFlat("s")),
    "robust regression": lambda: add_linear_regression(STUDENT, 5, pm.HalfFlat("s")),
    "robust regression, Cauchy priors": lambda: STUDENT(
        "y", mu=pm.Flat("a") + PREDICTORS[:, 1] * pm.Cauchy("b", 0, 1), sigma=pm.HalfCauchy("s", 1), observed=TIME % 7
    ),
    "outlier": lambda: add_regression(ONES, np.r_[1e12, np.arange(59.0)]),
}
IMPROPER = {
    "all successes": (lambda: add_binomial(pm.Flat("b"), 10), r"separated.*\(b \+1\).*Give 'b' a proper prior"),
    "quasi-complete": (lambda: add_bioassay((0, 0, 3, 5)), r"separated.*\(a \+0.05, b \+1\)"),
    "tiny units": (lambda: add_bioassay((0, 0, 3, 5), 1e-8), "separated"),
    "huge units": (lambda: add_bioassay((0, 0, 3, 5), 1e8), "separated"),
    "group mean": (lambda: add_flat_mean([0, 0]), r"\(mu -1, u\[0\] -1, u\[1\] -1\).*Give 'mu' a"),
    "many groups": (lambda: add_flat_mean([10] * 20_000), "separated.*19,993 more"),
    "unused": (lambda: (add_bioassay(), pm.Flat("c")), r"unidentified.*\(c \+1\)"),
    "unused scale": (lambda: (add_bioassay(), pm.HalfFlat("c")), "nothing depends on it"),
    "zero counts": (lambda: add_counts([0, 0, 0]), r"separated.*\(b -1\)"),
    "no reference": (lambda: add_classes(pm.Flat("b", shape=3), [0, 1, 2]), r"\(b\[0\] \+1, b\[1\] \+1, b\[2\] \+1\)"),
    "unseen class": (lambda: add_classes(pt.concatenate([[0.0], pm.Flat("b", shape=2)]), [0, 1]), r"\(b\[1\] -1\)"),
    "no trials": (
        lambda: add_binomial(pm.Flat("b", shape=2), np.array([3, 0]), [9, 0]),
        r"unidentified.*\(b\[1\] \+1\)",
    ),
    "two levels": (lambda: add_walk(pm.Flat("a")), "unidentified.*Give 'a', 'w'"),
    "split ICAR": (lambda: add_binomial(pm.ICAR("u", W=TWO_PAIRS), np.array([10, 10, 0, 0])), "separated"),
    "positive slope": (lambda: add_positive_slope([0, 10]), r"separated.*b \+1"),
    "flat scale": (lambda: add_groups([3, 0, 10], pm.HalfFlat("s")), "is improper.*'s'"),
    "flat scale, not centered": (lambda: add_groups([3, 0, 10], pm.HalfFlat("s"), centered=False), "is improper.*'s'"),
    "flat scale and mean": (lambda: add_groups([3, 6], pm.HalfFlat("s"), pm.Flat("mu")), "is improper.*'s'"),
    "flat variance": (lambda: add_groups([3, 6], pt.sqrt(pm.HalfFlat("s"))), "is improper.*'s'"),
    "flat precision": (lambda: add_groups([3, 6, 5, 4], pm.HalfFlat("s") ** -0.5), "is improper.*'s'"),
    "flat log scale": (lambda: add_groups([3, 6, 5, 4], pt.exp(pm.Flat("s"))), "is improper.*'s'"),
    "Jeffreys' prior": (
        lambda: add_groups([3, 6, 5, 4], add_scale_with_potential(lambda s: -pt.log(s))),
        "is improper.*'s'",
    ),
    "exact fit": (
        lambda: add_measurements([0.7, 0.7], add_scale_with_potential(lambda s: -pt.log(s))),
        "is improper.*'s'",
    ),
    "flat noise": (lambda: add_measurements([0.1], pm.HalfFlat("s")), "is improper.*'s'"),
    "scales that grow together": (lambda: add_two_scales([3, 6], [0, 1]), "is improper"),
    "flat alpha": (
        lambda: pm.NegativeBinomial("y", mu=pt.exp(pm.Normal("b")), alpha=pm.HalfFlat("alpha"), observed=[0, 9]),
        "may be improper.*'alpha'",
    ),
    "flat scale of a scale": (
        lambda: add_groups([3, 6, 5], pm.HalfNormal("t", pm.HalfFlat("s"))),
        "may be improper.*'s'",
    ),
    "flat and non-linear": (lambda: add_binomial(pm.Normal("b") + pt.tanh(pm.Flat("c")), 7), "improper.*'c'"),
    "Cauchy slope that separates": (lambda: add_flat_intercept(pm.Cauchy("b", 0, 1), [0, 10]), "is improper.*'a'.*'b'"),
    "half-Cauchy slope": (lambda: add_flat_intercept(pm.HalfCauchy("b", 1), [0, 10]), "is improper.*'a'.*'b'"),
    "Student intercept and three flat slopes": (
        lambda: add_binomial(
            pm.StudentT("a", nu=3) + np.r_[np.eye(3), -np.eye(3)] @ pm.Flat("b", shape=3), np.full(6, 10)
        ),
        "is improper.*'b'.*'a'",
    ),
    "half-Cauchy scale and flat mean": (lambda: add_groups([0, 10], pm.HalfCauchy("s", 1), pm.Flat("mu")), "'mu'.*'s'"),
    "vague precision and flat mean": (
        lambda: add_groups([0, 10], pm.Gamma("tau", 0.01, 0.01) ** -0.5, pm.Flat("mu"), centered=False),
        "is improper.*'mu'.*'tau'",
    ),
    "horseshoe and flat intercept": (lambda: add_horseshoe(PREDICTORS[:, 3] > 0), "is improper.*'a'.*'local'"),
    "flat times half-normal": (
        lambda: add_binomial(pm.HalfNormal("s") * pm.Flat("b"), 10, 50),
        "is improper.*'b'.*'s'",
    ),
    "flat over half-Cauchy": (lambda: add_binomial(pm.Flat("b") / pm.HalfCauchy("s", 1), 10, 50), "is improper.*'s'"),
    "flat times normal": (lambda: add_binomial(pm.Normal("s", 1) * pm.Flat("b"), 10, 50), "improper"),
    "flat times either sign": (lambda: add_binomial(pm.Uniform("s", -1, 2) * pm.Flat("b"), 10, 50), "improper.*'s'"),
    "flat times a square": (
        lambda: add_binomial((pm.Gamma("s", 3, 1) - 1) ** 2 * pm.Flat("b"), 10, 50),
        "improper.*'s'",
    ),
    "Potential that outgrows a prior": (
        lambda: add_potential(pm.Normal("b"), lambda b: b**2),
        "improper.*Potential.*'b'",
    ),
    "Potential that cancels a prior": (lambda: add_potential(pm.Normal("b"), lambda b: b**2 / 2, 10), "separated"),
    "Potential above the likelihood": (lambda: add_potential(pm.Flat("b"), lambda b: 3.5 * b), "is improper.*'b'"),
    "Potential on a heavy tail": (
        lambda: add_potential(pm.Cauchy("b", 0, 1), lambda b: 0.1 * b, 10),
        "is improper.*'b'",
    ),
    "Potential on a scale": (
        lambda: add_groups([3, 6], add_half_cauchy_with_potential(lambda s: -pt.log(s))),
        "is improper.*'s'",
    ),
    "flat and unrelated": (
        lambda: (add_bioassay(), pm.Normal("z", 0, pm.HalfFlat("s"), observed=3)),
        "is improper.*'s'",
    ),
    "named dimensions": (lambda: add_binomial(pmd.Flat("b").values, 10), "separated"),
    "named dimensions, scale": (lambda: add_groups([3], pmd.HalfFlat("s").values), "is improper.*'s'"),
    "named dimensions, slope": (lambda: add_flat_intercept(pmd.HalfFlat("b").values, [0, 10]), "separated"),
    "two schools": (lambda: add_schools(2), "is improper.*'s'"),
    "two schools, not centered": (lambda: add_schools(2, centered=False), "is improper.*'s'"),
    "linear regression": (lambda: add_linear_regression(pm.Normal, 4, pm.HalfFlat("s")), "is improper.*'s'"),
    "robust regression": (lambda: add_linear_regression(STUDENT, 4, pm.HalfFlat("s")), "is improper.*'s'"),
    "copied timestamps": (lambda: add_regression(ONES, TIME, 3 * TIME), "unidentified"),
}


@pytest.mark.parametrize("name", PROPER)
def test_bounded_flat_priors_pass(name):
    with pm.Model() as model:
        PROPER[name]()
    check_proper(lower_model(model))


@pytest.mark.parametrize("name", IMPROPER)
def test_unbounded_flat_priors_are_refused(name):
    build, message = IMPROPER[name]
    with pm.Model() as model:
        build()
    with pytest.raises(pg.ImproperPosteriorError, match=message):
        check_proper(lower_model(model))


def test_the_step_checks_when_built_and_after_new_data():
    with pm.Model():
        add_binomial(pm.Flat("b"), pm.Data("successes", 7))
        step = pg.PolyaGammaGibbs()
        pm.set_data({"successes": 10})
        for action in (pg.PolyaGammaGibbs, lambda: step.setup_chain(0, 10, 10)):
            with pytest.raises(pg.ImproperPosteriorError):
                action()


def test_a_flat_coefficient_that_is_left_to_another_step_is_checked_too():
    with pm.Model() as model:
        add_bioassay((0, 0, 3, 5))
        with pytest.raises(pg.ImproperPosteriorError, match="separated"):
            pg.PolyaGammaGibbs([model["a"]])


def test_one_row_among_many_decides():
    x = np.random.default_rng(0).normal(size=30_000)
    y = x > 0
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=pm.Flat("a") + pm.Flat("b") * x, observed=pm.Data("outcomes", y.astype(int)))
        with pytest.raises(pg.ImproperPosteriorError, match="separated"):
            check_proper(lower_model(model))
        y[12_347] ^= True
        pm.set_data({"outcomes": y.astype(int)})
    check_proper(lower_model(model))


@pytest.mark.parametrize("magnitude", [1e200, 1e-200])
def test_predictors_whose_squares_are_out_of_range(magnitude):
    with pm.Model() as model:
        add_bioassay(unit=magnitude)
    with pytest.raises(ValueError, match=r"predictor of 'b' has the magnitude 8.6e.*rescale"):
        pg.diagnose(model)
    check_proper(lower_model(model))


def test_proper_priors_are_not_examined(monkeypatch):
    monkeypatch.delattr(propriety, "find_flat_directions")
    with pm.Model() as model:
        add_binomial(pm.Normal("b", 0, 10), 10)
    check_proper(lower_model(model))
