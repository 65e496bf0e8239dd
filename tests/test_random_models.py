"""Random models, from affine pieces and look-alikes: each is refused, or is read as exactly what PyMC says.

The numerical guard is bypassed, so only the proof stands between a look-alike and a wrong density.
Set PYMC_PG_EXAMPLES to run more examples, and PYMC_PG_SEED to run other ones.
"""

import os
from collections import Counter
from random import Random

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from densities import COLUMN, COUNTS, GROUP, LABELS, N, X, Y, analyze_model, assert_same_density
from hypothesis import HealthCheck, given, note, seed, settings
from hypothesis import strategies as st

import pymc_pg as pg
from pymc_pg.frontend.density_check import check_density

SCALES = (0.3, 2.0, 60.0)
WEIGHTS = np.linspace(0, 2, N)
COVARIANCE = X.T @ X / N

# A prior of three elements, given its name, and a function that returns a scale.
GAUSSIAN_PRIORS = {
    "Normal": lambda name, scale: pm.Normal(name, [0.3, 0, -1], scale()),
    "non-centered": lambda name, scale: 0.2 + scale() * pm.Normal(name, shape=3),
    "learned mean": lambda name, scale: pm.Normal(name, pm.Normal(f"{name} mean", 1), scale(), shape=3),
    "MvNormal": lambda name, scale: pm.MvNormal(name, np.ones(3), scale() * COVARIANCE),
    "ZeroSumNormal": lambda name, scale: pm.ZeroSumNormal(name, scale(), shape=3),
    "Flat": lambda name, scale: pm.Flat(name, shape=3),
    "StudentT": lambda name, scale: pm.StudentT(name, 4, mu=0.1, sigma=scale(), shape=3),
    "Laplace": lambda name, scale: pm.Laplace(name, 0.1, scale(), shape=3),
}
OTHER_PRIORS = {
    "HalfNormal": lambda name, scale: pm.HalfNormal(name, scale(), shape=3),
    "untransformed": lambda name, scale: pm.TruncatedNormal(name, 0, 2, lower=-30, shape=3, default_transform=None),
    "ordered": lambda name, scale: pm.Normal(name, [-1, 0, 1], transform=pm.distributions.transforms.ordered),
    "Gumbel": lambda name, scale: pm.Gumbel(name, 0, 9, shape=3),
    "discrete": lambda name, scale: pm.Bernoulli(name, 0.4, shape=3),
}
# From three elements to a row each.
DESIGNS = {
    "dot": lambda b: X @ b,
    "index": lambda b: b[LABELS],
    "slope": lambda b: b[1] * COLUMN,
    "intercept": lambda b: b[0] + np.zeros(N),
    "row sums": lambda b: (X * b).sum(axis=1),
    "padded": lambda b: pt.concatenate([[0.5], b])[GROUP],
    "increments": lambda b: pt.zeros(N)[[2, 2, 9]].inc(b),
}
AFFINE = {
    "shift": lambda x: x - COLUMN,
    "negate": lambda x: -x,
    "weigh": lambda x: x * WEIGHTS / 3,
    "reverse": lambda x: x[::-1],
    "center": lambda x: x - x.mean(),
    "cumsum": lambda x: pt.cumsum(x) / N,
    "transpose": lambda x: x.reshape((3, 4)).T.ravel(),
    "overwrite": lambda x: x[[0, 3]].set(1.5),
    "mask": lambda x: pt.where(COLUMN > 0, x, 0.2),
    "log of exp": lambda x: pt.log(2 * pt.exp(x / 9)),
    "integer weights": lambda x: x * pt.reciprocal(1 + GROUP),
    "first power": lambda x: x**1,
    "open clip": lambda x: pt.clip(x, -np.inf, np.inf),
}
LOOK_ALIKES = {
    "two softpluses": lambda x: pt.softplus(x) - pt.softplus(-x),
    "wide clip": lambda x: pt.clip(x, -25, 25),
    "far kink": lambda x: pt.maximum(x, -20),
    "far switch": lambda x: pt.switch(x > 20, 2 * x, x),
    "abs": lambda x: abs(x + 20) - 20,
    "root of a square": lambda x: pt.sqrt((x + 20) ** 2) - 20,
    "floor": lambda x: x + pt.floor(x / 40 + 0.5),
    "remainder": lambda x: (x + 25) % 50 - 25,
    "integer cast": lambda x: x + (x / 20).astype("int64"),
    "sign": lambda x: x * pt.sign(x + 20),
    "slight square": lambda x: x + 1e-4 * x**2,
    "slight cube": lambda x: x + 1e-6 * x * x * x,
    "tanh": lambda x: 50 * pt.tanh(x / 50),
    "softplus": lambda x: pt.softplus(x + 20) - 20,
    "less the maximum": lambda x: x - x.max(),
    "sort": lambda x: pt.sort(x + 20 * np.arange(N)) - 20 * np.arange(N),
    "chosen index": lambda x: x[(np.arange(N) + (x > 20)) % N],
    "log of a sum": lambda x: 9 * pt.log(pt.exp(x / 9) + 1e-3),
}
COMBINATIONS = {
    "sum": lambda x, z: x + z,
    "difference": lambda x, z: x - z,
    "where": lambda x, z: pt.where(GROUP < 2, x, z),
    "join": lambda x, z: pt.concatenate([x[:5], z[5:]]),
    "overwrite": lambda x, z: x[::2].set(z[1::2]),
    "increment": lambda x, z: x[GROUP].inc(z),
    "cancel": lambda x, z: (x + z) - z,
    "shape alone": lambda x, z: x + pt.zeros_like(z),
}
NONLINEAR_COMBINATIONS = {
    "product": lambda x, z: x * z / 9,
    "difference of squares": lambda x, z: ((x + z) ** 2 - x**2 - z**2) / 9,
    "quotient": lambda x, z: x / (1 + z**2),
    "switch": lambda x, z: pt.switch(z > 0.1, x, -x),
    "maximum": lambda x, z: pt.maximum(x, z - 20),
}
# Each takes two predictors. Some are written in ways that overflow far out, and so get a smaller one.
LINKS = {
    "sigmoid": lambda x, z: pt.sigmoid(x),
    "textbook": lambda x, z: 1 / (1 + pt.exp(-x)),
    "complement": lambda x, z: 1 - pt.sigmoid(x),
    "odds": lambda x, z: pt.exp(x / 30) / (3 + pt.exp(x / 30)),
    "contest": lambda x, z: pt.exp(x / 30) / (pt.exp(x / 30) + pt.exp(z / 30)),
    "chosen": lambda x, z: pt.where(GROUP < 2, pt.sigmoid(x / 30), 1 - pt.sigmoid(z / 30)),
}
OTHER_LINKS = {
    "wrong numerator": lambda x, z: pt.exp(x / 30) / (1 + pt.exp(x / 30) + pt.exp(z / 30)),
    "wrong constant": lambda x, z: 1 / (1.001 + pt.exp(x / 30)),
    "clipped": lambda x, z: pt.clip(pt.sigmoid(x), 1e-7, 1 - 1e-7),
    "lapses": lambda x, z: 1e-6 + (1 - 2e-6) * pt.sigmoid(x),
    "product": lambda x, z: pt.sigmoid(x / 30) * pt.sigmoid(z / 30),
    "square": lambda x, z: pt.sigmoid(x / 30) ** 2,
}
LIKELIHOODS = {
    "Bernoulli": lambda name, p, x, z: pm.Bernoulli(name, p, observed=Y),
    "Binomial": lambda name, p, x, z: pm.Binomial(name, COUNTS + GROUP, p, observed=COUNTS),
    "weighted": lambda name, p, x, z: pm.Potential(name, WEIGHTS * pm.logp(pm.Bernoulli.dist(p), Y)),
    "counts by p": lambda name, p, x, z: pm.NegativeBinomial(name, p=p, n=2.5, observed=COUNTS),
    "counts": lambda name, p, x, z: pm.NegativeBinomial(name, mu=pt.exp(x / 30), alpha=0.7, observed=COUNTS),
    "classes": lambda name, p, x, z: pm.Categorical(name, logit_p=pt.stack([0 * x, x, z], axis=1), observed=LABELS),
}
OTHER_LIKELIHOODS = {
    "total size": lambda name, p, x, z: pm.Bernoulli(name, p, observed=Y, total_size=40),
    "signed weights": lambda name, p, x, z: pm.Potential(name, COLUMN * pm.logp(pm.Bernoulli.dist(p), Y)),
    "counts with dispersion": lambda name, p, x, z: pm.NegativeBinomial(
        name, mu=pt.exp(x / 30), alpha=pt.exp(z / 30), observed=COUNTS
    ),
    "softmax down the rows": lambda name, p, x, z: pm.Bernoulli(name, pm.math.softmax(x / 30, axis=0), observed=Y),
}
EXTRAS = {
    "Gaussian": lambda name, x, z: pm.Normal(name, x, 2, observed=COLUMN),
    "heteroscedastic": lambda name, x, z: pm.Normal(name, x, pt.exp(z / 30), observed=COLUMN),
    "Student": lambda name, x, z: pm.StudentT(name, 3, mu=x, observed=COLUMN),
    "Poisson": lambda name, x, z: pm.Poisson(name, pt.exp(x / 30), observed=COUNTS),
    "child": lambda name, x, z: pm.Normal(name, x, 2),
    "bounded child": lambda name, x, z: pm.LogNormal(name, x / 9, 2),
    "quadratic": lambda name, x, z: pm.Potential(name, -((x - z) ** 2) + x),
    "cross term": lambda name, x, z: pm.Potential(name, pt.dot(x, z) / 99),
    "quartic": lambda name, x, z: pm.Potential(name, -1e-7 * x**4),
    "distant step": lambda name, x, z: pm.Potential(name, pt.switch(x > 20, -1e3, 0)),
    "far hinge": lambda name, x, z: pm.Potential(name, -(pt.maximum(x - 20, 0) ** 2)),
    "weighted by a predictor": lambda name, x, z: pm.Potential(name, -pt.softplus(x) * z**2),
}


