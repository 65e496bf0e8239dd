"""The transition must leave the joint distribution of parameters and data as it is (Geweke 2004).

Each test draws parameters and data from the model in NumPy, makes a few transitions from every draw, and compares
many functions of the draws before and after. The data are tiny, so many draws share a data set and its tuned step.
Set GEWEKE_DRAWS for a longer run.
"""

import os
from functools import cache

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from reference import MAX_Z_SCORE, both_samplers
from scipy import stats
from scipy.special import expit, softmax

import pymc_pg as pg

DRAW_COUNT = int(os.environ.get("GEWEKE_DRAWS", 3000))
TRANSITION_COUNT = 2
X = np.array([[1.0, -0.8], [1.0, 1.3]])
WIDE = np.random.default_rng(0).normal(0, 0.6, (2, 6))

# Each model is a pair of functions. One builds it around the data `y`. The other returns n draws of its value
# variables and of y.


def build_hierarchy(centered):
    def define_model(y):
        a, s = pm.Normal("a", 0.5, 0.7), pm.HalfNormal("s", 1.5)
        logit = pm.Normal("u", a, s, shape=3) if centered else a + s * pm.Normal("u", shape=3)
        pm.Binomial("y", 2, logit_p=logit, observed=y)

    def simulate_joint(rng, n):
        a, s, z = rng.normal(0.5, 0.7, n), np.abs(rng.normal(0, 1.5, n)), rng.normal(size=(n, 3))
        logit = a[:, None] + s[:, None] * z
        return {"a": a, "s_log__": np.log(s), "u": logit if centered else z}, rng.binomial(2, expit(logit))

    return define_model, simulate_joint


def build_correlated(size, centered):
    weights = np.array([1.0, -0.7, 0.4])[:size]

    def define_model(y):
        chol = pm.LKJCholeskyCov("c", n=size, eta=2, sd_dist=pm.Exponential.dist(1))[0]
        u = pm.MvNormal("u", 0.3, chol=chol, shape=(2, size)) if centered else pm.Normal("u", shape=(2, size)) @ chol.T
        pm.Binomial("y", 4, logit_p=u @ weights, observed=y)

    def simulate_joint(rng, n):
        # The correlations of this Wishart matrix are LKJ with η = 2.
        chol = np.linalg.cholesky(stats.wishart.rvs(size + 3, np.eye(size), n, rng))
        chol *= (rng.exponential(size=(n, size)) / np.linalg.norm(chol, axis=2))[..., None]
        z = rng.normal(size=(n, 2, size))
        u = z @ chol.transpose(0, 2, 1) + 0.3 * centered
        rows, columns = np.tril_indices(size)
        packed = np.where(rows == columns, np.log(np.abs(chol[:, rows, columns])), chol[:, rows, columns])
        return {"c_cholesky-cov-packed__": packed, "u": u if centered else z}, rng.binomial(4, expit(u @ weights))

    return define_model, simulate_joint


def build_regression(prior, draw):
    def define_model(y):
        pm.Binomial("y", 4, logit_p=X @ prior(), observed=y)

    def simulate_joint(rng, n):
        b = draw(rng, (n, 2))
        return {"b": b}, rng.binomial(4, expit(b @ X.T))

    return define_model, simulate_joint


def build_horseshoe(centered, slab=None):
    def regularize_scale(scale):
        return scale if slab is None else scale * slab / (slab**2 + scale**2) ** 0.5

    def define_model(y):
        scale = regularize_scale(pm.HalfCauchy("tau", 0.4) * pm.HalfCauchy("lam", 1, shape=6))
        b = pm.Normal("b", 0, scale) if centered else pm.Normal("b", shape=6) * scale
        pm.Binomial("y", 4, logit_p=WIDE @ b, observed=y)

    def simulate_joint(rng, n):
        tau, lam = 0.4 * np.abs(rng.standard_cauchy(n)), np.abs(rng.standard_cauchy((n, 6)))
        z = rng.normal(size=(n, 6))
        b = z * regularize_scale(tau[:, None] * lam)
        point = {"tau_log__": np.log(tau), "lam_log__": np.log(lam), "b": b if centered else z}
        return point, rng.binomial(4, expit(b @ WIDE.T))

    return define_model, simulate_joint


