"""Models written with `pymc.dims` are lowered as their plain counterparts are."""

import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytest
from densities import COUNTS, GROUP, LABELS, N, X, Y, assert_read, name_cases

import pymc_pg as pg
from pymc_pg.frontend.analysis import lower_model
from pymc_pg.frontend.coefficients import NonCentered

COORDS = {"row": range(N), "column": range(3), "other_column": range(3), "group": range(4), "kind": range(3)}
DESIGN = pmd.as_xtensor(X, dims=("row", "column"))
GROUPS = pmd.as_xtensor(GROUP, dims=("row",))


def build_model(define):
    with pm.Model(coords=COORDS) as model:
        define()
    return model


def build_slopes(*dims):
    return pmd.Normal("b", 0.3, 1.7, dims=("column", *dims))


def build_rows(values):
    return pmd.as_xtensor(values, dims=("row",))


def add_outcomes(logit):
    return pmd.Bernoulli("y", logit_p=logit, observed=build_rows(Y))


LIKELIHOODS = {
    "Bernoulli": lambda: add_outcomes(DESIGN.dot(build_slopes())),
    "NegativeBinomial": lambda: pmd.NegativeBinomial(
        "y",
        mu=pmd.math.exp((DESIGN * build_slopes()).sum("column")),
        alpha=pmd.Exponential("alpha", 1.0),
        observed=build_rows(COUNTS),
    ),
    "Poisson": lambda: pmd.Poisson("y", pmd.math.exp(DESIGN.dot(build_slopes())), observed=build_rows(COUNTS)),
    "Gamma": lambda: pmd.Gamma(
        "y", alpha=pmd.HalfNormal("s"), beta=pmd.math.exp(DESIGN.dot(build_slopes())), observed=build_rows(COUNTS + 0.5)
    ),
    "Categorical": lambda: pmd.Categorical(
        "y",
        logit_p=build_slopes("kind").dot(DESIGN),
        core_dims="kind",
        observed=build_rows(LABELS),
    ),
    "Multinomial": lambda: pmd.Multinomial(
        "y",
        n=5,
        p=pmd.math.softmax(DESIGN.dot(build_slopes("kind")), dim="kind"),
        core_dims="kind",
        observed=pmd.as_xtensor(1 + 2 * np.eye(3, dtype=int)[LABELS].T, dims=("kind", "row")),
        dims=("kind", "row"),
    ),
}


@pytest.mark.parametrize("family", LIKELIHOODS)
def test_likelihoods_are_matched_and_named(family):
    model = build_model(LIKELIHOODS[family])
    assert_read(model, "b")
    assert f"{family}, 12 rows" in str(pg.explain(model))


def build_multivariate_prior(location, scale):
    covariance = scale**2 * pmd.as_xtensor(np.eye(3) + 0.4, dims=("column", "other_column"))
    mean = location + pmd.as_xtensor(np.arange(3.0), dims=("column",))
    return pmd.MvNormal("b", mean, covariance, core_dims=("column", "other_column"), dims=("column", "group"))


def build_widths():
    return pmd.as_xtensor(np.array([0.5, 1.0, 2.0]), dims=("column",))


PRIORS = {
    "Normal": lambda location, scale: pmd.Normal("b", location, scale * build_widths(), dims=("column", "group")),
    "StudentT": lambda location, scale: pmd.StudentT("b", 4, location, scale, dims=("group", "column")),
    "Cauchy": lambda location, scale: pmd.Cauchy("b", location, scale * build_widths(), dims=("column", "group")),
    "Laplace": lambda location, scale: pmd.Laplace("b", location, scale, dims=("group", "column")),
    "Logistic": lambda location, scale: pmd.Logistic("b", location, scale, dims=("group", "column")),
    "ZeroSumNormal": lambda location, scale: (
        location + pmd.ZeroSumNormal("b", scale * build_widths(), core_dims="group", dims=("group", "column"))
    ),
    "MvNormal": build_multivariate_prior,
}


@pytest.mark.parametrize("is_learned", [False, True])
@pytest.mark.parametrize(**name_cases(PRIORS))
def test_priors_give_coefficients(case, is_learned):
    def define_model():
        scale = pmd.HalfNormal("sigma", 2.0) if is_learned else pmd.as_xtensor(1.5)
        add_outcomes((case(pmd.Normal("mu", 0.4, 2.0), scale).isel(group=GROUPS) * DESIGN).sum("column"))

    lowered = assert_read(build_model(define_model), "mu b")
    assert isinstance(lowered.coefficients[-1], NonCentered) == is_learned


SCALES = {
    "log": lambda: pmd.HalfCauchy("s", 2.0),
    "interval": lambda: pmd.Uniform("s", 0.5, 3.0),
    "log odds": lambda: pmd.Beta("s", 2.0, 3.0),
    "simplex": lambda: pmd.Dirichlet("s", 1 + build_widths(), core_dims="column"),
}


@pytest.mark.parametrize(**name_cases(SCALES))
def test_transformed_variables_are_hyperparameters(case):
    assert_read(build_model(lambda: add_outcomes(DESIGN.dot(case() * build_slopes()))), "b")


PREDICTORS = {
    "slice": lambda: DESIGN.isel(column=slice(1, None)).dot(build_slopes().isel(column=slice(None, 2))),
    "reversed": lambda: DESIGN.dot(build_slopes().isel(column=slice(None, None, -1))),
    "element": lambda: DESIGN.dot(build_slopes("kind").isel(kind=1)),
    "matmul": lambda: DESIGN @ build_slopes(),
    "dot over two dims": lambda: DESIGN.expand_dims(kind=3).dot(build_slopes("kind")),
    "stack": lambda: build_slopes("group").stack({"row": ("column", "group")}),
    "cumulative sum": lambda: DESIGN.dot(build_slopes().cumsum("column")),
    "concat": lambda: pmd.concat([(b := build_slopes().rename(column="row")), -b, 2 * b, b.mean() + b], dim="row"),
    "data": lambda: pmd.Data("X", X, dims=("row", "column")).dot(build_slopes()),
}


@pytest.mark.parametrize(**name_cases(PREDICTORS))
def test_predictors_are_affine(case):
    assert_read(build_model(lambda: add_outcomes(case())), "b")


def test_summed_product_keeps_a_dense_design():
    rng = np.random.default_rng(0)
    with pm.Model(coords={"row": range(2000), "column": range(3)}) as model:
        logit = (pmd.as_xtensor(rng.normal(size=(2000, 3)), dims=("row", "column")) * build_slopes()).sum("column")
        pmd.Bernoulli("y", logit_p=logit, observed=pmd.as_xtensor(rng.integers(0, 2, 2000), dims=("row",)))
    assert lower_model(model).latent.row_pass.designs[0].dense_count == 3
