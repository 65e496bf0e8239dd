"""`data=` with Dask collections, on a real cluster of processes on the loopback interface."""

import functools
from types import SimpleNamespace

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from distributed import Client, LocalCluster
from reference import assert_same_posterior, sample_on_threads
from scipy.special import expit

import pymc_pg as pg
from pymc_pg.api.chains import build_sampler
from pymc_pg.api.data import bind_data
from pymc_pg.cluster.shards import ClusterShards
from pymc_pg.frontend.analysis import lower_model
from pymc_pg.frontend.assignment import assign_lowered_variables
from pymc_pg.mcmc import subsampled_chain
from pymc_pg.rows.remainder import draw_rows
from pymc_pg.rows.row_pass import RowPass
from pymc_pg.rows.summed import list_sampled_chunks

ROW_COUNT = 6000
SAMPLE_DIMS = ("chain", "draw")
RNG = np.random.default_rng(0)
X = RNG.normal(0.3, 1, (ROW_COUNT, 2))
GROUP = np.sort(RNG.integers(5, size=ROW_COUNT))  # so that each partition lacks some levels
ETA = X @ [0.5, -0.3] + GROUP / 4 - 1
COUNTS = RNG.poisson(np.exp(ETA) * RNG.gamma(3, 1 / 3, ROW_COUNT))
DATA = {"X": X, "group": GROUP, "outcome": COUNTS}
OUTCOMES = {
    "bernoulli": lambda eta, y: pm.Bernoulli("y", logit_p=eta, observed=y > 0),
    "negative binomial": lambda eta, y: pm.NegativeBinomial("y", pm.math.exp(eta), pm.Gamma("alpha", 3, 1), observed=y),
    "normal": lambda eta, y: pm.Normal("y", eta, pm.HalfNormal("noise", 2), observed=y),
    "softmax": lambda eta, y: pm.Categorical("y", logit_p=eta[:, None] * np.arange(3), observed=y.clip(0, 2)),
    "gamma": lambda eta, y: pm.Gamma("y", 2, 2 / pm.math.exp(eta), observed=y + 0.5),
    "inflated": lambda eta, y: pm.ZeroInflatedPoisson("y", pm.Beta("psi", 5, 2), pm.math.exp(eta), observed=y),
    "student": lambda eta, y: pm.StudentT("y", pm.Gamma("nu", 8, 1), mu=eta, sigma=2, observed=y),
}


@pytest.fixture(scope="module")
def client():
    settings = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with (
        LocalCluster(**settings, scheduler_kwargs={"dashboard_address": "127.0.0.1:0"}) as cluster,
        Client(cluster) as client,
    ):
        yield client


def build_model(outcome="bernoulli", row_count=3):
    with pm.Model() as model:
        X, group, y = (pm.Data(name, values[:row_count]) for name, values in DATA.items())
        effects = pm.Normal("effects", pm.Normal("a", -1, 2), pm.HalfNormal("scale", 0.7), shape=5)
        OUTCOMES[outcome](X @ pm.StudentT("b", 5, mu=0.2, sigma=2, shape=2) + effects[group], y)
    return model


def distribute_data(data=DATA):
    return {name: da.from_array(values, {0: 2000 if name == "X" else 2500}) for name, values in data.items()}


@pytest.fixture
def round_trips(monkeypatch):
    """The requests of each round trip."""
    recorded, send = [], ClusterShards._send_requests
    monkeypatch.setattr(ClusterShards, "_send_requests", lambda *pair: recorded.append(pair[1]) or send(*pair))
    return recorded


def assert_same_density(outcome, data):
    expected, rng = lower_model(build_model(outcome, ROW_COUNT)), np.random.default_rng(1)
    point = {name: value + rng.normal(0, 0.3, value.shape) for name, value in expected.graph.initial_point.items()}
    with bind_data(build_model(outcome), data) as bound:
        densities = [
            lowered.build_position(point).compute_log_density(lowered.latent) for lowered in (bound.lowered, expected)
        ]
    assert densities[0] == pytest.approx(densities[1], abs=1e-7)