def draw_model(random, only_supported=False):
    """Build a model from the tables. Return it, and the names of its pieces."""
    choices, names = [], (f"v{k}" for k in range(99))

    def pick_entry(usual, unusual=None, share=0.0):
        table = unusual if random.random() < share and not only_supported else usual
        choices.append(name := random.choice(list(table)))
        return table[name]

    def draw_scale():
        return pm.HalfNormal(next(names)) if random.random() < 0.3 else 1.5

    def draw_predictor(depth):
        if depth == 0 or random.random() < 0.3:
            return pick_entry(DESIGNS)(random.choice(variables))
        if random.random() < 0.45:
            return pick_entry(COMBINATIONS, NONLINEAR_COMBINATIONS, 0.4)(
                draw_predictor(depth - 1), draw_predictor(depth - 1)
            )
        return pick_entry(AFFINE, LOOK_ALIKES, 0.3)(draw_predictor(depth - 1))

    with pm.Model() as model:
        variables = [
            pick_entry(GAUSSIAN_PRIORS, OTHER_PRIORS, 0.15)(next(names), draw_scale)
            for _ in range(random.randint(2, 4))
        ]
        for _ in range(random.choice([1, 1, 2])):
            x, z = draw_predictor(3), draw_predictor(1)
            if random.random() < 0.7:  # it survives the look-alikes, which are then read as functions of θ
                x += pm.Normal(next(names))
            pick_entry(LIKELIHOODS, OTHER_LIKELIHOODS, 0.3)(
                next(names), pick_entry(LINKS, OTHER_LINKS, 0.2)(x, z), x, z
            )
        if random.random() < 0.4 and not only_supported:
            pick_entry(EXTRAS)(next(names), draw_predictor(1), draw_predictor(1))
    return model, ", ".join(choices)


def test_each_model_is_rejected_or_lowered_exactly():
    outcomes = Counter()

    @seed(int(os.environ.get("PYMC_PG_SEED", "0")))
    @settings(
        max_examples=int(os.environ.get("PYMC_PG_EXAMPLES", "60")),
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.randoms(use_true_random=True))
    def check_model(random):
        model, description = draw_model(random)
        note(description)
        try:
            lowered = analyze_model(model)
        except pg.UnsupportedModelError:
            outcomes["rejected"] += 1
            return
        assert_same_density(lowered, SCALES)
        check_density(lowered)
        outcomes["with coefficients" if lowered.coefficients else "without coefficients"] += 1

    check_model()
    assert outcomes["with coefficients"] >= 0.6 * outcomes.total(), outcomes


@pytest.mark.parametrize("random_seed", range(20))
def test_model_from_affine_pieces_keeps_its_gaussian_variables_as_coefficients(random_seed):
    model, description = draw_model(Random(random_seed), only_supported=True)
    lowered = analyze_model(model)
    assert_same_density(lowered, SCALES)
    assert all(model.rvs_to_transforms[parameter.rv] is not None for parameter in lowered.parameters), description
