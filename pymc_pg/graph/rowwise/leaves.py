"""Turn the interpreter's abstract values into the leaves of expressions: constants, predictors and parameters."""

from typing import Any

import numpy as np

from pymc_pg.graph.algebra import MAX_DIRECT_NODE_COUNT, as_nodes
from pymc_pg.graph.forms import CONSTANT, LinearCombination, Term, get_atom_coefficients
from pymc_pg.graph.rowwise.expression import as_expression
from pymc_pg.graph.rowwise.walk import Plan, compress_index
from pymc_pg.graph.scalars import NodeArray, TapeBuilder
from pymc_pg.graph.values import is_coefficient_free, is_constant
from pymc_pg.numerics.arrays import group_equal_rows
from pymc_pg.numerics.row_operations import RowOperation


class LeafPlanner:
    """Plans the leaves of the expressions of one graph."""

    def __init__(self, tape: TapeBuilder) -> None:
        self.tape = tape
        self._forms: list[LinearCombination] = []

    def plan_value(self, value: Any) -> Plan | None:
        """Plan an abstract value, unless it is nonlinear. A function of θ with many distinct rows is a predictor."""
        if is_constant(value):
            return plan_constant(value)
        if isinstance(value, LinearCombination) and value.is_affine and _is_predictor(value):
            return self._plan_predictor(value.reshape(value.size))
        if isinstance(value, NodeArray | LinearCombination) and is_coefficient_free(value):
            return self._plan_nodes(value)
        return None

    def _plan_predictor(self, form: LinearCombination) -> Plan:
        """In a short vector, elements that differ only in θ share a leaf, so that cutpoints cancel to their gaps."""
        if (
            1 < form.size <= MAX_DIRECT_NODE_COUNT
            and not form.is_coefficient_free
            and (get_atom_coefficients(form.list_atoms()) < 0).any()
        ):
            matrix, atoms = form.merge_terms()
            linear, offset = (
                LinearCombination(form.shape, (Term(matrix[:, columns], atoms[columns]),))
                for columns in (get_atom_coefficients(atoms) >= 0, get_atom_coefficients(atoms) < 0)
            )
            representatives, group = group_equal_rows([linear.terms[0].matrix])
            if len(representatives) < form.size:
                plan_offset, origins = self._plan_nodes(offset), representatives[group]
                return lambda walk, index: (
                    walk.get_leaf(RowOperation.PREDICTOR, linear, compress_index(origins[index]))
                    + plan_offset(walk, index)
                )
        form = self._intern_form(form)
        return lambda walk, index: walk.get_leaf(RowOperation.PREDICTOR, form, index)

    def _plan_nodes(self, value: Any) -> Plan:
        nodes = as_nodes(self.tape, value).ravel()
        return lambda walk, index: walk.get_leaf(RowOperation.PARAMETER, None, compress_index(nodes[index]))

    def _intern_form(self, form: LinearCombination) -> LinearCombination:
        """Return an earlier form that is equal, as when `X @ b` is written twice."""
        for known in self._forms:
            if (
                known.size == form.size
                and np.array_equal(known.list_atoms(), form.list_atoms())
                and known.is_equal_to(form)
            ):
                return known
        self._forms.append(form)
        return form


def plan_constant(value: Any) -> Plan:
    flat = np.ravel(value)
    return lambda walk, index: as_expression(flat[index])


def _is_predictor(form: LinearCombination) -> bool:
    if not form.is_coefficient_free:
        return True
    matrices = [matrix[:, atoms != CONSTANT] for matrix, atoms in form.terms if (atoms != CONSTANT).any()]
    return (
        form.size > MAX_DIRECT_NODE_COUNT
        and bool(matrices)
        and len(group_equal_rows(matrices)[0]) > MAX_DIRECT_NODE_COUNT
    )
