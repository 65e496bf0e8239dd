"""`pg.sample` as a replacement for `pm.sample`."""

import io
import logging
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import arviz as az
import numpy as np
import pymc as pm
import pytest
import xarray as xr
from reference import QUIET, assert_moments, sample_on_threads

import pymc_pg as pg
from pymc_pg.api import sample as sample_module
from pymc_pg.mcmc import driver
from pymc_pg.mcmc.chain import Chain


def build_hierarchy():
    with pm.Model(coords={"école": ["a b", "c", "d", "é"]}) as model:
        u = pm.Normal("u", 0, pm.HalfNormal("s"), dims="école")
        p = pm.Deterministic("p", pm.math.sigmoid(u), dims="école")
        pm.Binomial("y", pm.Data("trials", [10] * 4, dims="école"), p, observed=[2, 4, 6, 9], dims="école")
    return model


def build_tall_model():
    rng = np.random.default_rng(0)
    with pm.Model() as model:
        effects = pm.Normal("u", 0, pm.HalfNormal("s"), shape=9)[rng.integers(9, size=40_000)]
        logit = rng.normal(size=(40_000, 5)) @ pm.Normal("b", shape=5) + effects
        pm.Bernoulli("y", logit_p=logit, observed=rng.random(40_000) < 0.5)
    return model


def assert_same_draws(first, second):
    for group in ("posterior", "sample_stats"):
        xr.testing.assert_equal(first[group].to_dataset(), second[group].to_dataset())


def describe_result(result):
    return {
        name: (
            {key: (array.dims, array.shape, array.dtype) for key, array in group.variables.items()},
            set(group.attrs),
        )
        for name, group in result.children.items()
    }


@pytest.mark.parametrize(
    "settings",
    [{}, {"discard_tuned_samples": False}, {"var_names": ["p"]}, {"idata_kwargs": {"include_transformed": True}}],
    ids=["default", "warmup", "var_names", "transformed"],
)
def test_the_result_has_the_form_of_that_of_pm_sample(settings):
    with build_hierarchy():
        settings = {"tune": 30, "chains": 2, "cores": 1, **QUIET, **settings}
        expected = pm.sample(20, step=pg.PolyaGammaGibbs(), **settings)
        assert describe_result(pg.sample(20, target_accept=0.9, **settings)) == describe_result(expected)


def test_the_defaults_give_four_converged_chains_that_survive_netcdf(tmp_path):
    with build_hierarchy():
        result = pg.sample(random_seed=1)
    assert result.posterior["s"].shape == (4, 1000)
    assert_moments(result.posterior["s"], 0.9335, 0.4904)
    assert az.ess(result, var_names="s")["s"] > 1000
    result.to_netcdf(tmp_path / "result.nc")
    assert_same_draws(result, az.from_netcdf(tmp_path / "result.nc"))


@pytest.mark.parametrize("build_model", [build_hierarchy, build_tall_model])
def test_a_seed_gives_the_same_draws_on_any_number_of_threads(build_model):
    first, *others = (sample_on_threads(build_model(), 10, cores=cores) for cores in (1, 2, 4))
    for result in others:
        assert_same_draws(first, result)
    assert not np.array_equal(*first.posterior["s"])


def test_two_calls_can_run_at_once_on_one_step():
    step = pg.PolyaGammaGibbs(model=build_hierarchy())

    def run_sampler(seed):
        return sample_on_threads(step.model, 3000, step=step, cores=2, random_seed=seed)

    with ThreadPoolExecutor(2) as pool:
        for seed, result in enumerate(pool.map(run_sampler, range(2))):
            assert_same_draws(result, run_sampler(seed))


def test_keeping_the_automatic_warmup_changes_no_draw():
    result = sample_on_threads(build_hierarchy(), 50, discard_tuned_samples=False)
    assert result.warmup_posterior.sizes["draw"] == result.posterior.attrs["tuning_steps"] > 50
    assert_same_draws(result, sample_on_threads(build_hierarchy(), 50))


@pytest.mark.parametrize("tune", [0, 1, 7, 13, 19, 45])
def test_any_warmup_length_gives_the_posterior(tune):
    assert_moments(sample_on_threads(build_hierarchy(), 3000, tune=tune).posterior["s"], 0.9335, 0.4904)


