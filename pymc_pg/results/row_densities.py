"""The pointwise log likelihood from compiled row programs.

The sampler's own rows are merged, and lack their constants, or have become part of Q. So each term is read again,
whole, as general rows with their indices. Here x holds the values of the coefficients, with no change of variables.
"""

import math
from collections.abc import Mapping
from contextlib import suppress

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.tensor.extra_ops import CumOp

from pymc_pg.errors import MemoryLimitError
from pymc_pg.frontend.coefficients import Coefficients, Increments
from pymc_pg.frontend.lowered_model import LoweredModel
from pymc_pg.frontend.lowering import Columns, RowBlock, canonicalize_predictor
from pymc_pg.graph.interpreter import Interpreter
from pymc_pg.graph.rowwise.conversion import Converter
from pymc_pg.graph.rowwise.expansion import RowExpander, RowGroup
from pymc_pg.graph.rowwise.expression import ZERO, apply_operation
from pymc_pg.graph.rowwise.summation import iterate_element_groups
from pymc_pg.graph.scalars import NodeArray, TapeBuilder, TapeFullError
from pymc_pg.graph.values import NoRuleError
from pymc_pg.likelihoods.general import match_general
from pymc_pg.likelihoods.row_sum import RowSum
from pymc_pg.numerics.arrays import Floats, as_unsigned
from pymc_pg.numerics.row_operations import RowOperation
from pymc_pg.rows.row_values import DrawBatch, ProgramRows, compute_batch_us, write_row_values
from pymc_pg.runtime.resources import map_parallel

BATCH_ELEMENTS = 2**20  # of the result and the inputs of one task
MIN_BATCH_LENGTH = 16  # draws, over which a read of the design is amortized
MAX_SUMMED_SIZE = 300
TOLERANCE = 1e-5  # relative. PyMC may compute parts in single precision
ROUNDING_ERROR = 1e-15  # of a probability in PyMC's formulas


class RowDensities:
    """The elementwise log density of one observed variable. Build it with `build_row_densities`."""

    def __init__(self, lowered: LoweredModel, rv: Variable) -> None:
        self._graph = graph = lowered.graph
        self._term, self._coefficients = graph.terms[rv], [variable.rv for variable in lowered.coefficients]
        self._parameters = [
            graph.model.rvs_to_values[other] for other in graph.model.free_RVs if other not in self._coefficients
        ]
        builder, size = TapeBuilder(), 0
        interpreter = Interpreter(builder, {}, graph.build_evaluator(graph.initial_point))
        for value in self._parameters:
            interpreter.known[value] = NodeArray(builder.add_inputs(graph.initial_point[value.name].shape))
        for variable in lowered.coefficients:
            source = graph.inputs[variable.rv]
            plain = Coefficients(variable.rv, source, size, np.zeros(np.shape(interpreter.evaluator(source))))
            interpreter.known[source], size = plain.build_identity_form(), plain.elements.stop
        expander = RowExpander(interpreter)
        groups = list(iterate_element_groups(expander, self._term))
        blocks = [_build_block(rv, builder, group) for group in groups]
        if interpreter.external_inputs:
            raise NoRuleError
        columns = Columns(blocks)
        self._shape, self._loading = expander.get_shape(self._term), columns.build_loading(size)
        self._column_count = columns.count
        self._likelihoods = [block.likelihood for block in blocks]
        self._tape = builder.build_tape(np.concatenate([self._loading.nodes, *(f.nodes for f in self._likelihoods)]))
        self._rows = [
            ProgramRows(
                density=block.likelihood.density,
                designs=[
                    columns.build_design(form, form.compute_offset(), slice(0, form.size)) for form in block.predictors
                ],
                targets=as_unsigned(group.rows),
            )
            for group, block in zip(groups, blocks, strict=True)
        ]

    def compute_densities(
        self, values: Mapping[str, np.ndarray], constrained: Mapping[str, np.ndarray]
    ) -> Floats | None:
        """Return the densities at the draws of the value variables and free variables, or None if PyMC's differ."""
        draw_count, nodes = len(next(iter(values.values()))), np.arange(len(self._tape.stored))
        out = np.empty((draw_count, *self._shape))

        def join_columns(arrays: list[np.ndarray], draws: slice) -> Floats:
            count = len(out[draws])
            return np.hstack([np.empty((count, 0)), *(array[draws].reshape(count, -1) for array in arrays)])

        def write_batch(draws: slice) -> bool:
            inputs = join_columns([values[value.name] for value in self._parameters], draws)
            batch = DrawBatch(
                draw_count=len(inputs),
                node_values=self._tape.evaluate_batch(inputs, nodes),
                xs=join_columns([*(constrained[rv.name] for rv in self._coefficients), ones], draws),
                us=np.empty((len(inputs), self._column_count)),
                out=out[draws],
            )
            compute_batch_us(self._loading, batch)
            for rows, likelihood in zip(self._rows, self._likelihoods, strict=True):
                write_row_values(rows, batch, likelihood.allocate_tile(len(rows.designs)), np.empty(self._column_count))
            return math.isfinite(out[draws].sum())

        ones, width = np.ones(draw_count), out[0].size + len(nodes) + 2 * self._column_count
        length = max(MIN_BATCH_LENGTH, BATCH_ELEMENTS // width)
        is_finite = map_parallel(
            write_batch, [(slice(start, start + length),) for start in range(0, draw_count, length)]
        )
        points = (
            (out[draw], {name: array[draw, ...] for name, array in values.items()}) for draw in {0, draw_count - 1}
        )
        is_correct = all(is_finite) and all(self._matches_model(*pair) for pair in points)
        return out.astype(self._term.dtype, copy=False) if is_correct else None

    @np.errstate(all="ignore")
    def _matches_model(self, actual: Floats, point: Mapping[str, np.ndarray]) -> bool:
        expected = self._graph.build_evaluator(point)(self._term)
        tolerance = TOLERANCE * (1 + abs(expected)) + ROUNDING_ERROR * np.exp(-expected)
        return np.shape(expected) == self._shape and bool((abs(actual - expected) <= tolerance).all())


def build_row_densities(lowered: LoweredModel, rv: Variable) -> RowDensities | None:
    """Return None unless each element of the density of `rv` is a function of a few short linear combinations."""
    if not (_has_long_cumulative_sum(lowered, rv) or lowered.graph.distributions[rv].is_wrapped):
        with suppress(NoRuleError, TapeFullError, MemoryLimitError), np.errstate(all="ignore"):
            return RowDensities(lowered, rv)
    return None


def _has_long_cumulative_sum(lowered: LoweredModel, rv: Variable) -> bool:
    """Without the sampler's change of variables, that would be a large dense matrix."""
    sizes = [variable.center.size for variable in lowered.coefficients if isinstance(variable, Increments)]
    nodes = (variable.owner for variable in lowered.graph.list_ancestors([lowered.graph.terms[rv]]))
    return max(sizes, default=0) > MAX_SUMMED_SIZE and any(node and isinstance(node.op, CumOp) for node in nodes)


def _build_block(rv: Variable, builder: TapeBuilder, group: RowGroup) -> RowBlock:
    """As a single factor, the expression keeps the terms that the sampler would move to Q."""
    (monomial,) = apply_operation(RowOperation.IDENTITY, group.expression).terms
    rows = RowSum(Converter(builder, len(group.rows)), {monomial: ZERO + 1.0}, ZERO)
    match_general(rows)
    (term,) = rows.matches
    return RowBlock(rv.name, term.likelihood, list(map(canonicalize_predictor, term.predictors)))
