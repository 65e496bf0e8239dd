"""The vectorized convergence checks, against ArviZ and PyMC."""

import logging

import numpy as np
import pymc as pm
import pytest
from arviz_stats.base import array_stats
from pymc.stats.convergence import log_warnings, run_convergence_checks
from scipy.signal import lfilter

from pymc_pg.results import convergence
from pymc_pg.results.inference_data import ResultBuilder


def draw_autoregression(shape, coefficient, seed=0):
    return lfilter([1], [1, -coefficient], np.random.default_rng(seed).normal(size=shape), axis=1)


@pytest.mark.filterwarnings("ignore::RuntimeWarning:arviz_stats")
@pytest.mark.parametrize("shape", [(2, 1000), (4, 101), (3, 11), (2, 4)])
def test_statistics_equal_those_of_arviz(shape, monkeypatch):
    columns = [draw_autoregression(shape, coefficient, seed) for seed in range(4) for coefficient in (-0.9, 0, 0.6, 1)]
    chain_indices, independent = np.arange(shape[0])[:, np.newaxis], columns[1]
    columns += [independent.round(), independent + chain_indices, independent * 5**chain_indices, np.ones(shape)]
    columns.append(np.where(independent == independent[0, 0], np.nan, independent))
    draws = np.stack(columns, axis=-1)
    monkeypatch.setattr(convergence, "BLOCK_ELEMENTS", 3 * independent.size)

    ess, r_hat = convergence.compute_ess_and_r_hat(draws, thread_count=2)

    np.testing.assert_allclose(ess, array_stats.ess(draws, chain_axis=0, draw_axis=1), rtol=1e-8)
    np.testing.assert_allclose(r_hat, array_stats.rhat(draws, chain_axis=0, draw_axis=1), rtol=1e-8)


@pytest.mark.parametrize(
    ("shape", "coefficient", "message_count"),
    [((4, 500), 0, 0), ((2, 500), 0, 1), ((4, 500), 0.99, 2), ((1, 500), 0, 1), ((4, 50), 0, 1)],
)
def test_messages_equal_those_of_pymc(shape, coefficient, message_count, caplog):
    with pm.Model() as model:
        pm.HalfNormal("scale", shape=2)
    draws = {"scale_log__": draw_autoregression((*shape, 2), coefficient)}
    result = ResultBuilder(model).build_sampling_result(draws, {}, sampling_time=1.0, tuning_steps=0)
    caplog.set_level(logging.INFO, "pymc")
    log_warnings(run_convergence_checks(result, model))
    expected = caplog.record_tuples
    caplog.clear()

    convergence.check_convergence(result, model)

    assert caplog.record_tuples == expected
    assert len(expected) == message_count