def test_an_interrupt_returns_the_finished_draws(monkeypatch, request):
    # A process that a shell starts in the background ignores SIGINT.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous_handler))
    run_chain = Chain.append_transitions

    def interrupt_after_300_draws(chain, trace, count, is_warmup):
        run_chain(chain, trace, count if is_warmup else 300, is_warmup)
        if not is_warmup:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            run_chain(chain, trace, count - 300, is_warmup)

    with monkeypatch.context() as patch:
        patch.setattr(Chain, "append_transitions", interrupt_after_300_draws)
        result = sample_on_threads(build_hierarchy(), 3_000_000)
    chain_count, draw_count = result.posterior["s"].shape
    assert chain_count == 1
    assert 300 <= draw_count < 3_000_000
    np.testing.assert_array_equal(
        result.posterior["s"][0, :300], sample_on_threads(build_hierarchy(), 300).posterior["s"][0]
    )


def test_an_error_in_one_chain_stops_the_others_and_keeps_its_type(monkeypatch):
    run_chain, traces = Chain.append_transitions, []

    def fail_in_second_chain(chain, trace, count, is_warmup):
        if not is_warmup:
            traces.append(trace)
            if len(traces) == 2:
                raise ZeroDivisionError("in a chain")
        run_chain(chain, trace, count, is_warmup)

    monkeypatch.setattr(Chain, "append_transitions", fail_in_second_chain)
    with pytest.raises(ZeroDivisionError, match="in a chain"):
        sample_on_threads(build_hierarchy(), 3_000_000, cores=2)
    assert traces[0].is_stopped
    assert traces[0].length < 3_000_000


@pytest.mark.parametrize(
    ("settings", "is_shown"), [({}, True), ({"progressbar": False}, False), ({"quiet": True}, False)]
)
def test_a_long_run_shows_a_progress_bar(settings, is_shown, monkeypatch):
    monkeypatch.setattr("pymc.progress_bar.rich_progress.stderr", output := io.StringIO())
    monkeypatch.setattr(sample_module, "PROGRESS_DELAY_SECONDS", 0)
    monkeypatch.setattr(driver, "POLL_INTERVAL_SECONDS", 0.001)
    pg.sample(5000, model=build_hierarchy(), compute_convergence_checks=False, **settings)
    assert ("100%" in output.getvalue()) == is_shown


def test_a_discrete_variable_goes_through_pm_sample(caplog):
    with pm.Model(), caplog.at_level(logging.INFO, "pymc"):
        pm.Binomial("y", 10, logit_p=pm.Normal("b", 0.5, 1.5) * pm.Bernoulli("included", 0.5), observed=8)
        result = pg.sample(50, chains=2, target_accept=0.9, random_seed=1, **QUIET)
    assert "'included' needs another sampler (it is discrete)" in caplog.text
    assert set(np.unique(result.posterior["included"])) == {0, 1}


def test_a_bambi_model_gets_the_intercept_of_its_own_fit():
    import bambi
    import pandas as pd

    rng = np.random.default_rng(0)
    x = rng.normal(10, 1, 2000)
    model = bambi.Model(
        "y ~ x", pd.DataFrame({"x": x, "y": (rng.logistic(x - 10) > 0).astype(int)}), family="bernoulli"
    )
    result = sample_on_threads(model, 500)
    assert float(result.posterior["Intercept"].mean()) == pytest.approx(-10, abs=2)
    model.predict(result)
    assert float(result.posterior["p"].mean()) == pytest.approx(0.5, abs=0.04)


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"draws": 0}, ValueError, "draws must be"),
        ({"tune": -1}, ValueError, "tune must be"),
        ({"chains": 1.5}, ValueError, "chains must be"),
        ({"cores": 0}, ValueError, "cores must be"),
        ({"draws": 10**12}, pg.UnsupportedModelError, "the draws would need"),
        ({"var_names": ["absent"]}, ValueError, "absent"),
        ({"initvals": {"s": np.nan}}, ValueError, "starting point"),
        ({"taget_accept": 0.9}, TypeError, "taget_accept"),
        ({"step": "NUTS"}, TypeError, "call pm.sample"),
    ],
)
def test_bad_arguments_are_refused(settings, error, message):
    with pytest.raises(error, match=message):
        pg.sample(model=build_hierarchy(), **settings)
