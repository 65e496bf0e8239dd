"""A lowered model: the latent model, and how its x and θ relate to the user's variables."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from pytensor.graph.basic import Variable

from pymc_pg.frontend.coefficients import Coefficients
from pymc_pg.frontend.exact_fits import ExactFit
from pymc_pg.frontend.imputation import Missing, draw_missing
from pymc_pg.frontend.missing_outcomes import draw_outcomes
from pymc_pg.frontend.model_graph import ModelGraph, Point
from pymc_pg.latent.diagonalization import (
    Rotation,
    TruncatedChunk,
    diagonalize_fields,
    find_fields,
    rotate_coefficients,
)
from pymc_pg.latent.model import LatentGaussianModel, Position
from pymc_pg.numerics.arrays import Floats, Ints

MAX_BATCH_NODE_COUNT = 2**23  # node values that are held at once, over all draws


class Parameter(NamedTuple):
    """A free variable that is part of θ."""

    rv: Variable
    value: Variable
    inputs: Ints  # its indices among the tape's inputs
    nodes: Ints  # its nodes on the tape, in its own shape


@dataclass(frozen=True)
class LoweredModel:
    """`model.logp` equals the latent model's log density plus the `residual_terms`, minus `compute_log_scale`.

    That holds with the `missing` outcomes summed out, which leaves the `domain_term` of each.
    """

    graph: ModelGraph
    latent: LatentGaussianModel
    coefficients: Sequence[Coefficients]
    parameters: Sequence[Parameter]
    missing: Sequence[Missing]
    external_inputs: Mapping[Variable, Ints]  # functions of θ that only PyTensor can compute; the tape's last inputs
    residual_terms: Sequence[Variable]  # terms that only PyTensor can compute; they have no coefficient
    external_variables: Mapping[Variable, str]  # the variables on which either of those depends, each with the cause
    exclusion_reasons: Mapping[Variable, str]  # why each parameter is not a coefficient
    descriptions: Mapping[str, str]  # of each term that became rows
    exact_fits: Sequence[ExactFit] = ()  # of outcomes that have a location and a scale
    plain: LoweredModel | None = None  # the model before it was adapted to the sampler, if it was
    is_distributed: bool = False  # whether `latent` has the rows of a cluster, of which `graph` has only some
    rotations: Sequence[Rotation] = ()  # from the latent model's x to the one that `coefficients` and `missing` read

    @property
    def log_jacobian(self) -> float:
        """Add this to the log of an integral over x, to make it one over the value variables."""
        return sum(variable.log_jacobian for variable in self.coefficients)

    def compute_log_scale(self, node_values: Floats) -> float:
        """The log Jacobian of the non-centered variables: the latent model's log density minus `model.logp`."""
        return sum(variable.compute_log_scale(node_values[variable.nodes]) for variable in self.coefficients)

    def evaluate_tape(self, point: Point) -> Floats:
        """The value of every node of the tape, for the θ in `point`."""
        inputs = [point[parameter.value.name] for parameter in self.parameters]
        if self.external_inputs:
            inputs += map(self.graph.build_evaluator(point), self.external_inputs)
        return self.latent.tape.evaluate_nodes(np.concatenate([np.zeros(0), *map(np.ravel, inputs)]))

    def build_position(self, point: Point, previous: Position | None = None) -> Position:
        """The position for values of all the model's value variables.

        A non-centered value does not determine x once its scale is below the rounding error of its location.
        Such elements come from `previous`, or are 0 without it.
        """
        node_values = self.evaluate_tape(point)
        x = np.append(np.zeros(self.latent.size), 1.0) if previous is None else previous.x.copy()
        x = rotate_coefficients(self.rotations, x)
        for variable in self.coefficients:
            variable.write_x(point[variable.value.name], node_values[variable.nodes], x)
        return Position(node_values, rotate_coefficients(self.rotations, x, is_inverse=True))

    def build_point(self, position: Position, parameters: Sequence[Parameter] | None = None) -> dict[str, np.ndarray]:
        """New arrays for the coefficients and for `parameters`, which by default are all of them."""
        point, x = {}, rotate_coefficients(self.rotations, position.x)
        for variable in self.coefficients:
            values = variable.compute_values(x[None], position.node_values[variable.nodes][None])
            point[variable.value.name] = np.asarray(values[0], variable.value.dtype)
        for parameter in self.parameters if parameters is None else parameters:
            point[parameter.value.name] = np.asarray(position.node_values[parameter.nodes], parameter.value.dtype)
        return point

    def compute_values(self, xs: Floats, inputs: Floats) -> dict[str, np.ndarray]:
        """The value variables of the coefficients and parameters, each with a leading axis for draws.

        `xs` has a row of x for each draw, with or without its final 1, and `inputs` a row of all the tape's inputs.
        """
        values, xs = {}, rotate_coefficients(self.rotations, xs)
        for variable in self.coefficients:
            batch_count = 1 + len(xs) * len(variable.nodes) // MAX_BATCH_NODE_COUNT
            batches = zip(
                *(np.array_split(array, min(batch_count, max(1, len(xs)))) for array in (xs, inputs)), strict=True
            )
            parts = [
                variable.compute_values(x, self.latent.tape.evaluate_batch(rows, variable.nodes)) for x, rows in batches
            ]
            draws = parts[0] if len(parts) == 1 else np.concatenate(parts)
            values[variable.value.name] = draws.astype(variable.value.dtype, copy=False)
        for parameter in self.parameters:
            draws = inputs[:, parameter.inputs].reshape(len(inputs), *parameter.nodes.shape)
            values[parameter.value.name] = draws.astype(parameter.value.dtype, copy=False)
        return values

    def impute_batch(self, xs: Floats, inputs: Floats, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Draw the missing outcomes for each row of `xs` and `inputs`, which are as for `compute_values`."""
        draws = {}
        for rv, value, chunk, _ in self.missing:
            if chunk is None:
                draws[value.name] = draw_outcomes(self.graph, rv, self.compute_values(xs, inputs), len(xs), rng)
                continue
            initial = self.graph.initial_point[value.name]
            outcomes = draw_missing(self.latent, chunk, rotate_coefficients(self.rotations, xs), inputs, rng)
            if outcomes.size != len(xs) * initial.size:  # a categorical outcome comes as a count for each class
                outcomes = outcomes.argmax(axis=1)
            draws[value.name] = outcomes.reshape(len(xs), *initial.shape).astype(initial.dtype)
        return draws

    def diagonalize_fields(self) -> LoweredModel:
        """Return an equal model whose large dense fields have a cheap, inexact Gram matrix. Only MCMC can use it."""
        fields = [
            field
            for variable, elements in zip(self.coefficients, self.latent.groups, strict=True)
            for field in find_fields(self.latent, elements, variable.has_orthogonal_basis)
        ]
        if not fields:
            return self
        latent, rotations = diagonalize_fields(self.latent, fields, self.build_position(self.graph.initial_point))
        truncated = {chunk.name for chunk in latent.row_pass.chunks if isinstance(chunk, TruncatedChunk)}
        descriptions = {
            name: text + "; it reads a large dense field, so it is left out of the Gibbs scan" * (name in truncated)
            for name, text in self.descriptions.items()
        }
        return replace(self, latent=latent, descriptions=descriptions, rotations=rotations, plain=self.plain or self)

    def compute_log_residual(self, point: Point) -> float:
        """The sum of the terms that the latent model leaves out."""
        if not self.residual_terms:
            return 0.0
        evaluator = self.graph.build_evaluator(point)
        return sum(float(np.sum(evaluator(term), dtype=np.float64)) for term in self.residual_terms)
