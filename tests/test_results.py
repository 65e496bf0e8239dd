import tracemalloc

import arviz as az
import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor
import pytensor.sparse
import pytensor.tensor as pt
import pytest
import scipy.sparse
import xarray as xr
from reference import QUIET
from scipy.special import expit, logsumexp

from pymc_pg.fitting.psis import smooth_log_ratios
from pymc_pg.frontend.labels import build_element_labels, build_value_labels
from pymc_pg.graph import batch_evaluation
from pymc_pg.results import transforms
from pymc_pg.results.inference_data import ResultBuilder, split_chain

PREDICTORS = ["age", "glu", "bmi"]


def draw_values(model, count, seed=0):
    rng = np.random.default_rng(seed)
    return {name: 0.3 * rng.normal(size=(count, *value.shape)) for name, value in model.initial_point().items()}


@pytest.fixture
def without_compiler():
    with pytensor.config.change_flags(mode="FAST_COMPILE", cxx=""):
        yield


@pytest.fixture(scope="module")
def model():
    rng = np.random.default_rng(1)
    with pm.Model(coords={"predictor": PREDICTORS, "site": list("abcd"), "row": range(20)}) as model:
        X = pm.Data("X", rng.normal(size=(20, 3)), dims=("row", "predictor"))
        offset = pm.Data("offset", 0.5)
        beta = pm.Normal("beta", dims="predictor")
        sigma = pm.HalfNormal("sigma")
        bounded = pm.Uniform("bounded", -sigma, sigma, shape=2)
        z = pm.ZeroSumNormal("z", dims="site")
        effect = pm.Deterministic("effect", sigma * z, dims="site")
        pm.Deterministic("fixed", X.mean(axis=0), dims="predictor")
        eta = offset + bounded.sum() + X @ beta + effect[np.arange(20) % 4]
        p = pm.Deterministic("p", pm.math.sigmoid(eta), dims="row")
        pm.Bernoulli("y", p, observed=rng.integers(2, size=20), dims="row")
    return model


@pytest.fixture
def result(model):
    draws = draw_values(model, 200)
    labels = build_value_labels(model, {name: array.shape[1:] for name, array in draws.items()})
    fit = xr.Dataset({"mean_vector": ("rows", np.zeros(len(labels))), "pareto_k": 0.1}, {"rows": labels})
    return ResultBuilder(model).build_fit_result(draws, fit)


def constrain_all(model, draws):
    return transforms.constrain_draws(model, draws, model.unobserved_RVs)


def sample_metropolis(model, **settings):
    step = pm.Metropolis(model=model, blocked=True, scaling=0.1)
    return pm.sample(12, tune=5, chains=2, cores=1, step=step, model=model, random_seed=1, **QUIET, **settings)


def assert_matches_pm_sample(model, **settings):
    """Convert the raw draws of one run of `pm.sample`, and compare with a second run with the same seed."""
    raw = sample_metropolis(model, discard_tuned_samples=False, idata_kwargs={"include_transformed": True})
    expected = sample_metropolis(model, **settings)
    keeps_warmup = not settings.pop("discard_tuned_samples", True)

    def collect_arrays(group, names):
        groups = [f"warmup_{group}", group] if keeps_warmup else [group]
        return {name: np.concatenate([raw[group][name] for group in groups], axis=1) for name in names}

    actual = ResultBuilder(model, **settings).build_sampling_result(
        collect_arrays("posterior", [value.name for value in model.value_vars]),
        collect_arrays("sample_stats", raw["sample_stats"].data_vars),
        warmup_count=5 * keeps_warmup,
        sampling_time=expected["posterior"].attrs["sampling_time"],
        tuning_steps=5,
    )
    assert list(actual.children) == list(expected.children)
    for name in expected.children:
        actual_group, expected_group = actual[name].to_dataset(), expected[name].to_dataset()
        xr.testing.assert_allclose(actual_group, expected_group)
        assert list(actual_group.data_vars) == list(expected_group.data_vars) or "sample_stats" in name
        for key, variable in expected_group.variables.items():
            assert (actual_group[key].dims, actual_group[key].dtype) == (variable.dims, variable.dtype)
        assert actual_group.attrs | {"created_at": ""} == expected_group.attrs | {"created_at": ""}


