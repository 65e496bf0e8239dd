"""Links and affine predictors, however they are written."""

import tracemalloc

import numpy as np
import pymc as pm
import pytensor.sparse as pts
import pytensor.tensor as pt
import pytest
from densities import (
    COLUMN,
    FAR,
    GROUP,
    N,
    X,
    Y,
    add_bernoulli,
    add_slopes,
    analyze_model,
    assert_read,
    assert_same_density,
    build_model,
    build_predictor,
    name_cases,
)
from scipy import sparse

from pymc_pg.frontend.analysis_pass import AnalysisPass
from pymc_pg.frontend.model_graph import ModelGraph

LINKS = {
    "sigmoid": pm.math.sigmoid,
    "invlogit": pm.math.invlogit,
    "textbook": lambda x: 1 / (1 + pt.exp(-x)),
    "odds": lambda x: pt.exp(x) / (1 + pt.exp(x)),
    "one minus sigmoid": lambda x: 1 - pt.sigmoid(x),
    "one minus textbook": lambda x: 1.0 - 1.0 / (pt.exp(-x) + 1.0),
    "one minus odds": lambda x: 1 - pt.exp(x) / (pt.exp(x) + 1),
    "power": lambda x: (1 + pt.exp(-x)) ** -1,
    "product": lambda x: pt.exp(x) * (1 / (1 + pt.exp(x))),
    "two exponentials": lambda x: pt.exp(x) / (pt.exp(x) + pt.exp(-2 * x)),
    "log space": lambda x: pt.exp(-pt.softplus(-x)),
    "deterministics": lambda x: pm.Deterministic("p", pt.sigmoid(pm.Deterministic("eta", x))),
    "indexed afterwards": lambda x: pt.sigmoid(x)[GROUP],
    "chosen by data": lambda x: pt.where(COLUMN > 0, pt.sigmoid(x), 1 - pt.sigmoid(2 * x)),
    "constant for some rows": lambda x: pt.where(COLUMN > 0, pt.sigmoid(x), 0.3),
    "clipped to its range": lambda x: pt.clip(pt.sigmoid(x), 0, 1),
    "there and back": lambda x: pt.sigmoid(pm.math.logit(pt.sigmoid(x))),
}


@pytest.mark.parametrize(**name_cases(LINKS))
def test_links(case):
    assert_read(build_model(lambda: pm.Bernoulli("y", case(build_predictor()), observed=Y)), "a b")


def compute_recurrence(b):
    states = [b[0], b[1]]
    while len(states) < 60:
        states.append(0.5 * states[-1] - 0.3 * states[-2] + b[2])
    return pt.stack(states[::5])


SPARSE = sparse.csr_matrix(np.where(X > 0, X, 0))
AFFINE = {
    "matmul": lambda b: X @ b,
    "transposed": lambda b: pt.dot(b, X.T),
    "row sums": lambda b: (X * b).sum(-1),
    "mean": lambda b: (X * b).mean(axis=1),
    "terms": lambda b: b[0] + b[1] * X[:, 1] - X[:, 2] * b[2] / 3,
    "einsum": lambda b: pt.einsum("ij,j->i", X, b),
    "tensordot": lambda b: pt.tensordot(X, b, 1),
    "vecdot": lambda b: pt.vecdot(X, b),
    "batched": lambda b: (X.reshape(4, 3, 3) @ pt.tile(b, (4, 1))[..., None]).ravel(),
    "index": lambda b: b[GROUP % 3],
    "negative index": lambda b: b[::-1][-1 - GROUP % 3],
    "mask": lambda b: X[:, :2] @ b[np.array([True, False, True])],
    "two indices": lambda b: (b[:, None] * COLUMN)[GROUP % 3, np.arange(N)],
    "data index": lambda b: b[pm.Data("index", GROUP % 3)],
    "concatenate": lambda b: pt.concatenate([[0], b])[GROUP],
    "stack": lambda b: pt.stack([b[0], -b.sum(), 2.0, b[2]])[GROUP],
    "repeat": lambda b: pt.repeat(b, 4),
    "uneven repeat": lambda b: pt.repeat(b, [2, 3, 7]),
    "roll and diff": lambda b: pt.diff(pt.roll(pt.tile(b, 5), 1))[:N],
    "pad": lambda b: pt.pad(b, (1, 0))[GROUP],
    "diagonal": lambda b: (X @ pt.diag(b)).sum(1),
    "triangle": lambda b: pt.tril(X * b).sum(1),
    "set": lambda b: pt.zeros(4)[1:].set(b)[GROUP],
    "set by index": lambda b: pt.ones(4)[[3, 0, 1]].set(b)[GROUP],
    "increment": lambda b: (X @ b)[2:5].inc(b),
    "repeated increment": lambda b: (X @ b)[[1, 1, 7]].inc(b),
    "masked increment": lambda b: pt.as_tensor(COLUMN)[COLUMN > 0].inc(b[0]),
    "matrix increment": lambda b: pt.zeros((N, 2))[[0, 0, 5], [1, 1, 0]].inc(b).sum(1),
    "where": lambda b: pt.where(COLUMN > 0, b[0], X @ b),
    "where hides NaN": lambda b: pt.where(COLUMN > 0, b[0] * np.where(COLUMN > 0, COLUMN, np.nan), b[1]),
    "cumsum": lambda b: pt.cumsum(X @ b),
    "offset": lambda b: X @ b + pt.log(pm.Data("exposure", 1.0 + GROUP)),
    "data": lambda b: pm.Data("X", X) @ b,
    "centered data": lambda b: ((data := pm.Data("X", X)) - data.mean(0)) / data.std(0) @ b,
    "solve": lambda b: X @ pt.linalg.solve(X.T @ X, b),
    "triangular solve": lambda b: X @ pt.linalg.solve_triangular(np.triu(X.T @ X), b, lower=False),
    "sparse dot": lambda b: pts.dot(pts.as_sparse_variable(SPARSE), b),
    "structured dot": lambda b: pts.structured_dot(pts.as_sparse_variable(SPARSE), b[:, None])[:, 0],
    "sparse on the right": lambda b: pts.dot(b, pts.as_sparse_variable(SPARSE.T)),
    "sparse data": lambda b: pts.structured_dot(pm.Data("X", SPARSE), b[:, None]).ravel(),
    "recurrence": compute_recurrence,
    "shape only": lambda b: X @ b / pt.tanh(b).shape[0] + pt.ones_like(pt.floor(X @ b)),
}


