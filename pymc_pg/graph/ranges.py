"""What is proved about the values of each node of the tape, whatever θ is."""

import math

from pymc_pg.numerics.tape import ONE, Operation

# The arguments, counted from 1, that make the result positive if they all are.
_POSITIVE_IF: dict[int, tuple[int, ...]] = {
    Operation.EXP: (),
    Operation.SIGMOID: (),
    Operation.SOFTPLUS: (),
    Operation.SQRT: (1,),
    Operation.LOG1P: (1,),
    Operation.POWER: (1,),
    Operation.MULTIPLY: (1, 2),
    Operation.DIVIDE: (1, 2),
    Operation.SWITCH: (2, 3),
    Operation.ADD_PRODUCT: (1, 2, 3),
}
# The argument that must be positive for the result to be finite. The other operations are finite everywhere.
_FINITE_IF_POSITIVE: dict[int, int] = {
    Operation.DIVIDE: 2,
    Operation.LOG: 1,
    Operation.LOG1P: 1,
    Operation.SQRT: 1,
    Operation.POWER: 1,
    Operation.LOG_GAMMA: 1,
    Operation.LOG_RISING: 1,
}
_COMPARISONS = {Operation.LESS, Operation.LESS_EQUAL, Operation.EQUAL}
_STEP_OPERATIONS = {*_COMPARISONS, Operation.FLOOR}
_ZERO_AT_INFINITY = {Operation.EXP, Operation.SIGMOID, Operation.SOFTPLUS, Operation.POWER, Operation.DIVIDE}


class NodeRanges:
    """Sets of nodes, by their properties in exact arithmetic."""

    def __init__(self) -> None:
        self.positive: set[int] = set()  # unless they are NaN
        self.possibly_non_finite: set[int] = set()
        self.piecewise_infinite: set[int] = set()  # they, or an operand, may be infinite on a part of the space
        self._piecewise: set[int] = set()  # they may take one value, such as 0, with positive probability
        self._constants: set[int] = set()
        self._from_infinity: set[int] = set()  # infinite constants, and their descendants

    def add_inputs(self, nodes: range, is_finite: bool, is_discrete: bool) -> None:
        if not is_finite:
            self.possibly_non_finite.update(nodes)
        if is_discrete:
            self._piecewise.update(nodes)

    def add_constant(self, node: int, value: float) -> None:
        self._constants.add(node)
        if value > 0:
            self.positive.add(node)
        if not math.isfinite(value):
            self.possibly_non_finite.add(node)
        if math.isinf(value):
            self._from_infinity.add(node)

    def add_instruction(self, node: int, instruction: tuple[int, int, int, int]) -> None:
        """Infer the properties of `node` from those of the arguments of its operation."""
        operation, arguments = instruction[0], instruction[1:]
        critical = instruction[_FINITE_IF_POSITIVE[operation]] if operation in _FINITE_IF_POSITIVE else ONE
        is_singular, is_switch = critical not in self.positive, operation == Operation.SWITCH
        if is_singular or not self.possibly_non_finite.isdisjoint(arguments):
            self.possibly_non_finite.add(node)
        # A comparison is finite whatever it compares, and the condition of a switch does not reach its result.
        operands = () if operation in _COMPARISONS else arguments[is_switch:]
        has_constant_branch = is_switch and not self._constants.isdisjoint(operands)
        if operation in _STEP_OPERATIONS or has_constant_branch or not self._piecewise.isdisjoint(operands):
            self._piecewise.add(node)
        if has_infinite_operand := not self._from_infinity.isdisjoint(operands):
            self._from_infinity.add(node)
        has_pole = is_singular and critical in self._piecewise and operation != Operation.SQRT
        if has_pole or (is_switch and has_infinite_operand) or not self.piecewise_infinite.isdisjoint(operands):
            self.piecewise_infinite.add(node)
            if operation in _ZERO_AT_INFINITY:
                return
        if operation in _POSITIVE_IF and self.positive.issuperset(instruction[k] for k in _POSITIVE_IF[operation]):
            self.positive.add(node)