@pytest.mark.filterwarnings("ignore:.*(number of samples|samples per chain|log_likelihood)")
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"discard_tuned_samples": False, "idata_kwargs": {"include_transformed": True}},
        {"var_names": ["p", "sigma"], "idata_kwargs": {"include_transformed": True}},
        {
            "idata_kwargs": {
                "log_likelihood": True,
                "log_prior": ["beta"],
                "coords": {"side": ["left", "right"]},
                "dims": {"bounded": ["side"]},
            }
        },
    ],
    ids=["default", "warmup", "var_names", "idata_kwargs"],
)
def test_matches_pm_sample(model, settings, monkeypatch, without_compiler):
    monkeypatch.setattr(batch_evaluation, "MAX_BATCH_ELEMENTS", 1000)
    assert_matches_pm_sample(model, **settings)


@pytest.mark.filterwarnings("ignore")
def test_matches_pm_sample_with_missing_outcomes_and_named_dimensions(monkeypatch, without_compiler):
    with pm.Model(coords={"site": list("abc"), "year": [2001, 2002]}) as model:
        scale = pmd.HalfNormal("scale", dims="year")
        effect = pmd.Deterministic("effect", scale * pmd.ZeroSumNormal("z", core_dims="site"), dims=("site", "year"))
        pm.Bernoulli("y", logit_p=effect.values[:, 0], observed=np.array([1, np.nan, 0]), dims="site")
    monkeypatch.setattr(transforms, "compile_function", None)
    assert_matches_pm_sample(model)


def test_invalid_options_are_rejected_before_sampling(model):
    with pytest.raises(ValueError, match=r"var_names has \['y'\]"):
        ResultBuilder(model, ["beta", "y"])
    with pytest.raises(TypeError, match="loglikelihood"):
        ResultBuilder(model, idata_kwargs={"loglikelihood": True})
    with pytest.raises(TypeError, match="type str"):
        ResultBuilder("model")


def test_works_with_arviz_and_pymc(model, result):
    assert list(az.summary(result, var_names="beta", kind="stats").index) == [f"beta[{p}]" for p in PREDICTORS]

    pm.compute_log_likelihood(result, model=model, progressbar=False)
    p, y = result["posterior"]["p"], result["observed_data"]["y"]
    np.testing.assert_allclose(result["log_likelihood"]["y"], np.log(p * y + (1 - p) * (1 - y)))
    assert (az.loo(result, pointwise=True).pareto_k.to_numpy() < 1).all()

    predicted = pm.sample_posterior_predictive(result, model=model, random_seed=1, progressbar=False)
    assert predicted["posterior_predictive"]["y"].mean() == pytest.approx(float(p.mean()), abs=0.03)


def test_netcdf_round_trip(result, tmp_path):
    result.to_netcdf(str(tmp_path / "fit.nc"))
    loaded = az.from_netcdf(str(tmp_path / "fit.nc"))
    for group in ("posterior", "observed_data", "constant_data", "fit"):
        xr.testing.assert_equal(loaded[group].to_dataset(), result[group].to_dataset())


def test_split_chain_keeps_every_draw_and_group(result):
    split = split_chain(result, 4)
    before, after = result["posterior"].to_dataset(), split["posterior"].to_dataset()
    assert after["beta"].dims == before["beta"].dims
    assert after.attrs == before.attrs
    np.testing.assert_array_equal(after["beta"], before["beta"].to_numpy().reshape(4, 50, 3))
    xr.testing.assert_identical(split["fit"].to_dataset(), result["fit"].to_dataset())


def test_dense_graphs_are_not_compiled(model, monkeypatch):
    draws = draw_values(model, 3)
    monkeypatch.setattr(transforms, "compile_function", None)
    assert constrain_all(model, draws)["p"].shape == (3, 20)


def test_unconstrain_inverts_the_transforms(model, result):
    recovered = transforms.unconstrain_draws(model, result["posterior"].to_dataset())
    for name, array in draw_values(model, 200).items():
        np.testing.assert_allclose(recovered[name], array, atol=1e-10)


def test_simplex_ordered_and_cholesky_transforms(monkeypatch, without_compiler):
    monkeypatch.setattr(transforms, "compile_function", None)
    with pm.Model() as model:
        pm.Dirichlet("weights", np.ones(3))
        pm.Normal("cuts", [-1, 0, 1], transform=pm.distributions.transforms.ordered)
        pm.LKJCholeskyCov("factor", n=3, eta=2, sd_dist=pm.Exponential.dist(1, size=3))
        x = pm.Normal("x", shape=(3, 2))
        pm.Deterministic("incremented", pt.ones((2, 2))[[0, 0, 1]].inc(x))
        pm.Deterministic("overwritten", x[:, [1]].set(7.0)[1].set(x[0, 0]))
        pm.Deterministic("gathered", x[x[:, 0].argmax()].reshape((1, -1)))
    draws = draw_values(model, 4)
    variables = model.free_RVs + model.deterministics
    exact = model.compile_fn(model.replace_rvs_by_values(variables), inputs=model.value_vars)

    arrays = constrain_all(model, draws)

    for index in range(4):
        expected = exact({name: array[index] for name, array in draws.items()})
        for variable, value in zip(variables, expected, strict=True):
            np.testing.assert_allclose(arrays[variable.name][index], value)