@pytest.mark.parametrize(**name_cases(AFFINE))
def test_affine_predictors(case):
    assert_read(build_model(lambda: add_bernoulli(case(add_slopes()))), "b", scales=FAR)


def test_scalars_summed_in_a_loop_give_the_design_of_a_dot():
    design = np.random.default_rng(0).normal(size=(N, 400))
    looped = analyze_model(
        build_model(lambda: add_bernoulli(sum(pm.Normal(f"b{k}") * design[:, k] for k in range(400))))
    )
    dotted = analyze_model(build_model(lambda: add_bernoulli(design @ pm.Normal("b", shape=400))))
    b = np.random.default_rng(1).normal(size=400)
    actual = looped.build_position({f"b{k}": b[k] for k in range(400)}).compute_log_density(looped.latent)
    assert actual == pytest.approx(dotted.build_position({"b": b}).compute_log_density(dotted.latent), rel=1e-9)


WIDE = np.random.default_rng(0).normal(size=(20_000, 50))
DENSE_PRODUCTS = {
    "dot": lambda b: WIDE @ b,
    "row sums": lambda b: (WIDE * b).sum(-1),
    "terms": lambda b: sum(b[k] * column for k, column in enumerate(WIDE.T)),
}


@pytest.mark.parametrize(**name_cases(DENSE_PRODUCTS))
def test_reading_a_dense_design_does_not_copy_it(case):
    graph = ModelGraph(
        build_model(lambda: pm.Bernoulli("y", logit_p=case(pm.Normal("b", shape=50)), observed=WIDE[:, 0] > 0))
    )
    tracemalloc.start()
    AnalysisPass(graph, graph.model.free_RVs, ())
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < WIDE.nbytes / 2


def test_item_response_is_affine_given_the_discriminations():
    def define_model():
        ability, difficulty = pm.Normal("ability", shape=(4, 1)), pm.Normal("difficulty", shape=3)
        pm.Bernoulli(
            "y", logit_p=pm.Normal("slope", 1, 0.3, shape=3) * (ability - difficulty), observed=Y.reshape(4, 3)
        )

    assert_read(build_model(define_model), "ability difficulty", scales=FAR)


PARTLY_AFFINE = {
    "exp": lambda c: pt.exp(c) * COLUMN,
    "floor": lambda c: c + pt.floor(c),
    "abs": lambda c: abs(c) * COLUMN,
    "wide clip": lambda c: pt.clip(c * COLUMN, -20, 20),
    "square": lambda c: c**2,
    "kink": lambda c: pt.maximum(COLUMN - c, 0),
    "threshold": lambda c: pt.switch(c < COLUMN, 1.0, -1.0),
    "either threshold": lambda c: (c > 0.2) | (c < -0.2),
    "softplus": lambda c: pt.softplus(c * COLUMN),
}


@pytest.mark.parametrize(**name_cases(PARTLY_AFFINE))
def test_a_variable_that_is_not_affine_is_not_a_coefficient(case):
    assert_read(build_model(lambda: add_bernoulli(build_predictor() + case(pm.Normal("c", 0.1)))), "a b", scales=FAR)


def test_a_branch_that_is_not_taken_may_be_nan():
    def define_model():
        c = pm.Normal("c", 0.1)
        add_bernoulli(pt.switch(c > 0, pt.sqrt(c) * build_predictor(), 0.5))

    assert_read(build_model(define_model), "a b", scales=FAR)


EXTERNAL_FUNCTIONS = {
    "Bessel function": lambda c: pt.i0(c),
    "running product": lambda c: pt.cumprod(1 + c * COLUMN),
    "sort": lambda c: pt.sort(c * COLUMN),
}


@pytest.mark.parametrize(**name_cases(EXTERNAL_FUNCTIONS))
def test_any_function_of_other_variables_may_scale_the_predictor(case):
    lowered = analyze_model(build_model(lambda: add_bernoulli(build_predictor() * case(pm.Normal("c", 0.1)))))
    assert [variable.rv.name for variable in lowered.coefficients] == ["a", "b"]
    assert_same_density(lowered)
