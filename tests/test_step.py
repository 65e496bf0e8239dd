"""The step as a citizen of PyMC."""

from unittest import mock

import arviz as az
import cloudpickle
import numpy as np
import pymc as pm
import pytest
from reference import QUIET, assert_matches_quadrature, assert_moments, log_binomial, sample_by_step
from scipy import stats

import pymc_pg as pg
from pymc_pg import progress
from pymc_pg.api import step as step_module
from pymc_pg.runtime import resources as threads

Y = np.arange(10) < 7


def build_proportion():
    with pm.Model() as model:
        p = pm.Deterministic("p", pm.math.sigmoid(pm.Normal("b") * pm.Data("x", np.ones(10))))
        pm.Bernoulli("y", p, observed=pm.Data("seen", Y))
    return model


def build_hierarchy():
    with pm.Model(coords={"école": ["a b", "c", "d", "é"]}) as model:
        u = pm.Normal("effet de l'école", pm.Normal("m"), pm.HalfNormal("s"), dims="école")
        pm.Binomial("y", 10, logit_p=u, observed=[2, 4, 6, 9], dims="école")
    return model


def assert_identical(first, second):
    for name, values in first.posterior.items():
        np.testing.assert_array_equal(values, second.posterior[name])


@pytest.mark.parametrize("start_method", ["fork", "spawn", "forkserver"])
def test_a_seed_gives_the_same_draws_however_the_chains_run(start_method):
    parallel = sample_by_step(build_proportion(), cores=2, mp_ctx=start_method)
    assert_identical(parallel, sample_by_step(build_proportion()))
    assert_moments(parallel.posterior["b"], 0.6123, 0.5643)
    assert abs(np.corrcoef(parallel.posterior["b"])[0, 1]) < 0.1


def test_a_hierarchy_gives_the_same_draws_in_workers():
    assert_identical(sample_by_step(build_hierarchy(), 50, cores=2), sample_by_step(build_hierarchy(), 50))


def test_draws_do_not_depend_on_the_number_of_threads():
    rng = np.random.default_rng(0)
    with pm.Model() as model:
        pm.Bernoulli(
            "y", logit_p=rng.normal(size=(60_000, 5)) @ pm.Normal("b", shape=5), observed=rng.random(60_000) < 0.5
        )
    results = []
    for thread_count in (1, 3):
        with mock.patch.object(threads, "count_cores", return_value=thread_count) as share:
            results.append(sample_by_step(model, 10, tune=30))
        assert share.called
    assert_identical(*results)


def test_a_step_can_be_used_twice_and_pickled():
    with build_hierarchy():
        step = pg.PolyaGammaGibbs()
        first, second = (pm.sample(50, tune=50, chains=2, cores=1, step=step, random_seed=3, **QUIET) for _ in range(2))
    assert_identical(first, second)
    copy = cloudpickle.loads(cloudpickle.dumps(step))
    third = pm.sample(50, tune=50, chains=2, cores=1, step=copy, model=copy.model, random_seed=3, **QUIET)
    assert_identical(first, third)


def test_new_data_reach_a_step_that_is_already_built():
    with build_proportion():
        step = pg.PolyaGammaGibbs()
        pm.set_data({"x": [-2, -1, 1, 2], "seen": np.array([0, 1, 1, 1], bool)})
        result = pm.sample(2000, tune=100, chains=2, cores=2, step=step, random_seed=1, **QUIET)
    assert_moments(result.posterior["b"], 0.7014, 0.6260)


@pytest.mark.parametrize("cores", [1, 2])
def test_beside_nuts(cores):
    with pm.Model() as model:
        b, positive = pm.Normal("b", 0.5, 1.5), pm.Gamma("positive", 3, 2)
        pm.Binomial("y", 10, logit_p=b + positive * np.array([-1, 1]), observed=[3, 8])
        step = pg.PolyaGammaGibbs([b])
        result = pm.sample(2000, tune=300, chains=2, cores=cores, step=step, random_seed=1, **QUIET)
    assert step.vars == [model.rvs_to_values[b]]
    assert {"pg_acceptance", "diverging"} <= set(result.sample_stats)

    def log_density(b, positive):
        prior = stats.norm.logpdf(b, 0.5, 1.5) + stats.gamma.logpdf(positive, 3, scale=0.5)
        return prior + log_binomial(3, 10, b - positive) + log_binomial(8, 10, b + positive)

    assert_matches_quadrature([result.posterior["b"], result.posterior["positive"]], log_density, (-4, 4), (1e-3, 6))


def test_beside_a_discrete_variable():
    with pm.Model() as model:
        logit = pm.Normal("b", 0.5, 1.5) * pm.Bernoulli("included", 0.5)
        pm.Binomial("y", 10, logit_p=logit, observed=8)
    b = np.linspace(-9, 9, 2001)
    odds = np.trapezoid(stats.norm.pdf(b, 0.5, 1.5) * np.exp(log_binomial(8, 10, b)), b) * 2**10
    share = odds / (1 + odds)
    assert_moments(sample_by_step(model, is_complete=False).posterior["included"], share, np.sqrt(share * (1 - share)))


def sample_first_draws(model, **settings):
    return sample_by_step(model, 1, tune=0, chains=40, boost=False, **settings).posterior["b"].to_numpy()


def test_chains_start_dispersed_unless_told_where():
    """The textbook sampler barely moves in one transition on such rare events."""
    with pm.Model() as model:
        pm.Binomial("y", 10**7, logit_p=pm.Normal("b", 0, 10), observed=4)
    scattered = sample_first_draws(model)
    assert scattered.std() > 0.4
    assert scattered.mean() == pytest.approx(np.log(4e-7), abs=0.6)
    np.testing.assert_allclose(sample_first_draws(model, initvals={"b": -20.0}), -20, atol=0.05)


