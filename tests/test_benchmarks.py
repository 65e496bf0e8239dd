"""The benchmark of the samplers runs, and its report is computed correctly."""

import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd

SCRIPT = Path(__file__).parent.parent / "benchmarks" / "run.py"


def test_a_run_joins_the_stored_results(tmp_path):
    results, plot = tmp_path / "results.csv", tmp_path / "speed.png"
    stored = [
        ("pima", "pg.sample", 0, 100, 0.1, 0.05),
        ("pima", "pg.sample", 1, 300, 0.1, 0.05),
        ("pima", "pg.sample", 2, 1100, 0.1, 0.05),
        ("pima", "nutpie", 0, 100, 1, 0.05),
        ("pima", "nutpie-low-rank", 0, 400, 2, 0.4),
    ]
    columns = ["model", "sampler", "seed", "ess", "call_seconds", "sampling_seconds"]
    pd.DataFrame(stored, columns=columns).to_csv(results, index=False)
    arguments = ["samplers", "shuttle", "--samplers", "pg.sample", "--seeds", "2", "--results", results, "--plot", plot]

    output = subprocess.run([sys.executable, SCRIPT, *arguments], stdout=subprocess.PIPE, text=True, check=True).stdout

    assert "| pima | 0.1 | 3,000 | 200 | 15 | 3 |" in output
    assert "| shuttle |" in output
    assert list(pd.read_csv(results).query("model == 'shuttle'")["seed"]) == [0, 1]
    assert plt.imread(plot).std() > 0