@pytest.mark.parametrize("outcome", OUTCOMES)
def test_the_merged_density_is_that_of_the_whole_model(client, outcome):
    assert_same_density(outcome, distribute_data())


def test_a_complete_sample_of_general_rows_has_their_likelihood(client):
    with bind_data(build_model("inflated"), distribute_data()) as bound:
        latent, rng = bound.lowered.latent, np.random.default_rng(1)
        sample = RowPass(list_sampled_chunks(latent.row_pass), latent.row_pass.column_count)
        u, inputs = rng.normal(0, 0.3, sample.column_count), rng.normal(size=len(latent.tape.inputs))
        summed = RowPass(latent.row_pass.chunks[:1], sample.column_count)
        actual, expected = (rows.compute_sums(u, latent.tape.evaluate_nodes(inputs))[0] for rows in (sample, summed))
    assert actual == pytest.approx(expected, rel=1e-10)


@pytest.mark.parametrize("outcome", ["negative binomial", "normal"])
def test_the_posterior_is_that_of_the_whole_model(client, outcome, round_trips):
    model = build_model(outcome)
    actual = sample_on_threads(model, 1000, data=distribute_data())
    assert len(round_trips) < 100
    expected = sample_on_threads(build_model(outcome, ROW_COUNT), 1000, random_seed=2)
    assert_same_posterior(actual, expected, [rv.name for rv in model.free_RVs])
    assert "observed_data" not in actual
    assert len(model["X"].get_value()) == 3


def test_chains_that_read_all_rows_share_their_round_trips(client, round_trips):
    with pm.Model() as model:
        probability = 1 - pm.math.exp(-pm.math.exp(pm.Normal("a", -0.3, 0.02)))  # no remainder bound is proved
        pm.Bernoulli("y", probability, observed=pm.Data("outcome", COUNTS[:2]) > 0)
    data = {"outcome": COUNTS}
    actual = sample_on_threads(model, 30, tune=4, chains=10, data=distribute_data(data))
    assert np.mean([len(requests) for requests in round_trips]) > 6
    assert_same_posterior(actual, sample_on_threads(model, data=data), ["a"])


def test_a_laplace_fit_is_that_of_the_whole_model(client):
    with pm.Model() as model:
        X, y = pm.Data("X", DATA["X"][:3]), pm.Data("outcome", COUNTS[:3])
        pm.Poisson("y", pm.math.exp(pm.Flat("a") + X @ pm.Normal("b", 0.2, 2, shape=2)), observed=y)
    data = {"X": DATA["X"], "outcome": COUNTS}
    actual, expected = (
        pg.fit_laplace(model, data=rows, random_seed=1)["fit"] for rows in (distribute_data(data), data)
    )
    for name in ("mean_vector", "covariance_matrix", "log_marginal_likelihood"):
        np.testing.assert_allclose(actual[name], expected[name], rtol=1e-6)
    np.testing.assert_allclose(actual["log_marginal_likelihood_is"], expected["log_marginal_likelihood_is"], atol=0.02)


def test_a_nested_laplace_fit_matches_the_sampler(client):
    with pm.Model() as model:
        effects = pm.Normal("effects", -0.3, pm.Gamma("scale", 8, 16), shape=5)
        OUTCOMES["bernoulli"](effects[pm.Data("group", GROUP[:3])], pm.Data("outcome", COUNTS[:3]))
    data = {"group": GROUP, "outcome": COUNTS}
    actual = pg.fit_laplace(model, data=distribute_data(data), random_seed=1).posterior
    expected = sample_on_threads(model, 1000, data=data).posterior
    for name in ("effects", "scale"):
        differences = actual[name].quantile([0.1, 0.5, 0.9], SAMPLE_DIMS) - expected[name].quantile(
            [0.1, 0.5, 0.9], SAMPLE_DIMS
        )
        assert (abs(differences) < 0.4 * expected[name].std(SAMPLE_DIMS)).all()


@pytest.fixture
def local_tasks(client, monkeypatch):
    """Run the tasks of each round trip in this process, for tests that make thousands."""
    fetch, send = functools.cache(client.gather), ClusterShards._send_requests

    def send_locally(shards, requests):
        shards._client = SimpleNamespace(
            gather=list, map=lambda task, futures, calls, pure: map(task, map(fetch, futures), calls, strict=True)
        )
        return send(shards, requests)

    monkeypatch.setattr(ClusterShards, "_send_requests", send_locally)


