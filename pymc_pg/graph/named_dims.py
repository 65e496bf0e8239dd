"""Express the graphs of `pymc.dims` in Ops on plain tensors, so that every rule and pattern applies to them."""

from collections.abc import Collection, Iterable
from functools import lru_cache

from pytensor.compile.ops import TypeCastingOp
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import toposort
from pytensor.xtensor.basic import TensorFromXTensor
from pytensor.xtensor.type import XTensorType

from pymc_pg.graph.numeric import InnerGraph, get_inner_graph, is_named_dims_op
from pymc_pg.graph.templates import Template


def find_tensor_equivalents(outputs: Iterable[Variable], blockers: Collection[Variable]) -> dict[Variable, Variable]:
    """For each result of an Op on named dimensions between `blockers` and `outputs`, an equal plain tensor."""
    tensors: dict[Variable, Variable] = {}

    def get_tensor(variable: Variable) -> Variable:
        if variable in tensors:
            return tensors[variable]
        return TensorFromXTensor()(variable) if isinstance(variable.type, XTensorType) else variable

    for node in toposort(outputs, blockers=blockers):
        if not is_named_dims_op(node.op):
            continue
        if isinstance(node.op, TypeCastingOp):
            tensors[node.outputs[0]] = get_tensor(node.inputs[0])
        elif (graph := get_inner_graph(node)) is not None:
            results = _get_template(graph).build_copy(list(map(get_tensor, node.inputs)))
            tensors.update(zip(node.outputs, results, strict=True))
    return tensors


@lru_cache(maxsize=1024)
def _get_template(graph: InnerGraph) -> Template:
    return Template.from_graph(graph.inputs, graph.outputs)
