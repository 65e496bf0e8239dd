"""The accuracy and the time of `pg.fit_laplace` and `pg.fit_ep`, as the Markdown table of the manual.

The reference is a long run of `pg.sample`. An error is the largest shift of a median in posterior sds, or the largest
log ratio of the widths of 90% intervals, less two standard errors of Monte Carlo noise. An asterisk marks a warning.
"""

import argparse
import warnings

import numpy as np
import xarray as xr
from measure import QUIET, compute_min_ess, time_call
from models import BUILDERS

import pymc_pg as pg

DRAW_COUNT = 4000
REFERENCE_CHAIN_COUNT, REFERENCE_LENGTH = 2, 5000
MAX_ELEMENT_COUNT = 40  # of each variable, evenly spaced
KINDS = {
    "pima": "Logistic regression",
    "brca": "Separated, 31 coefficients",
    "separated": "Separated, under a very wide prior",
    "cbpp": "Small binomial hierarchy",
    "contraception": "Correlated slopes",
    "sleep": "Student outcomes, correlated slopes",
    "articles": "Zero-inflated counts",
    "chem97": "Gaussian, 31,022 rows in nested groups",
    "attrition": "Horseshoe, 58 hyperparameters",
    "insteval": "Crossed, 73,421 rows",
}


def select_elements(result, names):
    """Return the draws of the named variables, with one axis for at most `MAX_ELEMENT_COUNT` elements of each."""
    selected = {}
    for name in names:
        draws = result["posterior"][name].to_numpy()
        draws = draws.reshape(*draws.shape[:2], -1)
        selected[name] = ("chain", "draw", f"{name}_element"), draws[..., :: 1 + draws.shape[2] // MAX_ELEMENT_COUNT]
    return xr.Dataset(selected)


def compute_max_error(draws, reference):
    errors = [0.0]
    for name in reference:
        (low, median, high), expected = (
            np.quantile(part[name], [0.05, 0.5, 0.95], (0, 1)) for part in (draws, reference)
        )
        shifts = (median - expected[1]) / reference[name].std(("chain", "draw")).to_numpy()
        log_ratios = np.log((high - low) / (expected[2] - expected[0]))
        noise = 2.5 * np.sqrt(1 / DRAW_COUNT + 1 / compute_min_ess(reference[[name]], [name]))
        errors.append(np.abs([shifts, log_ratios]).max() - noise)
    return np.max(errors)


def measure_fit(fit, model, reference):
    """Return the cells for the error and the seconds of `fit`."""
    try:
        seconds, result = time_call(fit, model, draws=DRAW_COUNT, random_seed=1)
    except pg.UnsupportedModelError:
        return "Refused", ""
    error = compute_max_error(select_elements(result, reference), reference)
    return f"{error:.2f}{'*' if 'warning' in result['fit'].attrs else ''}", f"{seconds:.2f}"


def measure_model(name):
    """Return the cells of one row of the table."""
    model, options = BUILDERS[name](), {"chains": REFERENCE_CHAIN_COUNT, "random_seed": 1, **QUIET}
    reference = select_elements(pg.sample(REFERENCE_LENGTH, model=model, **options), [rv.name for rv in model.free_RVs])
    sample_seconds, _ = time_call(pg.sample, DRAW_COUNT // REFERENCE_CHAIN_COUNT, model=model, **options)
    fit_cells = (cell for fit in (pg.fit_laplace, pg.fit_ep) for cell in measure_fit(fit, model, reference))
    return KINDS.get(name, ""), name, *fit_cells, f"{sample_seconds:.2f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(KINDS), help="models; by default, those of the manual")
    names = parser.parse_args().names
    warnings.simplefilter("ignore", pg.PoorFitWarning)
    measure_model("cbpp")  # loads the compiled code
    print("| Kind of model | Data | Laplace error | Laplace, s | EP error | EP, s | `pg.sample`, s |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for name in names:
        print(f"| {' | '.join(measure_model(name))} |", flush=True)
