"""Tiny models whose posteriors are known from quadrature."""

import tracemalloc

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from reference import (
    assert_matches_quadrature,
    assert_moments,
    assert_same_posterior,
    both_samplers,
    log_binomial,
    sample_by_step,
)
from scipy import stats


def define_proportion(successes, trials, mean=0.0, sd=1.0, **shape):
    b = pm.Normal("b", mean, sd, **shape)
    pm.Binomial("y", trials, logit_p=b, observed=successes)
    return b


def define_with_data():
    b = pm.Normal("b")
    p = pm.Deterministic("p", pm.math.sigmoid(b * pm.Data("x", np.ones(10))))
    pm.Bernoulli("y", p, observed=pm.Data("seen", np.arange(10) < 7))


def define_slope():
    pm.Bernoulli("y", logit_p=pm.Normal("b") * np.array([-2, -1, 1, 2]), observed=[0, 1, 1, 1])


def define_far_tail():
    pm.Bernoulli("y", logit_p=pm.Normal("b") + np.array([200, 0]), observed=[0, 1])


def define_counts():
    pm.NegativeBinomial("y", mu=pt.exp(pm.Normal("b", 0, 2)), alpha=0.7, observed=[0, 0, 1, 3, 7])


ORDINARY = {
    "seven of ten": (lambda: define_proportion(7, 10), 0.6123, 0.5643),
    "a vector of one": (lambda: define_proportion([7], 10, shape=(1,)), 0.6123, 0.5643),
    "data and a deterministic": (define_with_data, 0.6123, 0.5643),
    "a prior off center": (lambda: define_proportion(2, 10, 1.5, 0.3), 1.0214, 0.2769),
    "a slope": (define_slope, 0.7014, 0.6260),
    "the far tail": (define_far_tail, -0.4132, 0.9106),
    "a Gaussian outcome too": (lambda: pm.Normal("w", define_proportion(7, 10), 0.5, observed=-1), -0.2700, 0.3681),
    "counts": (define_counts, 0.7993, 0.6035),
}
SLOW_WITHOUT_BOOST = {
    "separation": (lambda: define_proportion(10, 10, sd=10), 9.761, 5.636),
    "rare events": (lambda: define_proportion(5, 10_000, sd=10), -7.687, 0.466),
    "rare events, row by row": (
        lambda: pm.Bernoulli("y", logit_p=pm.Normal("b", 0, 10), observed=np.arange(10_000) < 5),
        -7.687,
        0.466,
    ),
    "a Student prior": (lambda: pm.Binomial("y", 10, logit_p=pm.StudentT("b", 3, sigma=2.5), observed=9), 2.189, 1.035),
}


@pytest.mark.parametrize(
    ("name", "boost"),
    [*((name, True) for name in ORDINARY | SLOW_WITHOUT_BOOST), *((name, False) for name in ORDINARY)],
)
def test_one_coefficient(name, boost):
    define, mean, sd = (ORDINARY | SLOW_WITHOUT_BOOST)[name]
    with pm.Model() as model:
        define()
    assert_moments(sample_by_step(model, 3000, boost=boost).posterior["b"], mean, sd)


def test_bioassay_with_flat_priors():
    with pm.Model() as model:
        logit = pm.Flat("a") + pm.Flat("b") * np.array([-0.86, -0.30, -0.05, 0.73])
        pm.Binomial("y", 5, logit_p=logit, observed=[0, 1, 3, 5])
    posterior = sample_by_step(model, 4000).posterior
    assert_moments(posterior["a"], 1.315, 1.102)
    assert_moments(posterior["b"], 11.64, 5.773)


def test_a_quartic_potential():
    with pm.Model() as model:
        pm.Potential("penalty", -(pm.Normal("b", 0.5, 2) ** 4))
    assert_matches_quadrature([sample_by_step(model).posterior["b"]], lambda b: -((b - 0.5) ** 2) / 8 - b**4, (-4, 4))


def test_a_clipped_probability():
    with pm.Model() as model:
        pm.Binomial("y", 10, pt.clip(pm.math.sigmoid(pm.Normal("b", 0, 2)), 0.2, 0.8), observed=10)
    draws = [sample_by_step(model, 4000).posterior["b"]]
    assert_matches_quadrature(
        draws, lambda b: 10 * np.log(np.clip(1 / (1 + np.exp(-b)), 0.2, 0.8)) - b**2 / 8, (-12, 12)
    )


@both_samplers
@pytest.mark.parametrize("centered", [True, False])
@pytest.mark.parametrize("missing", [False, True])
@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
def test_a_group_scale(centered, missing, boost):
    observed = np.array([2, 4, 6, 9, np.nan][: 4 + missing])
    with pm.Model() as model:
        s = pm.HalfNormal("s", 1)
        logit = pm.Normal("u", 0, s, shape=len(observed)) if centered else s * pm.Normal("z", shape=len(observed))
        pm.Binomial("y", 10, logit_p=logit, observed=observed)
    assert_moments(sample_by_step(model, boost=boost, progressbar=missing).posterior["s"], 0.9335, 0.4904)


def test_scalars_summed_in_a_loop_sample_as_a_dot_does():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(60, 400)) / 10, rng.random(60) < 0.4
    with pm.Model() as looped:
        terms = [pm.Normal(f"b{j}", 0.2, 1.5) for j in range(400)]
        pm.Bernoulli("y", logit_p=sum(b * column for b, column in zip(terms, X.T, strict=True)), observed=y)
    with pm.Model() as dotted:
        b = pm.Normal("b", 0.2, 1.5, shape=400)
        pm.Bernoulli("y", logit_p=X @ b, observed=y)
        for j in (0, 1, 399):
            pm.Deterministic(f"b{j}", b[j])
    names = ["b0", "b1", "b399"]
    assert_same_posterior(
        sample_by_step(looped, 300, tune=30, var_names=names), sample_by_step(dotted, 300, random_seed=2), names
    )


def test_memory_is_linear_in_rows_plus_groups():
    rng = np.random.default_rng(0)
    group = np.repeat(np.arange(20_000), 5)
    y = rng.logistic(size=len(group)) < 0.3 + rng.normal(0, 0.8, 20_000)[group]
    with pm.Model() as model:
        u = pm.Normal("u", pm.Normal("a"), pm.HalfNormal("s"), shape=20_000)
        pm.Bernoulli("y", logit_p=u[group], observed=y)
    tracemalloc.start()
    posterior = sample_by_step(model, 50, tune=30, chains=1, var_names=["a", "s"]).posterior
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1000 * (100_000 + 20_000)  # bytes; a matrix of rows by groups would take 16 GB
    assert float(posterior["s"].mean()) == pytest.approx(0.8, abs=0.05)
    assert float(posterior["a"].mean()) == pytest.approx(0.3, abs=0.04)


def test_a_column_against_a_vector_is_an_error_or_what_pymc_says():
    x, y = np.array([[-2.0], [-1], [1], [2]]), np.array([0, 1, 1, 1])
    try:
        with pm.Model() as model:
            pm.Bernoulli("y", logit_p=pm.Normal("b") * x, observed=y)
        draws = sample_by_step(model).posterior["b"]
    except (ValueError, pm.exceptions.ShapeError) as error:
        assert "shape" in str(error).lower() or "dimension" in str(error).lower()
        return

    def compute_broadcast_density(b):
        return stats.norm.logpdf(b) + log_binomial(y, 1, b[:, None, None] * x).sum(axis=(1, 2))

    assert_matches_quadrature([draws], compute_broadcast_density, (-5, 5), point_count=2001)
