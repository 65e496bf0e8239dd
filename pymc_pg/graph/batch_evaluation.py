"""Evaluate a PyTensor graph at many draws of its inputs, without compiling it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.ops import TypeCastingOp
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.replace import vectorize_graph
from pytensor.raise_op import CheckAndRaise
from pytensor.scan.op import Scan
from pytensor.sparse.type import SparseTensorType
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.shape import Shape
from pytensor.tensor.subtensor import AdvancedIncSubtensor, IncSubtensor, unflatten_index_variables

from pymc_pg.graph.numeric import Evaluator, InnerGraph, evaluate_outputs, get_inner_graph

MAX_BATCH_ELEMENTS = 2**21  # summed over the intermediate arrays of one batch


def evaluate_draws(
    outputs: Sequence[Variable], draws: Mapping[Variable, np.ndarray], aliases: Mapping[Variable, Variable]
) -> list[np.ndarray]:
    """Return the value of each output at each draw. Draws lie along the first axis of every array.

    The variables in `draws` may lie anywhere in the graph, and a key of `aliases` takes the value of its target.
    Raise NotImplementedError for a scan, a sparse matrix or a random number, and ValueError for an intermediate
    array whose shape differs between draws.
    """
    draw_count = len(next(iter(draws.values())))
    vectorized_nodes: dict[Any, InnerGraph] = {}
    first_batch = _BatchEvaluator({variable: array[:1] for variable, array in draws.items()}, aliases, vectorized_nodes)
    first_values = [first_batch(output) for output in outputs]

    varying = set(draws)
    for variable in first_batch.known:  # in topological order
        sources = [aliases[variable]] if variable in aliases else variable.owner.inputs if variable.owner else []
        if not varying.isdisjoint(sources):
            varying.add(variable)
    constants = {variable: value for variable, value in first_batch.known.items() if variable not in varying}
    element_count = sum(np.size(first_batch.known[variable]) for variable in varying.difference(draws))
    batch_size = max(1, MAX_BATCH_ELEMENTS // max(1, element_count))

    arrays = [
        np.empty((draw_count, *np.shape(value)[np.ndim(value) - output.type.ndim :]), output.type.dtype)
        for output, value in zip(outputs, first_values, strict=True)
    ]
    for start in range(0, draw_count, batch_size):
        rows = slice(start, start + batch_size)
        batch_draws = {variable: array[rows] for variable, array in draws.items()}
        batch = _BatchEvaluator(constants | batch_draws, aliases, vectorized_nodes)
        for array, output in zip(arrays, outputs, strict=True):
            array[rows] = batch(output)
    return arrays


class _BatchEvaluator(Evaluator):
    """A value is batched if it has one more axis than its variable. `vectorized_nodes` is a cache."""

    def __init__(
        self,
        known: Mapping[Variable, Any],
        aliases: Mapping[Variable, Variable],
        vectorized_nodes: dict[Any, InnerGraph],
    ) -> None:
        super().__init__(known, aliases)
        self.vectorized_nodes = vectorized_nodes

    def apply_node(self, node: Apply, inputs: list[Any]) -> list[Any]:
        types = [source.type for source in node.inputs]
        if isinstance(node.op, Scan) or any(isinstance(type_, SparseTensorType | RandomType) for type_ in types):
            raise NotImplementedError(f"{node.op} cannot be evaluated in batches.")
        is_batched = tuple(
            np.ndim(value) > getattr(type_, "ndim", 0) for type_, value in zip(types, inputs, strict=True)
        )
        if not any(is_batched):
            return super().apply_node(node, inputs)
        if isinstance(node.op, TypeCastingOp) or (isinstance(node.op, CheckAndRaise) and all(map(np.all, inputs[1:]))):
            return inputs[:1]
        if isinstance(node.op, Shape):  # PyTensor would batch it, and then loop over the Ops that read it
            return [np.array(inputs[0].shape[1:], np.int64)]
        if isinstance(node.op, IncSubtensor | AdvancedIncSubtensor) and not any(is_batched[2:]):
            return [_write_subtensor(node, inputs, is_batched)]

        if (graph := get_inner_graph(node)) is not None:
            inner = _BatchEvaluator(dict(zip(graph.inputs, inputs, strict=True)), {}, self.vectorized_nodes)
            return [inner(output) for output in graph.outputs]
        if (node, is_batched) not in self.vectorized_nodes:
            self.vectorized_nodes[node, is_batched] = _vectorize_node(node, is_batched)
        graph = self.vectorized_nodes[node, is_batched]
        return evaluate_outputs(graph.outputs, dict(zip(graph.inputs, inputs, strict=True)))


def _write_subtensor(node: Apply, inputs: Sequence[Any], is_batched: Sequence[bool]) -> np.ndarray:
    """Apply `x[indices].set(y)` or `.inc(y)`, for which PyTensor would loop over the batch.

    The batch axis is moved to the end, where it affects neither the indices nor the broadcasting of `y`.
    """
    x, y = (np.moveaxis(inputs[k], 0, -1) if is_batched[k] else np.expand_dims(inputs[k], -1) for k in (0, 1))
    x = np.array(np.broadcast_to(x, (*x.shape[:-1], max(x.shape[-1], y.shape[-1]))), order="C")
    indices = tuple(unflatten_index_variables(inputs[2:], node.op.idx_list))
    if node.op.set_instead_of_inc:
        x[indices] = y
    elif isinstance(node.op, IncSubtensor) or node.op.ignore_duplicates:
        x[indices] += y
    else:
        np.add.at(x, indices, y)
    return np.moveaxis(x, -1, 0)


def _vectorize_node(node: Apply, is_batched: Sequence[bool]) -> InnerGraph:
    """Build the equivalent of `node` for inputs that have a leading batch axis where `is_batched` is set."""
    replacements = {
        source: pt.tensor(dtype=source.type.dtype, shape=(None, *source.type.shape)) if has_batch_axis else source
        for source, has_batch_axis in zip(node.inputs, is_batched, strict=True)
    }
    return InnerGraph([replacements[source] for source in node.inputs], vectorize_graph(node.outputs, replacements))
