"""Any density that is a sum over rows of a function of a few affine predictors, as a row program."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any, Self

import numpy as np

from pymc_pg.graph.rowwise.expression import Expression, Factor, Monomial
from pymc_pg.graph.rowwise.piecewise import expand_normal_interval
from pymc_pg.graph.values import NoRuleError
from pymc_pg.likelihoods.row_sum import (
    RowSum,
    find_multiplier,
    list_leaves,
    list_parameter_leaves,
    split_affine,
    split_offset,
)
from pymc_pg.numerics.arrays import Floats, Ints
from pymc_pg.numerics.row_operations import RowOperation
from pymc_pg.rows.likelihood import Likelihood, PerRow, RecessionConstraints, constrain_signs
from pymc_pg.rows.program import compute_workspace_size, evaluate_program_rows
from pymc_pg.rows.tile import WeightKind

MAX_PREDICTOR_COUNT = 24
MAX_INSTRUCTION_COUNT = 2000
PROBE_START = 0.3  # the value of the predictors that are not probed
PROBE_DISTANCES = (10.0, 100.0, 1e6)
MIN_TAIL_DECREASE = 0.7  # just over log 2
MAX_TAIL_INCREASE = 0.01
SCAN_OFFSETS = np.r_[0, np.geomspace(0.1, 200, 127)]
MIN_DIP, MAX_PEAK_LOSS = 0.3, 5.0  # in log density

type Instruction = tuple[int, int, int, int, float, float]  # the operation, three registers and two constants

_STEP_FUNCTIONS = (RowOperation.LESS, RowOperation.LESS_EQUAL, RowOperation.EQUAL, RowOperation.FLOOR)


@dataclass(frozen=True)
class GeneralLikelihood(Likelihood):
    """f = multiplicity × the last register of a row program, whose parameter 1 + k is `parameters[k]`."""

    multiplicity: PerRow
    parameters: tuple[PerRow, ...]
    words: tuple[int, ...]  # the encoded program
    instruction_count: int
    predictor_count: int

    evaluate_rows = evaluate_program_rows
    is_log_concave = False
    writes_row_values = True
    additive_fields = ("multiplicity",)
    route = "general, Gaussian surrogate"

    @cached_property
    def program(self) -> Ints:  # type: ignore[override]
        return np.array(self.words, np.uint32)

    @property
    def workspace_size(self) -> int:  # type: ignore[override]
        return compute_workspace_size(self.instruction_count, self.predictor_count)

    @property
    def row_cost_ns(self) -> float:  # type: ignore[override]
        return 0.8 * self.instruction_count / self.predictor_count

    @property
    def row_parameters(self) -> Sequence[PerRow]:
        return [self.multiplicity, *self.parameters]

    def find_other_peaks(self, eta: Floats, node_values: Floats) -> Floats:
        """Scan each predictor in both directions for a peak that lies beyond a dip or a plateau."""
        row_count, changes = eta.shape[1], np.zeros_like(eta)
        offsets = np.multiply.outer([-1, 1], SCAN_OFFSETS)
        repeated = self[np.repeat(np.arange(row_count), offsets.size)]
        for k in range(len(eta)):
            grid = np.repeat(eta, offsets.size, axis=1)
            grid[k] += np.tile(offsets.ravel(), row_count)
            values = repeated._compute_row_values(grid, node_values).reshape(row_count, *offsets.shape)
            gains = np.fmax(values - values[..., :1], -1e6)
            is_peak = np.zeros(gains.shape, bool)
            is_peak[..., 1:-1] = (gains[..., 1:-1] > gains[..., :-2]) & (gains[..., 1:-1] >= gains[..., 2:])
            is_peak &= gains > np.maximum(gains[..., -1:] + MIN_DIP, -MAX_PEAK_LOSS)
            # On the way to the peak of a concave function, no point lies below the chord.
            min_slopes = np.minimum.accumulate((gains + MIN_DIP) / np.maximum(SCAN_OFFSETS, 1e-9), axis=-1)
            is_peak &= gains > min_slopes * SCAN_OFFSETS
            best = np.where(is_peak, gains, -np.inf).reshape(row_count, -1).argmax(axis=1)
            changes[k] = offsets.ravel()[best] * is_peak.any(axis=(1, 2))
        return changes

    def find_recession_constraints(self, node_values: Floats) -> RecessionConstraints:
        """Probe both tails of each predictor. A tail constrains its row if the density falls faster than 1 / |η|."""
        start = np.full((self.predictor_count, len(self.multiplicity.get_values(node_values))), PROBE_START)
        probes = [[self._probe_tail(start, node_values, k, sign) for k in range(len(start))] for sign in (-1, 1)]
        changes, limits = np.moveaxis(np.array(probes), 2, 0)
        vanishes = changes < -MIN_TAIL_DECREASE
        is_lower = ~vanishes & (limits < np.fmax(limits[::-1], self._compute_row_values(start, node_values)) - 1e-9)
        return RecessionConstraints(
            constrain_signs(*vanishes),
            is_bounded_above=not (changes > MAX_TAIL_INCREASE).any(),
            holds_jointly=len(start) == 1,
            weak_inequalities=constrain_signs(*is_lower) if is_lower.any() else (),
        )

    def _probe_tail(self, start: Floats, node_values: Floats, predictor: int, sign: int) -> Floats:
        """Return each row's change of log density as η doubles, and its value, at the farthest η where it is finite."""
        result, eta = np.full((2, start.shape[1]), -np.inf), start.copy()
        for distance in PROBE_DISTANCES:
            eta[predictor] = sign * distance
            near = self._compute_row_values(eta, node_values)
            eta[predictor] *= 2
            far = self._compute_row_values(eta, node_values)
            with np.errstate(invalid="ignore"):
                result = np.where(far - near > -np.inf, [far - near, far], result)
        return result

    def _compute_row_values(self, eta: Floats, node_values: Floats) -> Floats:
        return self.compute_curvature(eta, node_values, WeightKind.NONE)[0]

    def __getitem__(self, rows: slice | Ints) -> Self:
        parameters = tuple(parameter[rows] for parameter in self.parameters)
        return replace(self, multiplicity=self.multiplicity[rows], parameters=parameters)


