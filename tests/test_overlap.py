"""The proof that dense rows are not separated agrees with the linear program, which has a limit on its size."""

import numpy as np
import pymc as pm
import pytest
from scipy import sparse

import pymc_pg as pg
from pymc_pg.diagnostics import separation
from pymc_pg.diagnostics.overlap import prove_overlap


def build_rows(kind, seed):
    """Return signed rows in a random basis, so that no separating direction is an axis."""
    rng = np.random.default_rng(seed)
    rows = rng.normal(0.1, 1, (14 if kind == "few rows" else 200, 8))
    if kind in ("quasi-complete", "one overlapping row"):
        rows[:, 0] = np.arange(len(rows)) < 3
        rows[0, 0] = -0.01 if kind == "one overlapping row" else 1
    if kind in ("collinear", "nearly collinear"):
        rows[:, 0] = rows[:, 1]
        rows[0, 0] += 1e-5 * (kind == "nearly collinear")
    rows = rows @ rng.normal(size=(8, 8))
    return rows / abs(rows).max()


@pytest.mark.parametrize("kind", ["plain", "few rows", "quasi-complete", "one overlapping row", "collinear"])
def test_overlap_is_proved_exactly_where_the_program_finds_it(kind):
    for seed in range(10):
        rows = build_rows(kind, seed)
        assert prove_overlap(rows) != separation.RecessionCone(sparse.csr_array(rows)).separated.any()


def test_separation_along_a_nearly_dependent_column_is_not_missed():
    assert not any(prove_overlap(build_rows("nearly collinear", seed)) for seed in range(10))


def test_only_separated_data_need_a_program_within_the_limit(monkeypatch):
    monkeypatch.setattr(separation, "MAX_DENSE_PROGRAM_COST", 1000)
    X = np.random.default_rng(0).normal(size=(400, 61))

    def diagnose_outcomes(outcomes):
        with pm.Model():
            pm.Bernoulli("y", logit_p=X[:, 1:] @ pm.Normal("b", shape=60), observed=outcomes)
            return pg.diagnose()

    assert diagnose_outcomes(X[:, 0] > 0).separation == "none"
    with pytest.raises(pg.UnsupportedModelError, match="400 inequalities in 60 dense columns"):
        diagnose_outcomes(X[:, 1] > 0)
