"""Draw the missing outcomes of a model, for many posterior draws at once."""

from dataclasses import fields, replace
from typing import NamedTuple

import numpy as np
from pytensor.graph.basic import Variable

from pymc_pg.latent.model import LatentGaussianModel
from pymc_pg.numerics.arrays import Floats, Ints, build_indicator
from pymc_pg.rows.likelihood import Likelihood, PerRow
from pymc_pg.rows.row_pass import Chunk

MAX_BATCH_ELEMENTS = 2**20  # of the arrays for one batch of draws


class Missing(NamedTuple):
    """An outcome that was not observed, and on which nothing depends. It is drawn afterwards."""

    rv: Variable
    value: Variable
    chunk: Chunk | None  # its rows, if their likelihood draws outcomes; otherwise PyMC's distribution does
    domain_term: Variable | None  # from `build_domain_term`


def draw_missing(
    latent: LatentGaussianModel, chunk: Chunk, xs: Floats, inputs: Floats, rng: np.random.Generator
) -> np.ndarray:
    """Outcomes for the rows of `chunk`, for each row of `xs` and `inputs`, joined along the first axis."""
    width = len(latent.loading.entries) + len(chunk.designs) * chunk.designs[0].row_count
    batch_size = max(1, MAX_BATCH_ELEMENTS // max(1, width))
    batches = [slice(start, start + batch_size) for start in range(0, max(1, len(xs)), batch_size)]
    return np.concatenate([_draw_batch(latent, chunk, xs[batch], inputs[batch], rng) for batch in batches])


def _draw_batch(
    latent: LatentGaussianModel, chunk: Chunk, xs: Floats, inputs: Floats, rng: np.random.Generator
) -> np.ndarray:
    loading, nodes = latent.loading, np.union1d(latent.loading.nodes, chunk.likelihood.nodes)
    node_values = latent.tape.evaluate_batch(inputs, nodes)
    xs = np.column_stack([xs[:, : latent.size], np.ones(len(xs))])
    products = (
        loading.entries["weight"] * node_values[:, np.searchsorted(nodes, loading.nodes)] * xs[:, loading.columns]
    )
    entry_count = len(loading.entries)
    us = (build_indicator(loading.rows, np.arange(entry_count), (len(loading.indptr) - 1, entry_count)) @ products.T).T
    eta = np.array([(design.multiply_batch(us) + design.offset).ravel() for design in chunk.designs])
    likelihood = _repeat_rows(chunk.likelihood, chunk.designs[0].row_count, nodes, len(xs))
    return likelihood.draw_outcomes(eta, node_values.ravel(), rng)


def _repeat_rows(likelihood: Likelihood, row_count: int, nodes: Ints, draw_count: int) -> Likelihood:
    """The rows once for each draw. Their nodes index a flattened (`draw_count`, len(`nodes`)) matrix of values."""
    draws, rows = np.divmod(np.arange(draw_count * row_count), row_count)
    repeated = likelihood[rows]
    changes = {
        field.name: PerRow(nodes=draws * len(nodes) + np.searchsorted(nodes, parameter.nodes))
        for field in fields(repeated)
        if isinstance(parameter := getattr(repeated, field.name), PerRow) and parameter.nodes is not None
    }
    return replace(repeated, **changes)