def test_no_tuning():
    assert_moments(sample_by_step(build_proportion(), tune=0).posterior["b"], 0.6123, 0.5643)
    with pm.Model() as model:
        pm.Binomial("y", 10, logit_p=pm.Normal("u", 0, pm.HalfNormal("s"), shape=4), observed=[2, 4, 6, 9])
    assert_moments(sample_by_step(model, tune=0).posterior["s"], 0.9335, 0.4904)


def test_the_sampling_state_resumes_a_chain():
    model = build_hierarchy()
    step, point = pg.PolyaGammaGibbs(model=model, rng=1), model.initial_point()

    def advance_step(step, point):
        for _ in range(40):
            point, _ = step.step(point)
        return point

    point = advance_step(step, point)
    other = pg.PolyaGammaGibbs(model=model, rng=2)
    other.sampling_state = step.sampling_state
    np.testing.assert_equal(advance_step(other, point), advance_step(step, point))


def test_batches_change_no_draw_and_resume(monkeypatch):
    model = build_hierarchy()
    batched = sample_by_step(model, 70).posterior
    step = pg.PolyaGammaGibbs(model=model, rng=1)
    step.stop_tuning()
    point, _ = step.step(model.initial_point())
    other = pg.PolyaGammaGibbs(model=model, rng=2)
    other.sampling_state = step.sampling_state
    np.testing.assert_equal(other.step(point), step.step(point))

    monkeypatch.setattr(step_module, "MAX_BATCH_SIZE", 1)
    single = sample_by_step(model, 70).posterior
    for name in batched.data_vars:
        np.testing.assert_array_equal(batched[name], single[name])


def test_a_point_moved_in_the_middle_of_a_batch_is_followed():
    """The textbook sampler barely moves in one transition on such rare events."""
    with pm.Model():
        pm.Binomial("y", 10**7, logit_p=pm.Normal("b", 0, 10), observed=4)
        step = pg.PolyaGammaGibbs(boost=False, rng=1)
    step.stop_tuning()
    for start in (-14.0, -20.0, -16.0):
        assert step.step({"b": np.array(start)})[0]["b"] == pytest.approx(start, abs=0.05)


def test_the_point_keeps_its_order_and_is_not_written_to():
    model = build_hierarchy()
    point = dict(reversed(model.initial_point().items()))
    for value in point.values():
        value.flags.writeable = False
    moved, _ = pg.PolyaGammaGibbs(model=model, rng=1).step(point)
    assert [(name, value.shape, value.dtype) for name, value in moved.items()] == [
        (name, value.shape, value.dtype) for name, value in point.items()
    ]


def test_the_result_works_with_arviz_and_pymc_and_survives_netcdf(tmp_path):
    model = build_hierarchy()
    result = sample_by_step(model, 300, progressbar=True, compute_convergence_checks=True)
    assert set(result.posterior) == {"m", "s", "effet de l'école"}
    assert set(result.sample_stats) == {"pg_acceptance", "pg_n_stages", "pg_hyperparameter_jump", "diverging"}
    assert len(az.summary(result)) == 6
    pm.compute_log_likelihood(result, model=model, progressbar=False)
    assert np.isfinite(az.loo(result, pointwise=True).pareto_k).all()
    predicted = pm.sample_posterior_predictive(result, model=model, random_seed=1, progressbar=False)
    np.testing.assert_allclose(
        predicted.posterior_predictive["y"].mean(["chain", "draw"]), [3.4, 4.5, 5.7, 7.3], atol=0.6
    )
    result.to_netcdf(tmp_path / "result.nc")
    assert_identical(result, az.from_netcdf(tmp_path / "result.nc"))


def test_var_names():
    assert set(sample_by_step(build_hierarchy(), 10, var_names=["s"]).posterior) == {"s"}


def test_an_interrupt_keeps_the_draws_so_far():
    def raise_interrupt(trace, draw):
        if draw.draw_idx == 170:
            raise KeyboardInterrupt

    kept = sample_by_step(build_hierarchy(), 100_000, chains=1, callback=raise_interrupt).posterior["s"]
    np.testing.assert_array_equal(kept, sample_by_step(build_hierarchy(), kept.size, chains=1).posterior["s"])
    assert kept.size >= 50


def test_do_and_observe():
    with pm.Model() as generative:
        b = pm.Normal("b", pm.Normal("m"), pm.HalfNormal("s"))
        pm.Binomial("y", 10, logit_p=b)
    model = pm.observe(pm.do(generative, {"m": 1.5, "s": 0.3}), {"y": 2})
    assert_moments(sample_by_step(model).posterior["b"], 1.0214, 0.2769)


def test_nested_models():
    with pm.Model() as model:
        with pm.Model("inner"):
            b = pm.Normal("b", 1.5, 0.3)
        pm.Binomial("y", 10, logit_p=b, observed=2)
    assert_moments(sample_by_step(model).posterior["inner::b"], 1.0214, 0.2769)


def test_importing_changes_no_default_sampler():
    assert pg.PolyaGammaGibbs not in pm.step_methods.STEP_METHODS


def test_a_long_set_up_says_what_it_is_doing(caplog):
    with mock.patch.object(progress, "LOG_DELAY_SECONDS", 0), caplog.at_level("INFO", "pymc"):
        pg.PolyaGammaGibbs(model=build_hierarchy())
    assert "Reading the model" in caplog.text