@pytest.mark.usefixtures("local_tasks")
def test_a_nested_laplace_fit_that_needs_its_correction_is_reported():
    with pm.Model() as model:
        effects = pm.Normal("effects", -4, pm.Gamma("scale", 200, 25), shape=2)
        OUTCOMES["bernoulli"](effects[pm.Data("group", GROUP[:3])], pm.Data("outcome", COUNTS[:3]))
    data = {"group": np.repeat([0, 1], 2000), "outcome": np.repeat([0, 1, 0], [2000, 100, 1900])}
    with pytest.warns(pg.PoorFitWarning):
        pg.fit_laplace(model, data=distribute_data(data), random_seed=1)


@pytest.fixture
def few_client_rows(monkeypatch):
    monkeypatch.setattr("pymc_pg.cluster.lowering.MAX_TEMPLATE_ROW_COUNT", 100)
    monkeypatch.setattr("pymc_pg.cluster.row_sample.UNIFORM_ROW_COUNT", 100)


def find_shape(model, data):
    with bind_data(model, distribute_data(data)) as bound:
        sampler = build_sampler(assign_lowered_variables(bound.lowered, None), True, False, 0.0, 0.8)
        return sampler.find_shape(sampler.initial_position)


def build_robust_model(level_count):
    with pm.Model() as model:
        locations = pm.Normal("locations", 1, 10, shape=level_count)[pm.Data("group", GROUP[:3])]
        pm.StudentT("y", 2, mu=locations, sigma=0.1, observed=pm.Data("outcome", X[:3, 0]))
    return model


@pytest.mark.parametrize("half_count", [3, 2400])
@pytest.mark.usefixtures("few_client_rows", "local_tasks")
def test_modes_that_only_later_rows_cause_have_their_masses(half_count):
    """The outcomes of level 1 are symmetric about 2, so only the prior favors one of their two clusters."""
    cluster = 5 + 0.1 * X[:half_count, 1]
    outcomes = np.concatenate([0.1 * X[: -2 * half_count, 0], 2 + cluster, 2 - cluster])
    data = {"group": np.repeat([0, 1], [ROW_COUNT - 2 * half_count, 2 * half_count]), "outcome": outcomes}
    draws = sample_on_threads(build_robust_model(2), 250, tune=30, chains=1, data=distribute_data(data)).posterior[
        "locations"
    ]
    assert (abs(draws[..., 1] - 2) > 4).mean() > 0.98
    assert (draws[..., 1] < 2).mean() == pytest.approx(expit(0.1), abs=0.12)


@pytest.mark.usefixtures("few_client_rows", "local_tasks")
def test_a_fit_finds_a_larger_mode_than_that_of_the_first_rows():
    outcomes = 0.1 * X[:, 1] + np.repeat([1, 30], [2900, 3100])
    model, data = build_robust_model(1), {"group": 0 * GROUP, "outcome": outcomes}
    fit = pg.fit_laplace(model, data=distribute_data(data), random_seed=1)
    assert fit.posterior["locations"].mean() == pytest.approx(30.03, abs=0.02)


def test_a_search_for_modes_that_needs_too_many_rows_is_refused(client, monkeypatch):
    monkeypatch.setattr("pymc_pg.cluster.row_sample.MAX_SAMPLE_BYTES", 1000)
    with pytest.raises(pg.UnsupportedModelError, match=r"several modes.*Pass NumPy arrays"):
        sample_on_threads(build_model("student"), data=distribute_data())


def test_separation_in_the_last_partition_is_found(client):
    with pm.Model() as model:
        effects = pm.Normal("effects", 0.5, 300, shape=5)
        OUTCOMES["bernoulli"](effects[pm.Data("group", GROUP[:3])], pm.Data("outcome", COUNTS[:3]))
    assert find_shape(model, {"group": GROUP, "outcome": COUNTS * (GROUP < 4)}).unbounded.elements.tolist() == [4]


