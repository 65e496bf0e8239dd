"""Write the tape: scalar operations on θ, each recorded once."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import chain
from typing import Any

import numpy as np
from scipy import sparse

from pymc_pg.graph.ranges import NodeRanges
from pymc_pg.numerics.arrays import Floats, Ints, as_unsigned
from pymc_pg.numerics.tape import ONE, Operation, Tape

ZERO = 1
MAX_NODES_PER_OPERATION = 60_000  # nodes from one array operation; beyond that, PyTensor's own code is faster
MAX_FACTORIZED_ORDER = 64  # a larger square matrix of distinct nodes is left to PyTensor, with its factorization
MAX_NODES = 1_500_000
MAX_EXPANSIONS = 32  # of a product into its factors


class TapeFullError(Exception):
    """The operation has too many distinct elements for a scalar tape."""


@dataclass(frozen=True)
class NodeArray:
    """A tensor that depends on θ alone, as the tape node of each element."""

    ids: Ints

    @property
    def shape(self) -> tuple[int, ...]:
        return self.ids.shape


class TapeBuilder:
    """Equal expressions get the same node, so that comparing nodes can prove two values equal."""

    def __init__(self) -> None:
        self._constants = {1.0: ONE, 0.0: ZERO}
        self._stored = {ONE: 1.0, ZERO: 0.0}
        self._nodes: dict[tuple[int, int, int, int], int] = {}
        self._instructions: dict[int, tuple[int, int, int, int]] = {}
        self._inputs: list[int] = []
        self._ranges = NodeRanges()
        for node, value in self._stored.items():
            self._ranges.add_constant(node, value)
        self.sources: list[frozenset[int]] = [frozenset(), frozenset()]  # for each node, its inputs

    def add_inputs(self, shape: tuple[int, ...], is_finite: bool = True, is_discrete: bool = False) -> Ints:
        """New inputs. Unless `is_finite`, their values may be infinite or NaN."""
        size, first = int(np.prod(shape)), len(self.sources)
        self.sources += [frozenset([len(self._inputs) + k]) for k in range(size)]
        self._inputs += range(first, first + size)
        self._ranges.add_inputs(range(first, first + size), is_finite, is_discrete)
        return np.arange(first, first + size).reshape(shape)

    def add_constant(self, value: float) -> int:
        if (node := self._constants.get(value)) is None:
            node = self._constants[value] = len(self.sources)
            self._stored[node] = value
            self.sources.append(frozenset())
            self._ranges.add_constant(node, value)
        return node

    def add_constants(self, values: Any) -> Ints:
        return self.map_distinct(self.add_constant, np.asarray(values, np.float64))

    def add_nodes(self, operation: Operation, *arguments: Any) -> Ints:
        """An operation on arrays of nodes, with broadcasting."""
        if operation == Operation.MULTIPLY and np.size(arguments[0]) > 64 and np.all(arguments[0] == ONE):
            return np.broadcast_arrays(*arguments)[1]
        return self.map_distinct(lambda *nodes: self.add_node(operation, *nodes), *arguments)

    def map_distinct(self, function: Callable[..., int], *arguments: Any) -> Ints:
        """Call `function` for each distinct combination of the arguments' elements."""
        if all(np.size(argument) == 1 for argument in arguments):
            node = function(*(np.asarray(argument).item() for argument in arguments))
            return np.full((1,) * max(map(np.ndim, arguments)), node)
        arrays = np.broadcast_arrays(*arguments)
        flat, inverse = [array.ravel() for array in arrays], slice(None)
        if len(flat[0]) > 64:
            keys = np.zeros(len(flat[0]), np.int64)
            for array in flat:
                distinct, codes = np.unique(array, return_inverse=True)
                _, representatives, keys = np.unique(
                    keys * len(distinct) + codes, return_index=True, return_inverse=True
                )
            flat, inverse = [array[representatives] for array in flat], keys  # type: ignore[assignment]
        self.require_capacity(len(flat[0]), arrays[0].shape)
        nodes = np.array(list(map(function, *(array.tolist() for array in flat), strict=False)), np.int64)
        return nodes[inverse].reshape(arrays[0].shape)

    def require_capacity(self, node_count: int, shape: tuple[int, ...]) -> None:
        """Raise if an array of the given `shape` would need too many new nodes."""
        max_count = MAX_NODES_PER_OPERATION
        if len(shape) > 1 and shape[-1] == shape[-2] > MAX_FACTORIZED_ORDER:  # a kernel, unless θ itself is that large
            max_count = min(max_count, shape[-1] * MAX_FACTORIZED_ORDER // 2 + 4 * len(self._inputs))
        if node_count > max_count or len(self.sources) > MAX_NODES:
            raise TapeFullError

    def add_node(self, operation: Operation, a: int, b: int = ONE, c: int = ONE) -> int:
        """One scalar operation."""
        if operation == Operation.MULTIPLY and a > b:
            a, b = b, a
        instruction = (operation, a, b, c)
        if (node := self._nodes.get(instruction)) is None:
            if (node := self._simplify_instruction(*instruction)) is None:
                node = self._record_instruction(instruction)
            self._nodes[instruction] = node
        return node

    def _record_instruction(self, instruction: tuple[int, int, int, int]) -> int:
        node, (_, a, b, c) = len(self.sources), instruction
        self._instructions[node] = instruction
        sources = self.sources[a]
        for other in (self.sources[b], self.sources[c]):
            if not other <= sources:
                sources = other | sources
        self.sources.append(sources)
        self._ranges.add_instruction(node, instruction)
        return node

    def _simplify_instruction(self, operation: Operation, a: int, b: int, c: int) -> int | None:
        """Exact identities. They remove the checks that scales are positive, and the worst rounding errors."""
        inner, argument, *_ = self._instructions.get(a, (None, ONE))
        match operation:
            case Operation.MULTIPLY if a in (ONE, ZERO):
                return b if a == ONE else ZERO
            case Operation.MULTIPLY if self._is_mask(a) or self._is_mask(b):  # a zero mask must hide NaN
                mask, other = (a, b) if self._is_mask(a) else (b, a)
                _, condition, *branches = self._instructions[mask]
                return self.add_node(
                    Operation.SWITCH, condition, *(other if element == ONE else ZERO for element in branches)
                )
            case Operation.DIVIDE if b == ONE:
                return a
            case Operation.ADD_PRODUCT if ZERO in (a, b, c):
                return self.add_node(Operation.MULTIPLY, b, c) if a == ZERO else a
            case Operation.ADD_PRODUCT if a == ONE and self._stored.get(c) == -1 and self._is_sigmoid(b):
                return self.add_node(Operation.SIGMOID, self.add_negation(self._instructions[b][1]))
            case Operation.POWER if self._stored.get(b) == 2:
                return self.add_node(Operation.MULTIPLY, a, a)
            case Operation.SQRT if a == ONE:
                return ONE
            case Operation.SQRT if (
                inner == Operation.MULTIPLY and a in self._ranges.positive and self._instructions[a][2] == argument
            ):
                return argument
            case Operation.POWER | Operation.SQRT if self._has_exponential_factor(a):
                exponent = self.add_constant(0.5) if operation == Operation.SQRT else b
                return self.add_node(
                    Operation.EXP, self.add_node(Operation.MULTIPLY, exponent, self.add_node(Operation.LOG, a))
                )
            case Operation.SWITCH if a in self._stored or b == c:
                return c if a == ZERO else b
            case Operation.LESS | Operation.LESS_EQUAL | Operation.EQUAL:
                return self._fold_comparison(operation, a, b)
            case Operation.ABS if a in self._ranges.positive:
                return a
            case Operation.LOG if a == ONE:
                return ZERO
            case Operation.LOG if inner == Operation.EXP:
                return argument
            case Operation.LOG if self._has_exponential_factor(a):
                powers = self.get_powers(a).items()
                return self.sum_of_products(
                    [(self.add_node(Operation.LOG, base), self.add_constant(k)) for base, k in powers]
                )
            case Operation.LOG if inner == Operation.SIGMOID:
                return self.add_negation(self.add_node(Operation.SOFTPLUS, self.add_negation(argument)))
            case Operation.LOG1P if inner == Operation.MULTIPLY:
                for sign, other in (self._instructions[a][1:3], self._instructions[a][2:0:-1]):
                    if self._stored.get(sign) == -1 and self._is_sigmoid(other):
                        return self.add_negation(self.add_node(Operation.SOFTPLUS, self._instructions[other][1]))
        return None

    def get_powers(self, node: int) -> dict[int, float]:
        """Nodes and exponents such that `node` = Π base ** exponent. Only positive bases are divided by or rooted."""
        powers: defaultdict[int, float] = defaultdict(float)
        pending, expansion_count = [(node, 1.0)], 0
        while pending:
            base, exponent = pending.pop()
            operation, a, b, _ = self._instructions.get(base, (None, ONE, ONE, ONE))
            expansion_count += 1
            match operation if expansion_count <= MAX_EXPANSIONS else None:
                case Operation.MULTIPLY:
                    pending += [(a, exponent), (b, exponent)]
                case Operation.DIVIDE if b in self._ranges.positive:
                    pending += [(a, exponent), (b, -exponent)]
                case Operation.SQRT if a in self._ranges.positive:
                    pending.append((a, exponent / 2))
                case Operation.POWER if a in self._ranges.positive and b in self._stored:
                    pending.append((a, exponent * self._stored[b]))
                case _ if base != ONE:
                    powers[base] += exponent
        return dict(powers)

    def _has_exponential_factor(self, node: int) -> bool:
        """Whether `node` is a positive product that can underflow or overflow where its logarithm is moderate."""
        bases = self.get_powers(node) if node in self._ranges.positive else {}
        return self._ranges.positive.issuperset(bases) and any(
            base in self._instructions and self._instructions[base][0] == Operation.EXP for base in bases
        )

    def _is_mask(self, node: int) -> bool:
        operation, _, *branches = self._instructions.get(node, (None, ONE))
        return operation == Operation.SWITCH and set(branches) == {ONE, ZERO}

    def _is_sigmoid(self, node: int) -> bool:
        return node in self._instructions and self._instructions[node][0] == Operation.SIGMOID

    def _fold_comparison(self, operation: Operation, a: int, b: int) -> int | None:
        left, right = self._stored.get(a), self._stored.get(b)
        if left is None and a in self._ranges.positive and right is not None and right <= 0:
            left = np.inf
        if right is None and b in self._ranges.positive and left is not None and left <= 0:
            right = np.inf
        if left is None or right is None:
            return None
        holds = (left < right and operation != Operation.EQUAL) or (left == right and operation != Operation.LESS)
        if holds and not self._ranges.possibly_non_finite.isdisjoint({a, b} - self._stored.keys()):
            varying = a if b in self._stored else b
            return self.add_node(Operation.EQUAL, varying, varying)  # a node that is proved positive can still be NaN
        return ONE if holds else ZERO

    def add_extremum(self, a: int, b: int, is_maximum: bool = True) -> int:
        """The maximum or the minimum, which is NaN if either argument is."""
        is_second = self.add_node(Operation.LESS, *((a, b) if is_maximum else (b, a)))
        result = self.add_node(Operation.SWITCH, is_second, b, a)
        if is_maximum and not self._ranges.positive.isdisjoint((a, b)):
            self._ranges.positive.add(result)
        if b not in self._ranges.possibly_non_finite:
            return result
        return self.add_node(Operation.SWITCH, self.add_node(Operation.EQUAL, b, b), result, b)

    def add_negation(self, node: int) -> int:
        return self.add_node(Operation.MULTIPLY, node, self.add_constant(-1.0))

    def sum_of_products(self, pairs: Sequence[tuple[int, int]]) -> int:
        """Long sums are halved: the partial sums of a chain would have quadratically many `sources`."""
        if (half := len(pairs) // 2) > 8:
            return self.add_node(Operation.ADD_PRODUCT, *map(self.sum_of_products, (pairs[:half], pairs[half:])))
        return reduce(lambda total, pair: self.add_node(Operation.ADD_PRODUCT, total, *pair), pairs, ZERO)

    def are_positive(self, nodes: Ints) -> bool:
        """Whether the nodes are proved to be positive, whatever θ is."""
        return self._ranges.positive.issuperset(np.unique(nodes).tolist())

    def are_probabilities(self, nodes: Ints) -> bool:
        """Whether the nodes are proved to lie between 0 and 1, whatever θ is."""
        return all(map(self._is_sigmoid, np.unique(nodes).tolist()))

    def are_finite(self, nodes: Ints) -> bool:
        """Whether the nodes are proved to be finite, whatever θ is."""
        return self._ranges.possibly_non_finite.isdisjoint(np.unique(nodes).tolist())

    def can_be_infinite(self, nodes: Ints) -> bool:
        """Whether some node may be infinite with positive probability, as the logarithm of an indicator is."""
        return not self._ranges.piecewise_infinite.isdisjoint(nodes.tolist())

    def get_constants(self, nodes: Ints) -> Floats | None:
        """Return the values of `nodes`, or None unless they are all constants."""
        if int(nodes.flat[0]) not in self._stored:
            return None
        distinct, index = np.unique(nodes, return_inverse=True)
        values = [self._stored.get(node) for node in distinct.tolist()]
        return None if None in values else np.array(values)[index]

    def build_tape(self, outputs: Ints) -> Tape:
        """The tape, without the operations that `outputs` do not need. Nodes keep their indices."""
        needed, instructions = set(np.unique(outputs).tolist()), []
        for node, instruction in reversed(self._instructions.items()):
            if node in needed:
                needed.update(instruction[1:])
                instructions.append((node, *instruction))
        stored = np.zeros(len(self.sources))
        stored[list(self._stored)] = list(self._stored.values())
        sources = [element if node in needed else () for node, element in enumerate(self.sources)]
        indptr = np.cumsum([0, *map(len, sources)])
        indices = np.fromiter(chain.from_iterable(sources), np.int64)
        dependence = sparse.csr_array((np.ones(len(indices)), indices, indptr), (len(stored), len(self._inputs)))
        return Tape(
            as_unsigned(instructions[::-1]).reshape(-1, 5), stored, np.array(self._inputs, np.int64), dependence
        )
