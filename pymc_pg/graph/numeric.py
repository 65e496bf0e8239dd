"""Evaluate a graph without compiling it. On small models, compiling would take longer than sampling."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache, reduce
from typing import Any, NamedTuple

import numpy as np
import pytensor.scalar as ps
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.ops import TypeCastingOp
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.conditional.op import IfElse
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.op import Op
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import applys_between, graph_inputs
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.math import Dot
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.type import TensorType
from pytensor.tensor.type_other import SliceType
from pytensor.tensor.utils import import_func_from_string
from pytensor.xtensor.basic import xtensor_from_tensor
from pytensor.xtensor.type import XTensorType

# PyTensor's Python implementation of these loops over the elements. They take inputs of any dtype.
_ARRAY_FUNCTIONS: dict[type, Callable[..., Any]] = {
    ps.Cast: lambda value: value,
    ps.Identity: lambda value: value,
    ps.Second: lambda like, value: np.broadcast_arrays(like, value)[1],
    ps.Clip: lambda value, lower, upper: np.where(value < lower, lower, np.where(value > upper, upper, value)),
    ps.Switch: np.where,
}
_NAMED_DIMS_PACKAGE = "pytensor.xtensor"
_VARIADIC_FUNCTIONS = {ps.Add: np.add, ps.Mul: np.multiply}


def evaluate_outputs(outputs: Sequence[Variable], known: Mapping[Variable, Any]) -> list[Any]:
    """Compute `outputs`, given the values of the variables in `known`, which may lie anywhere in the graph."""
    evaluator = Evaluator(known)
    return [evaluator(output) for output in outputs]


class Evaluator:
    """Computes variables on demand, and remembers them. An alias stands for another variable."""

    def __init__(self, known: Mapping[Variable, Any], aliases: Mapping[Variable, Variable] | None = None) -> None:
        self.known = dict(known)
        self.aliases = aliases or {}

    def __call__(self, output: Variable) -> Any:
        """The value of `output`. This does not recurse, because a graph can be thousands of nodes deep."""
        known, aliases = self.known, self.aliases
        if output in known:
            return known[output]
        stack = [output]
        with np.errstate(all="ignore"):
            while stack:
                variable = stack.pop()
                if variable in known:
                    continue
                alias, node = aliases.get(variable), variable.owner
                if alias is None and node is None:
                    known[variable] = get_stored_value(variable)
                    continue
                sources = _get_needed_inputs(node, known) if alias is None else [alias]
                if pending := [source for source in sources if source not in known]:
                    stack += [variable, *pending]
                elif alias is not None:
                    known[variable] = known[alias]
                else:
                    results = self.apply_node(node, [known[source] for source in sources])
                    for sibling, result in zip(node.outputs, results, strict=True):
                        if sibling not in aliases:
                            known.setdefault(sibling, result)
        return known[output]

    def apply_node(self, node: Apply, inputs: list[Any]) -> list[Any]:
        """The outputs of one node. As in PyMC's compiled functions, invalid parameters give a density of zero."""
        if getattr(node.op, "can_be_replaced_by_ninf", False) and not all(check.all() for check in inputs[1:]):
            return [np.full(np.shape(inputs[0]), -np.inf)]
        return _get_runner(node.op.__class__)(node, inputs)


def _get_needed_inputs(node: Apply, known: Mapping[Variable, Any]) -> list[Variable]:
    """`IfElse` is lazy: given a concrete condition, the chosen branch stands in for the other, which may be invalid."""
    if type(node.op) is not IfElse:
        return node.inputs
    condition, *branches = node.inputs
    if condition not in known:
        return [condition]
    if not isinstance(known[condition], np.ndarray | np.generic):
        return node.inputs
    chosen = branches[: len(node.outputs)] if known[condition] else branches[len(node.outputs) :]
    return [condition, *chosen, *chosen]


def get_stored_value(variable: Variable) -> Any:
    """The value of a constant or of `pm.Data`."""
    if isinstance(variable, Constant):
        return variable.data
    if isinstance(variable, SharedVariable):
        return variable.get_value(borrow=True)
    raise ValueError(f"No value was given for {variable}.")


def perform_node(node: Apply, inputs: Sequence[Any]) -> list[Any]:
    """Run one node on arrays, by its Python implementation."""
    with np.errstate(all="ignore"):
        return _get_runner(node.op.__class__)(node, inputs)


@cache
def _get_runner(kind: type) -> Callable[[Apply, Sequence[Any]], list[Any]]:
    runners = {
        Elemwise: _run_elementwise,
        DimShuffle: _run_dimshuffle,
        CAReduce: _run_reduction,
        IfElse: _run_branch,
        Blockwise: _run_batched,
        OpFromGraph: _run_inner_graph,
    }
    default = _run_inner_graph if kind.__module__.startswith(_NAMED_DIMS_PACKAGE) else _run_own_implementation
    return next((runner for base, runner in runners.items() if issubclass(kind, base)), default)


def _run_inner_graph(node: Apply, inputs: Sequence[Any]) -> list[Any]:
    if (graph := get_inner_graph(node)) is not None:
        return evaluate_outputs(graph.outputs, dict(zip(graph.inputs, inputs, strict=True)))
    return _run_own_implementation(node, inputs)


def _run_own_implementation(node: Apply, inputs: Sequence[Any]) -> list[Any]:
    storage: list[list[Any]] = [[None] for _ in node.outputs]
    node.op.perform(node, list(inputs), storage)
    return [cell[0] for cell in storage]