def test_deterministics_that_need_compiling():
    matrix = scipy.sparse.csr_matrix([[1.0, 0.0], [0.0, 2.0], [3.0, 0.0]])
    with pm.Model() as model:
        x = pm.Normal("x", shape=2)
        product = pytensor.sparse.structured_dot(pytensor.sparse.as_sparse_variable(matrix), x[:, None])
        pm.Deterministic("sparse", product[:, 0])
        pm.Deterministic("unstable", pt.log(1 - pt.sigmoid(x + 60)))
        pm.Deterministic("noise", pm.Normal.dist())
    x = draw_values(model, 5)["x"]

    arrays = constrain_all(model, {"x": x})

    np.testing.assert_allclose(arrays["sparse"], x @ matrix.toarray().T)
    np.testing.assert_allclose(arrays["unstable"], -x - 60)
    assert len(set(arrays["noise"])) == 5


def test_shapes_that_vary_between_draws(without_compiler):
    with pm.Model() as model:
        x = pm.Normal("x", shape=4)
        pm.Deterministic("positive", x[x > 0].sum())
    x = draw_values(model, 10)["x"]
    np.testing.assert_allclose(constrain_all(model, {"x": x})["positive"], x.clip(0).sum(axis=1))


def test_memory_does_not_grow_with_rows_times_draws():
    X = np.random.default_rng(2).normal(size=(50_000, 2))
    with pm.Model() as model:
        pm.Deterministic("rate", pm.math.sigmoid(X @ pm.Normal("beta", shape=2)).mean())
    draws = draw_values(model, 400)

    tracemalloc.start()
    rate = constrain_all(model, draws)["rate"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert peak < 40e6  # one array of rows by draws is 160 MB
    np.testing.assert_allclose(rate[[0, -1]], expit(X @ draws["beta"][[0, -1]].T).mean(axis=0))


def test_incomplete_draws_are_refused(model):
    draws = draw_values(model, 3)
    with pytest.raises(ValueError, match="numbers of draws differ"):
        constrain_all(model, draws | {"beta": draws["beta"][:1]})
    del draws["sigma_log__"]
    with pytest.raises(ValueError, match="sigma_log__"):
        constrain_all(model, draws)


def test_value_labels(model):
    shapes = {"sigma_log__": (), "beta": (3,), "z_zerosum__": (3,), "bounded_interval__": (2,)}
    assert build_value_labels(model, shapes) == [
        "sigma_log__",
        *["beta[age]", "beta[glu]", "beta[bmi]"],
        *["z_zerosum__[0]", "z_zerosum__[1]", "z_zerosum__[2]"],
        *["bounded_interval__[0]", "bounded_interval__[1]"],
    ]


def test_element_labels_are_in_c_order_and_distinct():
    assert build_element_labels("u", ["ab", "cc"]) == ["u[a, 0]", "u[a, 1]", "u[b, 0]", "u[b, 1]"]


@pytest.mark.parametrize("k", [0.2, 1.0])
def test_psis_recovers_the_tail_index(k):
    log_ratios = k * np.random.default_rng(3).exponential(size=20_000)  # weights are Pareto with index 1/k
    log_weights, pareto_k = smooth_log_ratios(log_ratios)
    assert pareto_k == pytest.approx(k, abs=0.2)
    assert logsumexp(log_weights) == pytest.approx(0, abs=1e-10)
    assert np.corrcoef(log_weights, log_ratios)[0, 1] > 0.99


def test_psis_edge_cases():
    log_weights, pareto_k = smooth_log_ratios(np.full(100, -3.0))
    np.testing.assert_allclose(np.exp(log_weights), 0.01)
    assert pareto_k == -np.inf
    assert smooth_log_ratios(np.arange(10.0))[1] == np.inf
    assert smooth_log_ratios(1e4 * np.arange(100.0))[1] > 0.7

    log_ratios = np.random.default_rng(4).normal(size=100)
    log_ratios[:85] = -np.inf
    assert np.isneginf(smooth_log_ratios(log_ratios)[0][:85]).all()
    with pytest.raises(ValueError, match="NaN"):
        smooth_log_ratios(np.array([0.0, np.nan]))