@pytest.mark.usefixtures("few_client_rows")
def test_rows_that_are_sorted_by_outcome_make_a_flat_prior_proper(client):
    with pm.Model() as model:
        OUTCOMES["bernoulli"](pm.Flat("a"), pm.Data("outcome", COUNTS[:3]))
    (mode,) = find_shape(model, {"outcome": np.sort(COUNTS)}).modes
    assert expit(mode.position.x[0]) == pytest.approx(np.mean(COUNTS > 0), abs=0.005)


@pytest.mark.parametrize(("function", "last_x"), [(np.square, 1.0), (np.exp, 2e-4)])
@pytest.mark.usefixtures("few_client_rows")
def test_a_potential_that_grows_in_the_last_partition_is_refused(client, function, last_x):
    with pm.Model() as model:
        pm.Potential("y", -pm.Data("weights", np.ones(3)) * function(pm.Normal("a") * pm.Data("x", np.ones(3))))
    weights, x = np.full((2, ROW_COUNT), 1e-5)
    weights[-2], x[-2] = -10.0, last_x
    with pytest.raises(pg.ImproperPosteriorError):
        find_shape(model, {"weights": weights, "x": x})


def test_the_rows_may_be_parquet_columns(client, tmp_path):
    frame = pd.DataFrame({"u": X[:, 0], "v": X[:, 1], "group": GROUP.astype("int8"), "outcome": COUNTS})
    dd.from_pandas(frame, npartitions=3).to_parquet(tmp_path)
    stored = dd.read_parquet(tmp_path)
    data = {"X": stored[["u", "v"]], "group": stored["group"], "outcome": COUNTS}
    assert_same_density("negative binomial", data)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("X", np.nan, r"NaN.*see 'X'"),
        ("outcome", -1, "negative"),
        ("group", 5, "out of"),
        ("outcome", 0.5, "cannot hold"),
    ],
)
def test_a_bad_value_in_the_last_partition_is_refused(client, monkeypatch, name, value, message):
    monkeypatch.setattr("pymc_pg.cluster.lowering.MAX_TEMPLATE_ROW_COUNT", 100)
    values = DATA[name].astype(float)
    values[-2] = value
    with pytest.raises(ValueError, match=message):
        sample_on_threads(build_model("negative binomial"), data=distribute_data(DATA | {name: values}))


def test_lengths_must_agree(client):
    with pytest.raises(ValueError, match="equal, positive lengths"):
        sample_on_threads(build_model(), data=distribute_data(DATA | {"group": GROUP[1:]}))


def test_a_failure_in_mid_run_is_raised(client, monkeypatch):
    def fail_after_warmup(chain):
        raise OSError("the disk is full")

    monkeypatch.setattr(subsampled_chain.SubsampledChain, "_fetch_rows", fail_after_warmup)
    with pytest.raises(OSError, match="the disk is full"):
        sample_on_threads(build_model(), data=distribute_data())


def test_a_seed_gives_the_same_draws_after_the_loss_of_a_worker_and_with_fewer(client, monkeypatch):
    """This test comes last, because it leaves the cluster with one worker."""
    expected, send, lost = (
        sample_on_threads(build_model(), 50, data=distribute_data()),
        ClusterShards._send_requests,
        [],
    )
    functions = []

    def lose_worker_and_send(shards, requests):
        functions.append(requests[0][0])
        if functions.count(draw_rows) == 2 and not lost:  # the first was for the trial, so the chains are running
            lost.append(min(client.who_has(shards._partitions).values(), key=len)[0])
            (nanny,) = (nanny for nanny in client.cluster.workers.values() if nanny.worker_address in lost)
            client.sync(nanny.kill)
        return send(shards, requests)

    monkeypatch.setattr(ClusterShards, "_send_requests", lose_worker_and_send)
    after_loss = sample_on_threads(build_model(), 50, data=distribute_data())
    assert len(lost) == 1
    client.retire_workers(list(client.nthreads())[1:])
    assert len(client.nthreads()) == 1
    with_one_worker = sample_on_threads(build_model(), 50, data=distribute_data())

    for actual in (after_loss, with_one_worker):
        np.testing.assert_array_equal(actual.posterior["effects"], expected.posterior["effects"])
