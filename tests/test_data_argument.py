"""`data=` with NumPy arrays: it equals a model built on all rows, and refuses a graph that joins rows."""

import cloudpickle
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from reference import sample_on_threads

import pymc_pg as pg
from pymc_pg.frontend.model_graph import ModelGraph
from pymc_pg.frontend.row_data import check_row_sums, find_row_terms, load_model

RNG = np.random.default_rng(0)
DATA = {"X": RNG.normal(size=(300, 3)), "group": RNG.integers(4, size=300), "outcome": RNG.integers(2, size=300)}


def build_model(define, row_count=4, **settings):
    with pm.Model(**settings) as model:
        X, group, outcome = (pm.Data(name, values[:row_count]) for name, values in DATA.items())
        define(X, group, outcome, pm.Normal("b", 0.3, 2, shape=X.shape[1]), pm.Normal("z", 0, 0.7, shape=(4, 3)))
    return model


def define_bernoulli(build_logit):
    return lambda X, group, y, b, z: pm.Bernoulli("y", logit_p=build_logit(X, group, b, z), observed=y)


def define_regression(X, group, y, b, z):
    pm.Deterministic("total", b.sum())
    pm.Bernoulli("y", logit_p=pm.Deterministic("logit", X @ b + z[group, 0]), observed=y)


@pytest.mark.parametrize("convert", [np.asarray, np.ndarray.tolist, lambda a: pd.DataFrame(a).squeeze(axis=1)])
def test_the_draws_are_those_of_a_model_built_on_all_rows(convert):
    model = build_model(define_regression)
    actual = sample_on_threads(model, 50, data={name: convert(values) for name, values in DATA.items()})
    expected = sample_on_threads(build_model(define_regression, 300), 50)

    np.testing.assert_allclose(actual.posterior["b"], expected.posterior["b"], rtol=1e-6)
    assert set(actual.posterior.data_vars) == {"b", "z", "total"}
    assert set(actual.children) == {"posterior", "sample_stats"}
    np.testing.assert_array_equal(model["X"].get_value(), DATA["X"][:4])


def test_the_rows_may_have_a_dimension_with_coordinates():
    with pm.Model(coords={"row": list("abcd"), "column": list("uvw")}) as model:
        X, y = pm.Data("X", DATA["X"][:4], dims=("row", "column")), pm.Data("outcome", DATA["outcome"][:4], dims="row")
        pm.Bernoulli("y", logit_p=X @ pm.Normal("b", dims="column"), observed=y, dims="row")
    result = sample_on_threads(model, 200, data={"X": DATA["X"], "outcome": DATA["outcome"]})
    assert (result.posterior["b"].std(["chain", "draw"]) < 0.15).all()
    assert model.dim_lengths["row"].eval() == 4


def test_the_result_omits_exactly_what_changes_with_the_rows():
    with pm.Model(coords={"row": range(4)}) as model:
        X, y = pm.Data("X", DATA["X"][:4], dims=("row", "column")), pm.Data("outcome", DATA["outcome"][:4], dims="row")
        b = pm.Normal("b", shape=3)
        pm.Deterministic("per_row", b / model.dim_lengths["row"])
        pm.Deterministic("per_column", b / X.shape[1])
        pm.Bernoulli("y", logit_p=X @ b, observed=y)
    result = sample_on_threads(model, 10, data={"X": DATA["X"], "outcome": DATA["outcome"]})
    assert set(result.posterior.data_vars) == {"b", "per_column"}


