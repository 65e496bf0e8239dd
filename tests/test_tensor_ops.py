"""Output dtypes, reshapes, convolutions, solvers and branches have the meaning that PyMC compiles."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from densities import (
    COLUMN,
    N,
    X,
    add_bernoulli,
    add_slopes,
    analyze_model,
    assert_read,
    assert_same_density,
    build_model,
    name_cases,
)
from pytensor import ifelse
from pytensor.compile.mode import Mode
from pytensor.tensor.signal import convolve1d, convolve2d

from pymc_pg.frontend.analysis import lower_model

# Positive definite in either triangle, and not symmetric.
MATRIX = np.array([[2.0, 0.3, -0.4], [0.7, 1.5, 0.2], [0.1, -0.5, 3.0]])
LARGE_BYTES = np.array([100, 100, 100], np.int8)

# Each maps three positive hyperparameters to a scalar of a discrete dtype.
DISCRETE_FUNCTIONS = {
    "truncating sum": lambda s: (s + 0.5).sum(dtype="int64"),
    "truncating accumulator": lambda s: (s + 0.5).sum(acc_dtype="float64", dtype="int32"),
    "boolean sum": lambda s: (s > 0.5).sum(dtype="bool"),
    "boolean dot": lambda s: pt.dot(s > 0.5, s > 0.2),
    "boolean dot with data": lambda s: pt.dot(np.ones((2, 3), bool), s > 0.5)[0],
    "boolean cumulative sum": lambda s: pt.cumsum(s > 0.5)[-1],
    "boolean increment": lambda s: (s > 0.5)[0].inc(s[1] > 0.5)[0],
    "overflowing dot": lambda s: pt.dot((s > 0.5).astype("int8"), LARGE_BYTES) / 50,
    "overflowing sum": lambda s: ((s > 0.5) * LARGE_BYTES).sum(dtype="int8") / 50,
    "overflowing addition": lambda s: ((s > 0.5) * LARGE_BYTES + LARGE_BYTES)[0] / 50,
    "overflowing square": lambda s: pt.sqr((s > 0.5) * LARGE_BYTES)[0] / 50,
    "overflowing long dot": lambda s: pt.dot((s > 0.5).astype("int64"), np.full(3, 2**62)) / 2.0**62,
    "overflowing power": lambda s: (np.int64(3) ** (50 * (s > 0.5)))[0] / 2.0**62,
    "unsigned difference": lambda s: ((s[0] > 0.5).astype("uint8") - np.uint8(2)) / 50,
    "truncating assignment": lambda s: pt.zeros(2, "int64")[0].set(s[0] + 1)[0],
    "integer cast": lambda s: (3 * s[0]).astype("int64"),
    "half precision": lambda s: (100 * s[0]).astype("float16").astype("float64") - 100 * s[0],
}


@pytest.mark.parametrize(**name_cases(DISCRETE_FUNCTIONS))
def test_output_dtypes_are_respected(case):
    def define_model():
        factor = case(pm.HalfNormal("s", shape=3))
        add_bernoulli(factor * pm.Normal("a", 0.4, 1.3) * COLUMN + 20 * np.eye(N)[1])

    model = build_model(define_model)
    assert_same_density(analyze_model(model), scales=(0.2, 0.7, 0.7, 0.7))
    assert lower_model(model).graph.is_verified


def test_truncated_sum_of_coefficients_is_not_linear():
    assert_read(
        build_model(lambda: add_bernoulli(pm.Normal("a") + (2 * add_slopes()).sum(dtype="int64") * COLUMN)), "a"
    )


def build_scaled_matrix():
    return MATRIX + pm.HalfNormal("s") * np.eye(3)


def build_matrix_of_slopes(shape):
    return pm.Normal("b", 0.3, 1.7, shape=shape)


AFFINE_PREDICTORS = {
    "join_dims": lambda: pt.join_dims(build_matrix_of_slopes((2, 3, 2)), 0, 3),
    "split_dims": lambda: pt.split_dims(build_matrix_of_slopes(24), shape=(12, 2), axis=0)[:, 1],
    "pack": lambda: pt.pack(build_matrix_of_slopes((2, 3)), np.ones(6))[0],
    "convolve full": lambda: convolve1d(COLUMN[:10], add_slopes(), mode="full"),
    "convolve same": lambda: convolve1d(COLUMN, add_slopes(), mode="same"),
    "convolve valid": lambda: convolve1d(MATRIX[0], build_matrix_of_slopes(14), mode="valid"),
    "convolve batch": lambda: convolve1d(X.T, build_matrix_of_slopes((3, 2)), mode="same").sum(axis=0),
    "convolve with θ": lambda: convolve1d(build_matrix_of_slopes(10), pm.HalfNormal("s") ** np.arange(3)),
    "convolve2d": lambda: convolve2d(X.reshape(4, 9), build_matrix_of_slopes((3, 4)), mode="valid").ravel(),
    "convolve2d full": lambda: convolve2d(MATRIX[:2], build_matrix_of_slopes((2, 2)), mode="full").ravel(),
    "cho_solve": lambda: X @ pt.linalg.cho_solve((MATRIX, True), add_slopes()),
    "cho_solve upper": lambda: X @ pt.linalg.cho_solve((MATRIX, False), build_matrix_of_slopes((3, 2)))[:, 1],
    "cho_solve with θ": lambda: X @ pt.linalg.cho_solve((build_scaled_matrix(), False), add_slopes()),
    "solve pos": lambda: X @ pt.linalg.solve(MATRIX + MATRIX.T, add_slopes(), assume_a="pos"),
    "solve pos with θ": lambda: X @ pt.linalg.solve(build_scaled_matrix(), add_slopes(), assume_a="pos", lower=True),
    "solve sym": lambda: X @ pt.linalg.solve(MATRIX, add_slopes(), assume_a="sym", lower=True),
    "solve batch": lambda: X @ pt.linalg.solve(np.stack([MATRIX, MATRIX.T]), add_slopes(), b_ndim=1).sum(axis=0),
    "unit triangular": lambda: X @ pt.linalg.solve_triangular(MATRIX, add_slopes(), unit_diagonal=True),
    "unit triangular with θ": lambda: (
        X @ pt.linalg.solve_triangular(pm.HalfNormal("s") * MATRIX, add_slopes(), unit_diagonal=True, lower=True)
    ),
    "ifelse": lambda: ifelse(pm.Data("flag", 1.0) > 0, X @ (b := add_slopes()), pt.tanh(X @ b)),
    "ifelse on θ": lambda: ifelse(pm.HalfNormal("s") > 1.1, X @ (b := add_slopes()), X**2 @ b),
}


@pytest.mark.parametrize(**name_cases(AFFINE_PREDICTORS))
def test_affine_ops_keep_their_coefficients(case):
    assert_read(build_model(lambda: add_bernoulli(case())), "b")


@pytest.mark.parametrize("wrap", [np.asarray, lambda matrix: pm.Data("chol", matrix)], ids=["constant", "data"])
def test_cholesky_parameter_with_an_upper_triangle_is_read_as_pymc_compiles_it(wrap):
    assert_read(build_model(lambda: add_bernoulli(X @ pm.MvNormal("b", 0.5, chol=wrap(MATRIX)))), "b")


def test_branch_that_is_not_taken_is_not_evaluated():
    def define_model():
        b = add_slopes()
        add_bernoulli(ifelse(pm.Data("flag", 0.0) > 0, b[pm.Data("index", np.arange(N))], X @ b))

    assert lower_model(build_model(define_model)).latent.size == 3


def test_positive_definite_solve_rejects_an_asymmetric_matrix():
    with pytest.raises(ValueError, match="not symmetric"):
        lower_model(build_model(lambda: add_bernoulli(X @ pt.linalg.solve(MATRIX, add_slopes(), assume_a="pos"))))


UNDEFINED_VALUES = {
    "sign": lambda value: pt.sign(pt.log(value)),
    "maximum": lambda value: pt.maximum(0.5, pt.sqrt(value)),
    "minimum": lambda value: pt.minimum(0.5, pt.sqrt(value)),
    "comparison": lambda value: pt.switch(pt.exp(pt.sqrt(value)) > 0, -1.0, -2.0),
    "clip": lambda value: pt.clip(0.3 * value, -1.0, pt.sqrt(value)),
    "division by zero": lambda value: pt.arctan((value - 0.2) / np.arange(N)),
}


@pytest.mark.parametrize(**name_cases(UNDEFINED_VALUES))
@pytest.mark.parametrize("has_coefficients", [False, True])
def test_nan_and_infinity_pass_through_as_in_pytensor(case, has_coefficients):
    with pm.Model() as model:
        value = pm.Uniform("u", -1, 2) * np.linspace(1, 2, N)
        pm.Potential("y", case(value + pm.Normal("a", 0, 0.1) * COLUMN if has_coefficients else value))
    lowered = analyze_model(model)
    compute_expected = model.compile_fn(model.logp(), mode=Mode("py", None))
    for u in (-3.0, 1.0):
        point = lowered.graph.initial_point | {"u_interval__": np.array(u)}
        actual = lowered.build_position(point).compute_log_density(lowered.latent)
        with np.errstate(all="ignore"):
            assert actual == pytest.approx(np.nan_to_num(compute_expected(point), nan=-np.inf))