def build_negative_binomial():
    def define_model(y):
        mean = pt.exp(X[:1] @ pm.Normal("b", 0.4, 0.5, shape=2))
        pm.NegativeBinomial("y", mu=1.5 * mean, alpha=pm.Gamma("alpha", 3, 1.5), observed=y)

    def simulate_joint(rng, n):
        b, alpha = rng.normal(0.4, 0.5, (n, 2)), rng.gamma(3, 1 / 1.5, (n, 1))
        y = rng.negative_binomial(alpha, alpha / (alpha + 1.5 * np.exp(b @ X[:1].T)))
        return {"b": b, "alpha_log__": np.log(alpha[:, 0])}, y

    return define_model, simulate_joint


def build_multinomial():
    def define_model(y):
        b = pm.Normal("b", 0.3, pm.HalfNormal("s", 1.5), shape=(2, 3))
        pm.Multinomial("y", 2, pm.math.softmax(X @ b, axis=1), observed=y)

    def simulate_joint(rng, n):
        s = np.abs(rng.normal(0, 1.5, n))
        b = rng.normal(0.3, s[:, None, None], (n, 2, 3))
        return {"b": b, "s_log__": np.log(s)}, rng.multinomial(2, softmax(X @ b, axis=2))

    return define_model, simulate_joint


def build_with_fixed_term(add, probability):
    def define_model(y):
        b = pm.Normal("b", 0.5, 1.5, shape=2)
        pm.Binomial("y", 4, logit_p=X @ b, observed=y)
        add(b)

    def simulate_joint(rng, n):
        b = rng.normal(0.5, 1.5, (3 * n, 2))
        b = b[rng.random(3 * n) < probability(b)]
        return {"b": b}, rng.binomial(4, expit(b @ X.T))

    return define_model, simulate_joint


def build_zero_sum():
    def define_model(y):
        pm.Binomial("y", 2, logit_p=0.4 + pm.ZeroSumNormal("u", pm.HalfNormal("s", 1.5), shape=3), observed=y)

    def simulate_joint(rng, n):
        s = np.abs(rng.normal(0, 1.5, n))
        value = rng.normal(0, s[:, None], (n, 2))
        u = pm.distributions.transforms.ZeroSumTransform((-1,)).backward(pt.as_tensor(value)).eval()
        return {"s_log__": np.log(s), "u_zerosum__": value}, rng.binomial(2, expit(0.4 + u))

    return define_model, simulate_joint


def build_icar():
    adjacency = np.array([[0, 1, 0], [1, 0, 1], [0, 1, 0]])
    precision = np.diag(adjacency.sum(axis=1)) - adjacency + 1 / (0.2 * 3) ** 2

    def define_model(y):
        u = pm.ICAR("u", W=adjacency, zero_sum_stdev=0.2)
        pm.Binomial("y", 2, logit_p=pm.HalfNormal("s", 1.5) * u - 0.3, observed=y)

    def simulate_joint(rng, n):
        s, u = np.abs(rng.normal(0, 1.5, n)), rng.multivariate_normal(np.zeros(3), np.linalg.inv(precision), n)
        return {"u": u, "s_log__": np.log(s)}, rng.binomial(2, expit(s[:, None] * u - 0.3))

    return define_model, simulate_joint