ROW_WISE = {
    "dot": define_bernoulli(lambda X, g, b, z: pm.math.dot(X, b) + b @ X.T),
    "slopes": define_bernoulli(lambda X, g, b, z: (X * z[g]).sum(axis=1) + z.T[:, g].mean(axis=0)),
    "columns": define_bernoulli(lambda X, g, b, z: X[:, 0] * b[0] + X[:, [1, 2]] @ b[1:] / X.shape[1]),
    "reshape": define_bernoulli(lambda X, g, b, z: (X @ b[:, None]).flatten() + pt.ones_like(g) * z[0, 0]),
    "softmax": lambda X, g, y, b, z: pm.Categorical(
        "y", logit_p=pt.concatenate([pt.zeros((X.shape[0], 1)), X @ z.T], axis=1), observed=g
    ),
    "assignment": lambda X, g, y, b, z: pm.Categorical("y", logit_p=(X @ z.T)[:, 0].set(0), observed=g),
    "ordinal": lambda X, g, y, b, z: pm.OrderedLogistic("y", X @ b, cutpoints=np.arange(3.0), observed=g),
    "mixture": lambda X, g, y, b, z: pm.ZeroInflatedPoisson("y", 0.7, pm.math.exp(X @ b), observed=g),
    "censored": lambda X, g, y, b, z: pm.Censored("y", pm.Normal.dist(X @ b), lower=0, upper=None, observed=g),
    "custom": lambda X, g, y, b, z: pm.CustomDist(
        "y", X @ b, logp=lambda y, mu: pm.logp(pm.Normal.dist(mu), y), observed=y
    ),
    "potential": lambda X, g, y, b, z: pm.Potential("y", -0.5 * pt.sum(g * pt.softplus(X @ b)) + y @ (X @ b)),
}
JOINING = {
    "centering": (define_bernoulli(lambda X, g, b, z: (X - X.mean(0)) @ b), "a sum over the rows"),
    "maximum": (define_bernoulli(lambda X, g, b, z: X / X.max(0) @ b), "Max"),
    "cumulative": (define_bernoulli(lambda X, g, b, z: X.cumsum(0) @ b), "Cumsum"),
    "reversal": (define_bernoulli(lambda X, g, b, z: X[::-1] @ b), "Subtensor"),
    "first row": (define_bernoulli(lambda X, g, b, z: (X - X[0]) @ b), "Subtensor"),
    "lookup": (define_bernoulli(lambda X, g, b, z: X[g] @ b), "AdvancedSubtensor"),
    "count": (define_bernoulli(lambda X, g, b, z: X @ b / X.shape[0]), "their number"),
    "trend": (define_bernoulli(lambda X, g, b, z: b[0] * pt.arange(X.shape[0])), "ARange"),
    "kernel": (define_bernoulli(lambda X, g, b, z: X @ X.T @ (X @ b)), "different rows"),
    "other rows": (define_bernoulli(lambda X, g, b, z: X @ b + pm.Data("w", np.ones(4))), "'w' has an element"),
    "row effects": (define_bernoulli(lambda X, g, b, z: pm.Normal("e", X @ b)), "'e'.*free variable"),
    "prior": (define_bernoulli(lambda X, g, b, z: X @ pm.Normal("e", 0, 1 / X.std(0))), "'e'.*free variable"),
    "series": (
        lambda X, g, y, b, z: pm.GaussianRandomWalk("y", b[0], init_dist=pm.Normal.dist(), observed=X[:, 0]),
        "rows",
    ),
    "custom": (
        lambda X, g, y, b, z: pm.CustomDist("y", X @ b, logp=lambda y, mu: -((y - mu.mean()) ** 2), observed=y),
        "sum",
    ),
    "boolean sum": (lambda X, g, y, b, z: pm.Potential("y", b[0] * (y > 0).sum(dtype="bool")), "type bool"),
    "reshaped count": (define_bernoulli(lambda X, g, b, z: X @ b / X.shape.reshape((2, 1))[0]), "their number"),
    "outcome as parameter": (
        lambda X, g, y, b, z: pm.Normal("y", pm.Normal("x", b[0], observed=X[:, 0], shape=4).mean(), observed=y),
        "a sum over the rows",
    ),
    "closure of a prior": (
        define_bernoulli(lambda X, g, b, z: X @ b + pm.CustomDist("e", logp=lambda e: -((e - X.mean()) ** 2))),
        "'e'.*free variable",
    ),
    "closure of an outcome": (
        lambda X, g, y, b, z: [
            pm.Bernoulli("y", logit_p=X @ b, observed=y),
            pm.CustomDist("w", b[0], logp=lambda w, mu: -((w - mu * X.mean()) ** 2), observed=0.3),
        ],
        "'w' is refused",
    ),
    "constant": (lambda X, g, y, b, z: pm.Potential("y", b[0] - pt.sum((X @ b) ** 2)), "a sum over the rows"),
}


@pytest.mark.parametrize("name", ROW_WISE)
def test_a_row_wise_graph_is_proved(name):
    assert find_row_terms(build_model(ROW_WISE[name]), DATA) == {"y"}


@pytest.mark.parametrize("name", JOINING)
def test_a_graph_that_joins_rows_is_refused(name):
    define, cause = JOINING[name]
    with pytest.raises(pg.UnsupportedModelError, match=cause):
        sample_on_threads(build_model(define), data=DATA)


@pytest.mark.parametrize(("name", "term_names"), [("centering", {"y"}), ("count", {"y"}), ("centering", set())])
def test_the_numerical_check_refuses_a_wrong_proof(name, term_names):
    pickled_model = cloudpickle.dumps(build_model(JOINING[name][0]))
    with pytest.raises(pg.UnsupportedModelError, match="when the rows are divided"):
        check_row_sums(ModelGraph(load_model(pickled_model, DATA)), pickled_model, DATA, term_names)


@pytest.mark.parametrize(
    ("changes", "settings", "message"),
    [
        ({"b": np.ones(300)}, {}, r"\['b'\], which are not pm.Data"),
        ({"group": DATA["group"][1:]}, {}, "equal, positive lengths"),
        ({"X": DATA["X"][:, :2]}, {}, r"shape \(300, 2\)"),
        ({"outcome": DATA["outcome"] / 2}, {}, "cannot hold"),
        ({"outcome": DATA["outcome"] * 2}, {}, "neither 0 nor 1"),
        ({"X": np.full((300, 3), "a")}, {}, "not numbers"),
        ({"X": np.ma.masked_greater(DATA["X"], 2)}, {}, "masked"),
        ({"X": DATA["X"] + 1j}, {}, "complex128 is not real"),
        ({}, {"var_names": ["logit"]}, "cannot hold"),
        ({}, {"idata_kwargs": {"log_likelihood": True}}, "log_likelihood"),
    ],
)
def test_bad_arguments_are_refused(changes, settings, message):
    with pytest.raises(ValueError, match=message):
        sample_on_threads(build_model(define_regression), data=DATA | changes, **settings)
