"""Exact Hamiltonian motion for logistic rows that are almost separated, as they also are where columns outnumber rows.

A factor σ(a)ᵏ of the likelihood is the probability that a latent threshold lies below a. Given the thresholds, the
posterior is the Gaussian prior within a polyhedron. Its trajectories are arcs that reflect at the faces, and are
computed exactly (Pakman and Paninski 2014). They use at most one coordinate for each factor, however wide the design.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from pymc_pg.latent.conditional import Block, BlockData, Factor, add_whitened_step, whiten_gradient
from pymc_pg.latent.model import evaluate_prior
from pymc_pg.latent.modes import ConditionalMode
from pymc_pg.linalg.dense import add_combination, add_scaled, compute_dot, copy_vector, fill_zeros, multiply_rows
from pymc_pg.mcmc.kernels.gibbs import MIN_ACCURATE_PIVOT_RATIO
from pymc_pg.mcmc.state import STALE, ChainContext, Kernel
from pymc_pg.numerics.random import draw_uniform, fill_normal
from pymc_pg.runtime import cost_model
from pymc_pg.runtime.abi import Floats, Struct
from pymc_pg.runtime.jit import compile_cached

MAX_DEVIANCE_FRACTION = 0.3  # of −log likelihood at the mode, for each dimension. Beyond it, the steps are short
MAX_MATRIX_SIZE = 4 * 10**6
MAX_FACTOR_COUNT = 4000
MAX_REFLECTION_COUNT = 400
WIDE_TRAJECTORY_COUNT = 4  # for each draw of the coordinates that the rows do not see
MAX_VIOLATION = 1e-6  # of a face, by rounding


class Polyhedron(Struct):
    """The margins a = offsets + normals y, where y = basis z, and z is x whitened by the prior."""

    block: BlockData
    basis: Floats  # orthonormal rows; empty if y is z
    normals: Floats
    transposed_normals: Floats
    offsets: Floats
    exponents: Floats


class ReflectiveHmc(Kernel):
    """`step_size` is the mean duration of a trajectory, in quarter turns. One with too many reflections is rejected."""

    polyhedron: Polyhedron
    factor: Factor  # of the prior
    trajectory_count: int
    adaptation_rate: float = 0.3
    target_acceptance: float = 0.9
    application_count: int = 0
    reflection_count: int = 0
    # Buffers:
    z: Floats
    step: Floats
    start: Floats  # y before a trajectory
    y: Floats
    velocity: Floats
    margins: Floats  # without their offsets, as are the thresholds
    thresholds: Floats
    margin_velocities: Floats
    work: Floats

    @classmethod
    def allocate_arrays(
        cls, block: Block, polyhedron: Polyhedron, apply: Callable[[Any, ChainContext], None]
    ) -> ReflectiveHmc:
        count, rank = polyhedron.normals.shape
        return cls(
            apply=apply,
            polyhedron=polyhedron,
            factor=_factorize_prior(block),  # type: ignore[arg-type]
            trajectory_count=WIDE_TRAJECTORY_COUNT if polyhedron.basis.size else 1,
            z=np.empty(block.size),
            step=np.empty(block.size),
            start=np.empty(rank),
            y=np.empty(rank),
            velocity=np.empty(rank),
            margins=np.empty(count),
            thresholds=np.empty(count),
            margin_velocities=np.empty(count),
            work=np.empty(max(count, rank)),
        )

    def estimate_cost_ns(self) -> float:
        """One application, with the mean number of reflections so far."""
        polyhedron, reflection_count = self.polyhedron, self.reflection_count / max(self.application_count, 1)
        reflection_ns = cost_model.estimate_product_ns(polyhedron.normals.size, 5 * len(self.margins))
        whitening_ns = cost_model.estimate_product_ns(3 * polyhedron.basis.size, 25 * len(self.z))
        return whitening_ns + (reflection_count + 10 * self.trajectory_count) * (cost_model.CALL_NS + reflection_ns)


def _factorize_prior(block: Block) -> Factor | None:
    factor = block.factorize_precision(
        block.model.row_pass.allocate_gaussian(), block.model.tape.evaluate_nodes(np.zeros(0))
    )
    if factor is None or factor.pivot_ratio < MIN_ACCURATE_PIVOT_RATIO:
        return None
    factor.has_woodbury = False  # its rows have no weight
    return factor


def find_polyhedron(block: Block, mode: ConditionalMode) -> Polyhedron | None:
    """Return the faces, if `block` is all of a model with no θ, a proper prior and almost separated logistic rows."""
    model, row_pass = block.model, block.model.row_pass
    row_count = sum(design.row_count for design in row_pass.designs)
    if block.size < model.size or len(model.tape.inputs) or not 0 < row_count <= MAX_FACTOR_COUNT:
        return None
    exponents = [pair for chunk in row_pass.chunks if (pair := chunk.likelihood.get_sigmoid_exponents()) is not None]
    if len(exponents) < len(row_pass.chunks) or row_count * block.size > MAX_MATRIX_SIZE:
        return None
    max_deviance = 1 + MAX_DEVIANCE_FRACTION * min(row_count, block.size)
    if -mode.position.get_row_sums(model).log_likelihood > max_deviance or not (factor := _factorize_prior(block)):
        return None
    node_values, zeros = mode.position.node_values, np.zeros(model.size + 1)
    step = block.whiten_gradient(
        factor, node_values, mode.position.get_prior_terms(model)[1], np.zeros(row_pass.column_count)
    )[0]
    center = block.add_whitened_step(factor, mode.position, step)
    rows = np.concatenate([design.to_scipy(row_pass.column_count).toarray() for design in row_pass.designs])
    normals = np.array([block.whiten_gradient(factor, node_values, zeros, row)[0] for row in rows])
    basis = np.zeros(0)
    if block.size > row_count:
        basis, normals = (np.ascontiguousarray(matrix.T) for matrix in np.linalg.qr(normals.T))
    offsets, powers = np.concatenate([eta[0] for eta in center.get_etas(model)]), np.hstack(exponents).ravel()
    is_face = (powers > 0) & np.tile(normals.any(axis=1), 2)
    normals = np.concatenate([normals, -normals])[is_face]
    return Polyhedron(
        block=block.data,
        basis=basis,
        normals=normals,
        transposed_normals=np.ascontiguousarray(normals.T),
        offsets=np.concatenate([offsets, -offsets])[is_face],
        exponents=powers[is_face],
    )


@compile_cached
def draw_thresholds(kernel: ReflectiveHmc, chain: ChainContext) -> None:
    """Draw each threshold t given its margin a, so that σ(t)ᵏ is uniform below σ(a)ᵏ."""
    polyhedron = kernel.polyhedron
    for i in range(len(kernel.margins)):
        margin = polyhedron.offsets[i] + kernel.margins[i]
        level = max(-margin, 0.0) + math.log1p(math.exp(-abs(margin)))
        level -= math.log(draw_uniform(chain.state.rng)) / polyhedron.exponents[i]
        kernel.thresholds[i] = -level - math.log(-math.expm1(-level)) - polyhedron.offsets[i]


@compile_cached
def rotate_phase(position: Floats, velocity: Floats, cosine: float, sine: float) -> None:
    for i in range(len(position)):
        position[i], velocity[i] = cosine * position[i] + sine * velocity[i], cosine * velocity[i] - sine * position[i]


@compile_cached
def find_next_face(kernel: ReflectiveHmc) -> int:
    """Write cot(time / 2) to `work`, for the time at which each face is reached. Return the index of the first."""
    cotangents, first = kernel.work, 0
    for i in range(len(kernel.margins)):
        margin, speed, threshold = kernel.margins[i], kernel.margin_velocities[i], kernel.thresholds[i]
        gap = max(margin - threshold, 1e-300)
        discriminant = speed * speed + gap * (margin + threshold)
        total = math.sqrt(max(discriminant, 0.0)) + abs(speed)
        cotangent = (margin + threshold if speed > 0 else total) / (total if speed > 0 else gap)
        cotangents[i] = cotangent if discriminant > 0 else -math.inf
    for i in range(len(kernel.margins)):
        if cotangents[i] > cotangents[first]:
            first = i
    return first


@compile_cached
def follow_trajectory(kernel: ReflectiveHmc, duration: float) -> bool:
    """Move y and its margins for `duration`. Return whether that took few enough reflections."""
    polyhedron, rank, count = kernel.polyhedron, len(kernel.y), len(kernel.margins)
    multiply_rows(polyhedron.normals, rank, kernel.velocity, kernel.margin_velocities)
    for _ in range(MAX_REFLECTION_COUNT):
        face = find_next_face(kernel)
        time = min(2 * math.atan2(1.0, kernel.work[face]), duration)
        rotate_phase(kernel.y, kernel.velocity, math.cos(time), math.sin(time))
        rotate_phase(kernel.margins, kernel.margin_velocities, math.cos(time), math.sin(time))
        if time == duration:
            return True
        duration -= time
        kernel.reflection_count += 1
        normal, change = polyhedron.normals[face * rank : (face + 1) * rank], kernel.work[:rank]
        fill_zeros(change)
        add_scaled(-2 * kernel.margin_velocities[face] / compute_dot(normal, normal), normal, change)
        add_scaled(1.0, change, kernel.velocity)
        add_combination(polyhedron.transposed_normals, count, change, kernel.margin_velocities)
    return False


@compile_cached
def update_visible_coordinates(kernel: ReflectiveHmc, chain: ChainContext) -> bool:
    """Draw the thresholds, and then y by one trajectory. Return whether it was accepted."""
    rng = chain.state.rng
    multiply_rows(kernel.polyhedron.normals, len(kernel.y), kernel.y, kernel.margins)
    draw_thresholds(kernel, chain)
    copy_vector(kernel.y, kernel.start)
    fill_normal(rng, kernel.velocity)
    is_accepted = follow_trajectory(kernel, kernel.step_size * math.pi / 2 * (0.6 + 0.8 * draw_uniform(rng)))
    for i in range(len(kernel.margins)):
        is_accepted &= kernel.margins[i] > kernel.thresholds[i] - MAX_VIOLATION
    if not is_accepted:
        copy_vector(kernel.start, kernel.y)
    return is_accepted


@compile_cached
def apply_reflective_hmc(kernel: ReflectiveHmc, chain: ChainContext) -> None:
    state, point, block, basis = chain.state, chain.state.point, kernel.polyhedron.block, kernel.polyhedron.basis
    z, step, y, accepted_count = kernel.z, kernel.step, kernel.y, 0
    fill_zeros(chain.workspace.gradient)
    whiten_gradient(block, kernel.factor, point.node_values, point.prior_gradient, chain.workspace.gradient, step)
    for i in range(len(z)):
        z[i] = -step[i]
    if len(basis):
        multiply_rows(basis, len(z), z, y)
    else:
        copy_vector(z, y)
    for _ in range(kernel.trajectory_count):
        accepted_count += update_visible_coordinates(kernel, chain)
    if len(basis):  # the rows do not see the rest of z, so it is drawn from the prior
        fill_normal(state.rng, z)
        multiply_rows(basis, len(z), z, kernel.start)
        add_scaled(-1.0, kernel.start, y)
        add_combination(basis, len(z), y, z)
    else:
        copy_vector(y, z)
    add_scaled(1.0, z, step)
    add_whitened_step(block, kernel.factor, step, point.x)
    evaluate_prior(chain.prior, point)
    state.version += 1
    state.target_version = STALE
    kernel.application_count += 1
    chain.info.acceptance_probability = accepted_count / kernel.trajectory_count
