"""Complete the latent model with what only PyTensor can compute, so that its density is the model's whole density."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from pytensor.graph.basic import Variable
from scipy import sparse

from pymc_pg.frontend.lowered_model import LoweredModel
from pymc_pg.graph.compilation import EntryPoint, ExternalGraph
from pymc_pg.graph.numeric import Evaluator
from pymc_pg.linalg.parametric import ParametricCsr
from pymc_pg.numerics.arrays import Bools
from pymc_pg.numerics.tape import ExternalCall, Tape
from pymc_pg.runtime import cost_model

OP_NS, ELEMENT_NS = 30.0, 1.0  # of PyTensor's compiled code: for each Op, and for each element of its result


def link_external_call(lowered: LoweredModel) -> LoweredModel:
    """Return an equal model with no `external_inputs` or `residual_terms`. Its tape's inputs are θ alone."""
    if not (lowered.external_inputs or lowered.residual_terms):
        return lowered
    latent, graph, tape = lowered.latent, lowered.graph, lowered.latent.tape
    theta_count, total_node = sum(len(parameter.inputs) for parameter in lowered.parameters), len(tape.stored)
    evaluator = graph.build_evaluator(graph.initial_point)
    arguments = {parameter.value: parameter.nodes for parameter in lowered.parameters}
    external = ExternalGraph(evaluator, arguments, lowered.external_inputs, lowered.residual_terms, total_node)

    # Each external variable stands for all the elements of θ that it reads.
    sources = [*([variable] for variable in lowered.external_inputs), lowered.residual_terms]
    is_read = np.array([_mark_read_inputs(lowered, variables) for variables in sources])
    owners = np.repeat(np.arange(len(sources) - 1), [nodes.size for nodes in lowered.external_inputs.values()])
    dependence = tape.dependence[:, :theta_count] + tape.dependence[:, theta_count:] @ sparse.csr_array(is_read)[owners]
    linked_tape = Tape(
        tape.program,
        np.append(tape.stored, 0.0),
        tape.inputs[:theta_count],
        sparse.vstack([dependence, sparse.csr_array(is_read[-1:])], "csr", float),
        ExternalCall(
            EntryPoint(external.compile_forward),
            EntryPoint(external.compile_reverse),
            is_read.any(axis=0),
            _estimate_cost_ns(lowered, evaluator),
        ),
    )
    matrix, corner = latent.precision, latent.size
    parts = (matrix.rows, matrix.columns, matrix.nodes, matrix.entries["weight"])
    precision = ParametricCsr.from_entries(
        corner + 1, *map(np.append, parts, (corner, corner, total_node, -2.0), strict=True)
    )
    return replace(
        lowered,
        latent=replace(latent, tape=linked_tape, precision=precision),
        external_inputs={},
        residual_terms=[],
        plain=lowered.plain or lowered,
    )


def _mark_read_inputs(lowered: LoweredModel, variables: Sequence[Variable]) -> Bools:
    """For each element of θ, whether `variables` depend on its free variable."""
    ancestors = set(lowered.graph.list_free_ancestors(variables))
    flags = [parameter.rv in ancestors for parameter in lowered.parameters]
    return np.repeat(np.array(flags, bool), [len(parameter.inputs) for parameter in lowered.parameters])


def _estimate_cost_ns(lowered: LoweredModel, evaluator: Evaluator) -> float:
    """The time of one forward call, from the sizes of the intermediate arrays."""
    total = 0.0
    for variable in lowered.graph.list_ancestors([*lowered.external_inputs, *lowered.residual_terms]):
        if variable.owner is not None and variable not in evaluator.aliases:
            shape = np.shape(evaluator(variable))
            total += OP_NS + ELEMENT_NS * np.prod(shape)
            if type(getattr(variable.owner.op, "core_op", variable.owner.op)).__module__.count(".linalg.") and shape:
                total += cost_model.DENSE_PRODUCT_NS * np.prod(shape) * shape[-1] / 3
    return float(total)