MODELS = {
    "zero sum": build_zero_sum(),
    "ICAR": build_icar(),
    "centered": build_hierarchy(centered=True),
    "non-centered": build_hierarchy(centered=False),
    "LKJ centered": build_correlated(2, centered=True),
    "LKJ non-centered": build_correlated(3, centered=False),
    "separated": build_regression(
        lambda: pm.Normal("b", 0.5, 300, shape=2), lambda rng, size: rng.normal(0.5, 300, size)
    ),
    "Student": build_regression(
        lambda: pm.StudentT("b", 3, mu=0.5, sigma=1.5, shape=2), lambda rng, size: 0.5 + 1.5 * rng.standard_t(3, size)
    ),
    "Cauchy": build_regression(
        lambda: pm.Cauchy("b", -0.3, 0.7, shape=2), lambda rng, size: -0.3 + 0.7 * rng.standard_cauchy(size)
    ),
    "Laplace": build_regression(
        lambda: pm.Laplace("b", 0.4, 1.3, shape=2), lambda rng, size: rng.laplace(0.4, 1.3, size)
    ),
    "horseshoe": build_horseshoe(centered=False),
    "centered horseshoe": build_horseshoe(centered=True),
    "regularised horseshoe": build_horseshoe(centered=False, slab=2.0),
    "negative binomial": build_negative_binomial(),
    "multinomial": build_multinomial(),
    "weighted": build_with_fixed_term(
        lambda b: pm.Potential("w", 1.4 * pm.logp(pm.Bernoulli.dist(logit_p=b[0] - b[1]), 1)),
        lambda b: expit(b[:, 0] - b[:, 1]) ** 1.4,
    ),
    "Gaussian": build_with_fixed_term(
        lambda b: pm.Normal("w", b.sum(), 0.8, observed=0.3), lambda b: np.exp(-((b.sum(axis=1) - 0.3) ** 2) / 1.28)
    ),
}


@cache
def draw_joint(name):
    return MODELS[name][1](np.random.default_rng(1), DRAW_COUNT)


def apply_transitions(name, boost, kernel_names=None):
    """Where each of the joint draws goes, under the whole schedule or under the kernels with `kernel_names` alone."""
    before, outcomes = draw_joint(name)
    after = {key: np.empty_like(values) for key, values in before.items()}
    with pm.Model():
        data = pm.Data("data", outcomes[0])
        MODELS[name][0](data)
        step = pg.PolyaGammaGibbs(boost=boost)
    assert {value.name for value in step.vars} == set(before)
    for seed, y in enumerate(np.unique(outcomes, axis=0)):
        data.set_value(y.astype(data.dtype))
        step.setup_chain(seed, 48, 0)
        point = {key: np.zeros(values.shape[1:]) for key, values in before.items()}
        for _ in range(48):
            point, _ = step.step(point)
        step.stop_tuning()
        if kernel_names is not None:
            schedule = step._buffer.chain.adaptation.schedule
            entries = [entry for entry in schedule.entries if entry.kernel.apply.__name__ in kernel_names]
            schedule.entries = [entry.replace(period=1) for entry in entries]
        for k in np.flatnonzero((outcomes == y).reshape(len(outcomes), -1).all(axis=1)):
            point = {key: np.array(values[k]) for key, values in before.items()}
            for _ in range(TRANSITION_COUNT):
                point, _ = step.step(point)
            for key, value in point.items():
                after[key][k] = value
    return after


def compute_max_z_score(name, boost, kernel_names=None):
    """The largest change, in standard errors, in the mean of a product of two bounded elements."""
    before, outcomes = draw_joint(name)
    first, last = (
        np.column_stack([values.reshape(len(outcomes), -1) for values in (*draws.values(), outcomes)])
        for draws in (before, apply_transitions(name, boost, kernel_names))
    )
    parameter_count = first.shape[1] - outcomes[0].size
    moved_fractions = (abs(first - last) > 1e-9)[:, :parameter_count].mean(axis=0)
    assert (moved_fractions.min() if kernel_names is None else moved_fractions.max()) > 0.2
    center, spread = np.median(first, axis=0), stats.iqr(first, axis=0) + 0.1

    def compute_features(draws):
        bounded = np.tanh((draws - center) / spread)
        partners = np.column_stack([np.ones(len(draws)), bounded, bounded**2])
        return (bounded[:, :parameter_count, None] * partners[:, None]).reshape(len(draws), -1)

    change = compute_features(last) - compute_features(first)
    return np.max(np.abs(change.mean(axis=0)) / (stats.sem(change) + 1e-9))


@both_samplers
@pytest.mark.parametrize("name", MODELS)
def test_the_joint_distribution_is_kept(name, boost):
    assert compute_max_z_score(name, boost) < MAX_Z_SCORE
