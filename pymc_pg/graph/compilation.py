"""Compile the functions of θ that the tape cannot express, so that compiled code can call them by address."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numba
import numpy as np
import pytensor.tensor as pt
from numba.core.compiler_lock import global_compiler_lock
from pymc.pytensorf import compile as compile_graph
from pymc.pytensorf import rewrite_pregrad
from pytensor.gradient import NullTypeGradError, grad
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.xtensor.basic import tensor_from_xtensor, xtensor_from_tensor
from pytensor.xtensor.type import XTensorType

from pymc_pg.graph.numeric import Evaluator
from pymc_pg.numerics.arrays import Floats, Ints
from pymc_pg.numerics.tape import FIRST_INPUT

DIFFERENCE_STEP = 1e-6  # relative, for Ops that have no gradient

_SPAN = (numba.types.CPointer(numba.float64), numba.int64)


class _GraphCopier(Evaluator):
    """Copies the part of a graph that depends on symbolic values in `known`. The rest is folded into constants."""

    def apply_node(self, node: Apply, inputs: list[Any]) -> list[Any]:
        if not any(isinstance(value, Variable) for value in inputs):
            return super().apply_node(node, inputs)
        return node.clone_with_new_inputs(list(map(_as_variable, node.inputs, inputs, strict=True)), False).outputs


def _as_variable(source: Variable, value: Any) -> Variable:
    """Return `value` as a variable like `source`. The alias of a variable with named dimensions may have none."""
    if not isinstance(value, Variable):
        return source.type.make_constant(value)
    if isinstance(value.type, XTensorType):
        value = tensor_from_xtensor(value)
    return xtensor_from_tensor(value, source.type.dims) if isinstance(source.type, XTensorType) else value


class ExternalGraph:
    """The graph of an `ExternalCall`, which PyTensor's numba backend compiles.

    `arguments` and `outputs` give the tape nodes of variables, which must be consecutive for each variable. The node
    `total_node` receives the sum of the elements of `summands`. `evaluator` supplies the aliases, and the values of
    the free variables that are not among `arguments`.
    """

    def __init__(
        self,
        evaluator: Evaluator,
        arguments: Mapping[Variable, Ints],
        outputs: Mapping[Variable, Ints],
        summands: Sequence[Variable],
        total_node: int,
    ) -> None:
        self.theta, self.argument_count = pt.dvector(), sum(nodes.size for nodes in arguments.values())
        symbols = {
            variable: _read_nodes(self.theta, nodes - FIRST_INPUT).astype(variable.type.dtype)
            for variable, nodes in arguments.items()
        }
        copier = _GraphCopier(evaluator.known | symbols, evaluator.aliases)

        def flatten_copy(variable: Variable) -> Variable:
            copy = _as_variable(variable, copier(variable))
            tensor = tensor_from_xtensor(copy) if isinstance(copy.type, XTensorType) else pt.as_tensor(copy)
            return tensor.astype("float64").ravel()

        total = pt.add(np.zeros(1), *(flatten_copy(summand).sum() for summand in summands))
        self.results = [*map(flatten_copy, outputs), total]
        self.result_nodes = [*(nodes.ravel() for nodes in outputs.values()), np.array([total_node])]

    def compile_forward(self) -> Any:
        return _wrap_forward(self._compile_results(), self.argument_count, np.concatenate(self.result_nodes))

    def compile_reverse(self) -> Any:
        adjoints, pairs = pt.dvector(), zip(self._rewritten_results, self.result_nodes, strict=True)
        total = pt.add(*((result * _read_nodes(adjoints, nodes)).sum() for result, nodes in pairs))
        try:
            gradient = grad(total, self.theta, disconnected_inputs="ignore")
        except NullTypeGradError, NotImplementedError:
            reverse = _build_differences(self._compile_results(), np.concatenate(self.result_nodes))
        else:
            reverse = _compile_vector_function([self.theta, adjoints], gradient)
        return _wrap_reverse(reverse, self.argument_count)

    @cached_property
    def _rewritten_results(self) -> list[Variable]:
        return rewrite_pregrad(rewrite_graph(self.results, include=("lower_xtensor",)))

    def _compile_results(self) -> Any:
        return _compile_vector_function([self.theta], pt.concatenate(self._rewritten_results))


class EntryPoint:
    """A C function that `compile_function` makes on first use in each process."""

    def __init__(self, compile_function: Callable[[], Any]) -> None:
        self.compile_function, self._cfunc = compile_function, None

    @property
    @global_compiler_lock
    def address(self) -> int:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Numba will use object mode|Cannot cache compiled|Code running in object")
            self._cfunc = cfunc = self._cfunc or self.compile_function()
        return cfunc.address

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.compile_function,)


def _read_nodes(vector: Variable, nodes: Ints) -> Variable:
    start = int(nodes.flat[0]) if nodes.size else 0
    return vector[start : start + nodes.size].reshape(nodes.shape)


def _compile_vector_function(inputs: list[Variable], output: Variable) -> Any:
    """Return a numba function of arrays, whose result is a tuple of one array."""
    return compile_graph(inputs, [output], mode="NUMBA", random_seed=False, on_unused_input="ignore").vm.jit_fn


def _build_differences(forward: Callable[..., Any], nodes: Ints) -> Any:
    """Return the reverse pass by forward differences. An inexact gradient slows NUTS, but does not bias it."""

    def compute_differences(theta: Floats, adjoints: Floats) -> tuple[Floats]:
        center, shifted, gradient = forward(theta)[0], theta.copy(), np.zeros(len(theta))
        for j in range(len(theta)):
            step = DIFFERENCE_STEP * max(1.0, abs(theta[j]))
            shifted[j] += step
            result = forward(shifted)[0]
            shifted[j] = theta[j]
            for k in range(len(nodes)):
                if adjoints[nodes[k]] != 0:
                    gradient[j] += adjoints[nodes[k]] * (result[k] - center[k]) / step
        return (gradient,)

    return numba.njit(compute_differences)


def _wrap_forward(forward: Any, argument_count: int, nodes: Ints) -> Any:
    """An exception, such as a failed assertion, makes the last node NaN, which rejects the proposal."""

    def write_results(value_pointer: Any, node_count: int) -> None:
        values = numba.carray(value_pointer, node_count)
        try:
            result = forward(values[FIRST_INPUT : FIRST_INPUT + argument_count])[0]
            for k in range(len(nodes)):
                values[nodes[k]] = result[k] if len(result) == len(nodes) else np.nan
        except Exception:  # numba can catch no narrower class
            values[nodes[-1]] = np.nan

    return numba.cfunc(numba.void(*_SPAN))(write_results)


def _wrap_reverse(reverse: Any, argument_count: int) -> Any:
    def add_gradient(value_pointer: Any, node_count: int, adjoint_pointer: Any, adjoint_count: int) -> None:
        values, adjoints = numba.carray(value_pointer, node_count), numba.carray(adjoint_pointer, adjoint_count)
        try:
            gradient = reverse(values[FIRST_INPUT : FIRST_INPUT + argument_count], adjoints)[0]
            for j in range(argument_count):
                adjoints[FIRST_INPUT + j] += gradient[j]
        except Exception:
            adjoints[FIRST_INPUT] = np.nan

    return numba.cfunc(numba.void(*_SPAN, *_SPAN))(add_gradient)