def _run_elementwise(node: Apply, inputs: Sequence[Any]) -> list[Any]:
    kind, dtype = node.op.scalar_op.__class__, node.outputs[0].type.dtype
    if kind in _ARRAY_FUNCTIONS:
        return [np.asarray(_ARRAY_FUNCTIONS[kind](*inputs), dtype)]
    if dtype[0] == "f":  # NumPy's reciprocal of the integer 2 is 0
        inputs = [array if array.dtype.kind == "f" else array.astype(dtype) for array in map(np.asarray, inputs)]
    if kind in _VARIADIC_FUNCTIONS:
        first = np.asarray(inputs[0], dtype) if len(inputs) > 2 else inputs[0]
        return [np.asarray(reduce(_VARIADIC_FUNCTIONS[kind], inputs[1:], first), dtype)]
    if (function := _find_array_function(kind, len(inputs))) is None:
        # `Elemwise.perform` leaves closures on the node, and the user's model would no longer pickle.
        return _run_own_implementation(Apply(node.op, node.inputs, [output.type() for output in node.outputs]), inputs)
    result = np.asarray(function(*inputs), dtype)
    for source, array in zip(node.inputs, inputs, strict=True):
        if array.shape != result.shape and any(
            static != 1 and length != expected
            for static, length, expected in zip(source.type.shape, array.shape, result.shape, strict=True)
        ):
            raise ValueError(f"the shapes {', '.join(str(array.shape) for array in inputs)} do not broadcast")
    return [result]


@cache
def _find_array_function(kind: type, input_count: int) -> Callable[..., Any] | None:
    """The NumPy or SciPy function that PyTensor names for a scalar Op with one output."""
    if kind is ps.Softplus:
        return lambda value: np.logaddexp(0, value)
    name, *arity = getattr(kind, "nfunc_spec", None) or (None,)
    return import_func_from_string(name) if arity == [input_count, 1] else None


def _run_dimshuffle(node: Apply, inputs: Sequence[Any]) -> list[Any]:
    array, op = np.asarray(inputs[0]), node.op
    shape = [1 if axis == "x" else array.shape[axis] for axis in op.new_order]
    return [array.transpose([*op.shuffle, *op.drop]).reshape(shape)]


def _run_reduction(node: Apply, inputs: Sequence[Any]) -> list[Any]:
    if node.inputs[0].type.ndim == 0:  # PyMC's CAR sums a scalar over an axis
        return [np.asarray(inputs[0], node.outputs[0].dtype)]
    return _run_own_implementation(node, inputs)


def _run_branch(node: Apply, inputs: Sequence[Any]) -> list[Any]:
    return list(inputs[1 : 1 + len(node.outputs)] if inputs[0] else inputs[1 + len(node.outputs) :])


class InnerGraph(NamedTuple):
    """What a node computes, in terms of simpler Ops."""

    inputs: Sequence[Variable]
    outputs: Sequence[Variable]


def is_named_dims_op(op: Op) -> bool:
    """Whether `op` works by dimension name. Some such Ops have the class name of an Op on plain tensors."""
    return type(op).__module__.startswith(_NAMED_DIMS_PACKAGE)


def get_inner_graph(node: Apply) -> InnerGraph | None:
    """The definition of an `OpFromGraph`, or of an Op on named dimensions in terms of plain tensors."""
    op = node.op
    if isinstance(op, OpFromGraph):
        return InnerGraph(op.inner_inputs, op.inner_outputs)
    if not is_named_dims_op(op):
        return None
    slices = [source for source in node.inputs if isinstance(source.type, SliceType)]
    if not all(map(_has_stored_value, graph_inputs(slices))):
        return None
    return _lower_named_dims(op, tuple(source if source in slices else source.type for source in node.inputs))


def _has_stored_value(variable: Variable) -> bool:
    return isinstance(variable, Constant | SharedVariable) and not isinstance(variable.type, RandomType)


@lru_cache(maxsize=1024)
def _lower_named_dims(op: Op, descriptions: tuple[Any, ...]) -> InnerGraph | None:
    """Each of `descriptions` is the type of an input, or a slice itself, whose graph the lowering inspects."""
    inputs, arguments = [], []
    for description in descriptions:
        if isinstance(description, XTensorType):
            inputs.append(TensorType(description.dtype, description.shape)())
            arguments.append(xtensor_from_tensor(inputs[-1], description.dims))
        elif isinstance(description, Variable):
            inputs.append(description.type())
            arguments.append(description)
        else:
            inputs.append(description())
            arguments.append(inputs[-1])
    if isinstance(op, TypeCastingOp):
        return InnerGraph(tuple(inputs), tuple(inputs[:1]))
    outputs = [getattr(output, "values", output) for output in op.make_node(*arguments).outputs]
    lowered = rewrite_graph(outputs, include=("lower_xtensor",))
    if any(node.op == op for node in applys_between(inputs, lowered)):
        return None
    return InnerGraph(tuple(inputs), tuple(lowered))


def _build_core_node(node: Apply) -> Apply:
    """The node that a `Blockwise` node applies to each batch element."""
    batch_ndim = node.op.batch_ndim(node)
    inputs = [source.type.clone(shape=source.type.shape[batch_ndim:])() for source in node.inputs]
    return node.op.core_op.make_node(*inputs)


def _run_batched(node: Apply, inputs: Sequence[Any]) -> list[Any]:
    """`Blockwise.perform` can start a C compiler."""
    if isinstance(node.op.core_op, Dot):
        return [np.matmul(*inputs)]
    core = _build_core_node(node)

    def perform_core(*arrays: Any) -> Any:
        results = perform_node(core, [np.asarray(array) for array in arrays])
        return results[0] if len(results) == 1 else tuple(results)

    dtypes = [output.dtype for output in node.outputs]
    results = np.vectorize(perform_core, signature=node.op.signature, otypes=dtypes)(*inputs)
    return list(results) if isinstance(results, tuple) else [results]
