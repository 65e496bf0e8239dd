"""What a worker does with one partition of the data: lower it, and answer calls on its rows."""

import hashlib
import pickle
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pytensor

from pymc_pg.diagnostics.directions import perturb_initial_point
from pymc_pg.diagnostics.recession import has_outcomes
from pymc_pg.errors import UnsupportedModelError
from pymc_pg.frontend.analysis import build_lowered_model
from pymc_pg.frontend.analysis_pass import AnalysisPass
from pymc_pg.frontend.data_checks import check_finite_data, check_outcomes
from pymc_pg.frontend.density_check import check_density
from pymc_pg.frontend.lowered_model import LoweredModel
from pymc_pg.frontend.model_graph import ModelGraph, Point
from pymc_pg.frontend.row_data import load_model
from pymc_pg.linalg.parametric import ParametricCsr
from pymc_pg.numerics.arrays import Floats, Ints
from pymc_pg.numerics.tape import Tape
from pymc_pg.rows.row_pass import Chunk, RowPass
from pymc_pg.rows.shards import Shard, ShardLayout, find_promoted_nodes
from pymc_pg.rows.tile import WeightKind
from pymc_pg.runtime.resources import limit_threads

_PYTENSOR_LOCK = threading.Lock()  # its flags are global to the process


class Template(NamedTuple):
    """The model, and the choices that all partitions must share for x and θ to mean the same in each."""

    pickled_model: bytes
    initial_point: Point
    coefficients: Mapping[str, type]  # the kind of map of each variable in x
    imputed_names: Sequence[str]
    term_names: set[str]  # of the terms that are sums over the rows


class PartitionSummary(NamedTuple):
    """All that the client learns of a partition, in the partition's own numbering of nodes and columns."""

    tape: Tape
    precision: ParametricCsr  # what its rows add to Q
    loading: ParametricCsr
    parameter_nodes: Ints
    pattern: tuple[Ints, Ints]  # of its Gram matrix
    row_count: int
    pass_cost_ns: float
    promoted_nodes: set[int] | None
    has_several_predictors: bool
    is_log_concave: bool
    is_bounded_above: bool  # whether the rows of its Potentials are
    byte_count: int
    digest: bytes  # of that numbering


@dataclass
class Partition(Shard):
    summary: PartitionSummary

    def __sizeof__(self) -> int:
        """Dask decides from this when to spill."""
        return self.summary.byte_count


def describe_coefficients(lowered: LoweredModel) -> dict[str, type]:
    return {variable.rv.name: type(variable) for variable in lowered.coefficients}


def lower_partition(template: Template, names: Sequence[str], *arrays: Any) -> Partition:
    """Read the model on these rows, with the usual checks, and keep what the rows add to it."""
    with _PYTENSOR_LOCK, pytensor.config.change_flags(traceback__limit=0), limit_threads(1):
        model = load_model(template.pickled_model, dict(zip(names, arrays, strict=True)))
        graph = ModelGraph(model)
        graph.initial_point = template.initial_point
        check_outcomes(graph)
        variables = ({model[name] for name in group} for group in (template.coefficients, template.imputed_names))
        analysis = AnalysisPass(graph, *variables)  # type: ignore[arg-type]
        lowered = None if analysis.failures else build_lowered_model(analysis, {})
        if lowered is None or describe_coefficients(lowered) != template.coefficients:
            check_finite_data(graph, graph.terms)
            raise UnsupportedModelError(
                "The model has another form in one partition than on the rows that the client read, as when a column "
                "that enters non-linearly is zero in either. Shuffle the rows, or pass NumPy arrays."
            )
        check_density(lowered)
        return _build_partition(lowered, analysis.select_terms(template.term_names), template.term_names)


def _build_partition(lowered: LoweredModel, analysis: AnalysisPass, term_names: set[str]) -> Partition:
    latent, precision = lowered.latent, analysis.polynomial.build_precision(analysis.size)
    chunks = [chunk for chunk in latent.row_pass.chunks if chunk.name in term_names]
    nodes = np.unique(np.concatenate([precision.nodes[:0], *(chunk.likelihood.nodes for chunk in chunks)]))
    outputs = np.concatenate([precision.nodes, latent.loading.nodes, nodes])
    tape, theta_count = analysis.tape.build_tape(outputs), sum(len(item.inputs) for item in lowered.parameters)
    residual_terms = {term for variable, term in lowered.graph.terms.items() if variable.name in term_names}
    if tape.list_inputs(outputs).max(initial=-1) >= theta_count or residual_terms.intersection(lowered.residual_terms):
        causes = ", ".join(sorted(set(lowered.external_variables.values())))
        raise UnsupportedModelError(
            f"The rows depend on the hyperparameters through {causes}, which workers cannot compute. "
            "Pass NumPy arrays, or write that part with other operations."
        )
    is_whole = len(chunks) == len(latent.row_pass.chunks) and not latent.row_pass.wide_designs
    row_pass = latent.row_pass if is_whole else RowPass(chunks, latent.row_pass.column_count)
    arrays = tape.program, tape.stored, latent.loading.entries, nodes, row_pass.indices
    summary = PartitionSummary(
        tape=tape,
        precision=precision,
        loading=latent.loading,
        parameter_nodes=nodes,
        pattern=(row_pass.indptr, row_pass.indices),
        row_count=sum(chunk.designs[0].row_count for chunk in chunks),
        pass_cost_ns=row_pass.pass_cost,
        promoted_nodes=find_promoted_nodes(chunks),
        has_several_predictors=any(len(chunk.designs) > 1 for chunk in chunks),
        is_log_concave=all(chunk.likelihood.is_log_concave for chunk in chunks),
        is_bounded_above=_are_potentials_bounded(lowered, chunks),
        byte_count=sum(
            design.dense.nbytes + 3 * design.entries.nbytes + 32 * design.row_count for design in row_pass.designs
        ),
        digest=hashlib.sha256(b"".join(array.tobytes() for array in arrays)).digest(),
    )
    return Partition(chunks, row_pass.column_count, ShardLayout(nodes[:0], nodes[:0]), summary)


def _are_potentials_bounded(lowered: LoweredModel, chunks: Sequence[Chunk]) -> bool:
    names = {potential.name for potential in lowered.graph.model.potentials}
    return all(
        chunk.likelihood.find_recession_constraints(perturb_initial_point(lowered).node_values).is_bounded_above
        for chunk in chunks
        if chunk.name in names and has_outcomes(chunk)
    )


def run_calls(partition: Partition, pickled_calls: bytes) -> list[Any]:
    """Return the result of each call. They come pickled, so that Dask does not search their arguments for keys."""
    digest, partition.layout, calls = pickle.loads(pickled_calls)
    if digest != partition.summary.digest:
        raise RuntimeError("A partition differs from its first computation. The data must not change during a call.")
    with limit_threads(1):
        return [function(partition, *arguments) for function, arguments in calls]


def sum_rows(shard: Shard, u: Floats, node_values: Floats, kind: WeightKind) -> tuple[float, Floats, Floats]:
    """Return the log likelihood, the score and, unless `kind` is NONE, the Gram matrix, in the shard's numbering."""
    u, node_values = u[shard.layout.columns[:-1]], node_values.take(shard.layout.nodes, mode="clip")
    if kind == WeightKind.NONE:
        return *shard.row_pass.compute_sums(u, node_values), np.zeros(0)
    log_likelihood, expansion = shard.row_pass.expand_with_value(u, node_values, kind)
    return log_likelihood, expansion.score, expansion.gram