def match_general(rows: RowSum, is_promoted: Callable[[Ints], bool] | None = None) -> None:
    """Take all the nonlinear terms, and the multiples of their predictors.

    Functions of the tape nodes for which `is_promoted` holds become predictors too, so that they have gradients.
    """
    builder, total = _ProgramBuilder(is_promoted), None
    for monomial, coefficient in rows.nonlinear.items():
        total = builder.add_term(total, coefficient, builder.emit_product(monomial))
    for predictor, register in builder.predictors:
        if (multiplier := rows.absorb_multiple(predictor)).terms:
            total = builder.add_term(total, multiplier, register)
    if len(builder.predictors) > MAX_PREDICTOR_COUNT:
        raise NoRuleError(cause=f"a function of more than {MAX_PREDICTOR_COUNT} predictors in each row")
    words = builder.encode_program(total)
    likelihood = GeneralLikelihood(
        PerRow(np.ones(rows.converter.row_count)),
        tuple(map(rows.build_parameter, builder.parameters)),
        words,
        len(builder.instructions),
        len(builder.predictors),
    )
    rows.nonlinear.clear()
    rows.add_match(likelihood, *(predictor for predictor, _ in builder.predictors))


class _ProgramBuilder:
    """Emits instructions. Each method returns the register that holds its result."""

    def __init__(self, is_promoted: Callable[[Ints], bool] | None) -> None:
        self._is_promoted = is_promoted
        self.instructions: dict[Instruction, int] = {}
        self.predictors: list[tuple[Expression, int]] = []
        self.parameters: dict[Expression, int] = {}
        self._factors: dict[Factor, int] = {}
        self._active_masks: list[int] = []  # for each instruction, the arguments that need an adjoint
        self._is_active: list[bool] = []

    def emit_instruction(
        self, operation: RowOperation, *arguments: int, scale: float = 0.0, offset: float = 0.0
    ) -> int:
        instruction: Any = (int(operation), *arguments, *[0] * (3 - len(arguments)), scale, offset)
        if instruction not in self.instructions:
            if len(self.instructions) == MAX_INSTRUCTION_COUNT:
                raise NoRuleError(cause=f"more than {MAX_INSTRUCTION_COUNT} operations in each row")
            has_slopes = operation > RowOperation.LOAD_PARAMETER and operation not in _STEP_FUNCTIONS
            mask = sum(self._is_active[register] << k for k, register in enumerate(arguments)) if has_slopes else 0
            self._active_masks.append(mask & ~1 if operation == RowOperation.SWITCH else mask)
            self._is_active.append(bool(self._active_masks[-1]) or operation == RowOperation.LOAD_PREDICTOR)
            self.instructions[instruction] = len(self.instructions)
        return self.instructions[instruction]

    def encode_program(self, result: Any) -> tuple[int, ...]:
        """Return the words of the program whose last register equals `result`."""
        while result != len(self.instructions) - 1:
            result = self.emit_instruction(RowOperation.AFFINE, result, scale=1.0)
        table = np.array(list(self.instructions), np.float64)
        constants = np.ascontiguousarray(table[:, 4:], "<f8").view("<u4")
        return tuple(np.c_[table[:, :4].astype(np.int64), self._active_masks, constants].ravel().tolist())

    def add_term(self, total: int | None, coefficient: Expression, register: int) -> int:
        """Emit `total` + `coefficient` × `register`, for a predictor-free coefficient."""
        if not isinstance(scale := coefficient.constant, float):
            register, scale = self.emit_instruction(RowOperation.MULTIPLY, self._emit_free(coefficient), register), 1.0
        if total is not None:
            return self.emit_instruction(RowOperation.ADD_SCALED, register, total, scale=scale)
        return register if scale == 1 else self.emit_instruction(RowOperation.AFFINE, register, scale=scale)

    def emit_product(self, monomial: Monomial) -> int:
        registers = [self._emit_power(self._emit_factor(factor), power) for factor, power in monomial]
        return reduce(lambda left, right: self.emit_instruction(RowOperation.MULTIPLY, left, right), registers)

    def _emit_power(self, register: int, power: int) -> int:
        if power < 0:
            return self._emit_power(self.emit_instruction(RowOperation.RECIPROCAL, register), -power)
        if power == 1:
            return register
        result = self._emit_power(self.emit_instruction(RowOperation.MULTIPLY, register, register), power // 2)
        return self.emit_instruction(RowOperation.MULTIPLY, result, register) if power % 2 else result

    def _emit_factor(self, factor: Factor) -> int:
        if factor not in self._factors:
            self._factors[factor] = self._emit_call(factor)
        return self._factors[factor]

    def _emit_call(self, factor: Factor) -> int:
        operation, arguments = factor.operation, factor.arguments
        if operation in (RowOperation.PREDICTOR, RowOperation.PARAMETER):
            return self._emit_sum(Expression.from_factor(factor))
        if operation == RowOperation.LOG_NORMAL_INTERVAL:
            return self._emit_sum(expand_normal_interval(*arguments))
        if operation == RowOperation.LOG and isinstance(one := arguments[0].terms.get(()), float) and one == 1:
            return self.emit_instruction(RowOperation.LOG1P, self._emit_sum(arguments[0] - 1.0))
        registers = list(map(self._emit_sum, arguments))
        if operation == RowOperation.IDENTITY:
            return registers[0]
        if operation == RowOperation.LOG_SOFTMAX:
            log_total = reduce(
                lambda left, right: self.emit_instruction(RowOperation.LOG_ADD_EXP, left, right), registers
            )
            return self.emit_instruction(RowOperation.ADD_SCALED, log_total, registers[0], scale=-1.0)
        return self.emit_instruction(operation, *registers)

    def _emit_sum(self, expression: Expression) -> int:
        if expression.is_predictor_free:
            return self._emit_free(expression)
        affine, nonlinear = split_affine(expression)
        total, offset = (None, affine) if affine.is_predictor_free else self._emit_affine(affine)
        for monomial, coefficient in nonlinear.items():
            exponent = Expression({monomial: 1.0}).get_arguments(RowOperation.EXP)
            if exponent and offset == -coefficient:
                register, offset = (
                    self.emit_instruction(RowOperation.EXPM1, self._emit_sum(*exponent)),
                    offset + coefficient,
                )
            else:
                register = self.emit_product(monomial)
            total = self.add_term(total, coefficient, register)
        assert total is not None
        if not isinstance(shift := offset.constant, float):
            return self.emit_instruction(RowOperation.ADD_SCALED, self._emit_free(offset), total, scale=1.0)
        return self.emit_instruction(RowOperation.AFFINE, total, scale=1.0, offset=shift) if shift else total

    def _emit_affine(self, affine: Expression) -> tuple[int, Expression]:
        """Return a register, and what remains to be added to it. A shift that depends on θ gets its own predictor.

        The surrogate then has the curvature in that shift, so θ and the coefficients can move together.
        """
        linear, _ = split_offset(affine)
        for predictor, register in self.predictors:
            if set(list_leaves(predictor)) == set(list_leaves(linear)):
                multiplier = find_multiplier(linear, predictor)
                if multiplier is not None and (rest := affine - multiplier * predictor).constant is not None:
                    return self.add_term(None, multiplier, register), rest
        return self._add_predictor(affine), affine - affine

    def _add_predictor(self, affine: Expression) -> int:
        self.predictors.append((affine, self.emit_instruction(RowOperation.LOAD_PREDICTOR, len(self.predictors))))
        return self.predictors[-1][1]

    def _emit_promoted(self, expression: Expression) -> int:
        """Emit a function of θ from predictors. An infinite predictor would make all the others NaN."""
        if not expression.bounds.is_finite:
            total: Any = None
            for monomial, weight in expression.terms.items():
                product = (
                    self.emit_product(monomial) if monomial else self.emit_instruction(RowOperation.CONSTANT, scale=1.0)
                )
                total = self.add_term(total, Expression({(): weight}), product)
            return total
        for (predictor, register), sign in itertools.product(self.predictors, (1.0, -1.0)):
            if isinstance(shift := (expression - predictor * sign).constant, float):
                is_equal = sign == 1 and shift == 0
                return (
                    register
                    if is_equal
                    else self.emit_instruction(RowOperation.AFFINE, register, scale=sign, offset=shift)
                )
        return self._add_predictor(expression)

    def _needs_gradient(self, expression: Expression) -> bool:
        """Whether a predictor-free expression has a leaf that is promoted, and is proved to be finite."""
        return self._is_promoted is not None and any(
            leaf.bounds.is_finite and self._is_promoted(leaf.payload) for leaf in list_parameter_leaves(expression)
        )

    def _emit_free(self, expression: Expression) -> int:
        """A weight for each row and a function of θ stay two parameters, so the θ tape needs no node for each row."""
        if isinstance(number := expression.constant, float):
            return self.emit_instruction(RowOperation.CONSTANT, scale=number)
        if self._needs_gradient(expression):
            return self._emit_promoted(expression)
        if number is not None or all(isinstance(weight, float) for weight in expression.terms.values()):
            index = self.parameters.setdefault(expression, len(self.parameters))
            return self.emit_instruction(RowOperation.LOAD_PARAMETER, 1 + index)
        total: Any = None
        for monomial, weight in expression.terms.items():
            total = self.add_term(total, Expression({(): weight}), self._emit_free(Expression({monomial: 1.0})))
        return total
