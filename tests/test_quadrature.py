"""Each likelihood and prior against quadrature of a density that is written out here, in SciPy."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import assert_matches_quadrature, assert_mean, both_samplers, log_binomial, sample_by_step
from scipy import stats
from scipy.special import logsumexp

X = np.array([-1.5, -0.4, 0.3, 1.1, 2.6])
SUCCESSES, TRIALS = np.array([1, 0, 3, 2, 6]), np.array([4, 0, 5, 3, 7])


def compute_line(a, b):
    return a[..., None] + b[..., None] * X


def compute_log_likelihood(a, b):
    return log_binomial(SUCCESSES, TRIALS, compute_line(a, b)).sum(axis=-1)


def compute_log_prior(a, b):
    return stats.norm.logpdf(a, 0.5, 1.5) + stats.norm.logpdf(b, -0.4, 0.7)


def build_line():
    return pm.Normal("a", 0.5, 1.5) + pm.Normal("b", -0.4, tau=1 / 0.49) * X


def check_line(model, log_density, ranges=((-6, 6), (-6, 6)), **options):
    posterior = sample_by_step(model, **options).posterior
    assert_matches_quadrature([posterior["a"], posterior["b"]], log_density, *ranges)


@both_samplers
def test_a_correlated_prior(boost):
    mean, covariance = [0.6, -1.0], [[2.0, -0.9], [-0.9, 0.6]]
    with pm.Model() as model:
        both = pm.MvNormal("both", np.array(mean), np.array(covariance))
        logit = pm.Deterministic("a", both[0]) + pm.Deterministic("b", both[1]) * X
        pm.Binomial("y", TRIALS, logit_p=logit, observed=SUCCESSES)
    prior = stats.multivariate_normal(mean, covariance)
    check_line(model, lambda a, b: prior.logpdf(np.stack([a, b], -1)) + compute_log_likelihood(a, b), boost=boost)


@both_samplers
@pytest.mark.parametrize(
    ("define", "prior"),
    [
        (lambda name: pm.StudentT(name, 4, mu=-0.7, sigma=0.4), stats.t(4, -0.7, 0.4)),
        (lambda name: pm.Cauchy(name, -0.7, 0.3), stats.cauchy(-0.7, 0.3)),
        (lambda name: pm.Laplace(name, 0.4, 0.3), stats.laplace(0.4, 0.3)),
    ],
    ids=["Student", "Cauchy", "Laplace"],
)
def test_heavy_tails(define, prior, boost):
    with pm.Model() as model:
        pm.Binomial("y", TRIALS, logit_p=define("a") + define("b") * X, observed=SUCCESSES)
    check_line(model, lambda a, b: prior.logpdf(a) + prior.logpdf(b) + compute_log_likelihood(a, b), boost=boost)


@both_samplers
def test_weighted_rows(boost):
    weights, y = np.array([0.2, 3.7, 0.0, 1.0, 12.5]), np.array([0, 1, 1, 0, 1])
    with pm.Model() as model:
        pm.Potential("y", weights * pm.logp(pm.Bernoulli.dist(logit_p=build_line()), y))
    check_line(
        model,
        lambda a, b: compute_log_prior(a, b) + (weights * log_binomial(y, 1, compute_line(a, b))).sum(-1),
        boost=boost,
    )


@both_samplers
def test_a_gaussian_outcome_with_an_unknown_scale(boost):
    w = np.array([-0.3, 0.9, 0.1, 1.8, 1.1])
    with pm.Model() as model:
        mean = build_line()
        pm.Binomial("y", TRIALS, logit_p=mean, observed=SUCCESSES)
        pm.Normal("w", mean, pm.LogNormal("s", -0.3, 0.5), observed=w)

    def log_density(a, b, log_s):
        gaussian = stats.norm.logpdf(w, compute_line(a, b), np.exp(log_s)[..., None]).sum(-1)
        return compute_log_prior(a, b) + compute_log_likelihood(a, b) + gaussian + stats.norm.logpdf(log_s, -0.3, 0.5)

    draws = sample_by_step(model, boost=boost).posterior
    assert_matches_quadrature([draws["a"], draws["b"], np.log(draws["s"])], log_density, (-3, 3), (-2, 2), (-2.5, 2))


@pytest.mark.parametrize(("size", "boost"), [(1, True), (1, False), (10_000, True)])
def test_counts_with_an_exposure_and_unknown_dispersion(size, boost):
    exposure, y = size * np.array([1, 2, 0.5, 3, 1]), size * np.array([2, 1, 1, 9, 1])
    with pm.Model() as model:
        pm.NegativeBinomial("y", mu=exposure * pt.exp(build_line()), alpha=pm.LogNormal("alpha", 1, 0.7), observed=y)

    def log_density(a, b, log_alpha):
        alpha = np.exp(log_alpha)[..., None]
        counts = stats.nbinom.logpmf(y, alpha, alpha / (alpha + exposure * np.exp(compute_line(a, b)))).sum(-1)
        return compute_log_prior(a, b) + counts + stats.norm.logpdf(log_alpha, 1, 0.7)

    draws = sample_by_step(model, boost=boost).posterior
    scalars = [draws["a"], draws["b"], np.log(draws["alpha"])]
    assert_matches_quadrature(scalars, log_density, (-3, 4.5), (-2.5, 2.5), (-2.5, 4.5))


def test_counts_by_their_probability():
    y = np.array([2, 1, 0, 9, 4])
    with pm.Model() as model:
        pm.NegativeBinomial("y", n=2.5, p=pm.math.sigmoid(build_line()), observed=y)
    check_line(model, lambda a, b: compute_log_prior(a, b) + log_binomial(2.5, 2.5 + y, compute_line(a, b)).sum(-1))


@both_samplers
def test_classes_with_a_reference(boost):
    labels = np.array([0, 2, 1, 1, 2])
    with pm.Model() as model:
        a, b = pm.Normal("a", 0.5, 1.5), pm.Normal("b", -0.4, 0.7)
        pm.Categorical("y", logit_p=pt.stack([np.zeros(5), a + np.zeros(5), b * X], axis=1), observed=labels)

    def log_density(a, b):
        logits = np.stack([compute_line(0 * a, 0 * b), compute_line(a, 0 * b), compute_line(0 * a, b)], axis=-1)
        return compute_log_prior(a, b) + (logits[..., np.arange(5), labels] - logsumexp(logits, axis=-1)).sum(-1)

    check_line(model, log_density, boost=boost)


def test_classes_without_a_reference_mix_along_the_direction_that_only_the_prior_sees():
    counts, means = np.array([5000, 3000, 2000]), np.array([1.0, 0.0, -2.0])
    with pm.Model() as model:
        pm.Multinomial("y", counts.sum(), pm.math.softmax(pm.Normal("b", means, 5)), observed=counts)
    b = sample_by_step(model).posterior["b"].to_numpy()

    def log_density(level, first, second):
        logits = np.stack([first, second, 0 * first], axis=-1)
        logits += (level - logits.mean(axis=-1))[..., None]
        return (stats.norm.logpdf(logits, means, 5) + counts * logits).sum(-1) - counts.sum() * logsumexp(logits, -1)

    scalars = [b.mean(axis=2), b[..., 0] - b[..., 2], b[..., 1] - b[..., 2]]
    assert_matches_quadrature(scalars, log_density, (-18, 18), (0.75, 1.1), (0.2, 0.6))


@pytest.mark.parametrize("centered", [True, False])
@pytest.mark.parametrize("slab", [None, 1.5])
def test_the_horseshoe(centered, slab):
    """Each coefficient has a row of its own, so given τ the posterior is a product of integrals."""
    successes = np.array([10, 12, 9, 19, 3, 11])

    def regularize_scale(scale):
        return scale if slab is None else scale * slab / (slab**2 + scale**2) ** 0.5

    with pm.Model() as model:
        scale = regularize_scale(pm.HalfCauchy("tau", 0.3) * pm.HalfCauchy("lam", 1, shape=6))
        b = pm.Normal("b", 0, scale) if centered else pm.Deterministic("b", pm.Normal("z", shape=6) * scale)
        pm.Binomial("y", 20, logit_p=b, observed=successes)
    draws = sample_by_step(model).posterior

    log_tau, log_lam, z = np.linspace(-10, 8, 91), np.linspace(-10, 10, 81), np.sinh(np.linspace(-10, 10, 401)) / 2000
    b = regularize_scale(np.exp(log_tau[:, None, None] + log_lam[:, None])) * z
    prior = stats.norm.pdf(z) * np.gradient(z) / np.cosh(log_lam[:, None])
    joint = prior * np.exp(log_binomial(successes[:, None, None, None], 20, b))
    evidence = joint.sum(axis=(2, 3))
    weights = evidence.prod(axis=0) / np.cosh(log_tau - np.log(0.3))
    weights /= weights.sum()
    for power in (1, 2):
        assert_mean(np.log(draws["tau"]) ** power, weights @ log_tau**power)
        for j, expected in enumerate((joint * b**power).sum(axis=(2, 3)) / evidence @ weights):
            assert_mean(draws["b"][..., j] ** power, expected)


@both_samplers
def test_more_columns_than_rows(boost):
    """The two logits are Gaussian a priori, and the rest of the coefficients keep their prior."""
    rng = np.random.default_rng(0)
    design = rng.normal(0, 0.05, (2, 600)) + rng.normal(0, 0.05, 600)
    with pm.Model() as model:
        pm.Binomial("y", 6, logit_p=design @ pm.Normal("b", 0.3, 1.4, shape=600), observed=[1, 5])
    b = sample_by_step(model, 1000, boost=boost).posterior["b"].to_numpy()
    prior = stats.multivariate_normal(0.3 * design.sum(axis=1), 1.4**2 * design @ design.T)

    def log_density(first, second):
        return prior.logpdf(np.stack([first, second], -1)) + log_binomial(1, 6, first) + log_binomial(5, 6, second)

    assert_matches_quadrature([b @ row for row in design], log_density, (-9, 9), (-9, 9))
    unseen = np.linalg.svd(design)[2][2]
    assert_mean(((b - 0.3) @ unseen) ** 2, 1.4**2)


@settings(max_examples=12, derandomize=True, deadline=None, database=None)
@given(
    mean=st.floats(-6, 6),
    sd=st.floats(0.05, 20),
    rows=st.lists(
        st.tuples(st.integers(0, 300), st.integers(0, 30), st.floats(-3, 3), st.floats(-8, 8)), min_size=1, max_size=4
    ),
)
def test_any_binomial_rows(mean, sd, rows):
    successes, failures, x, offset = map(np.array, zip(*rows, strict=True))
    with pm.Model() as model:
        pm.Binomial("y", successes + failures, logit_p=pm.Normal("b", mean, sd) * x + offset, observed=successes)

    def log_density(b):
        return stats.norm.logpdf(b, mean, sd) + log_binomial(
            successes, successes + failures, b[:, None] * x + offset
        ).sum(1)

    assert_matches_quadrature([sample_by_step(model).posterior["b"]], log_density, (-150, 150))
