"""Leapfrog integration of a `JointDensity`, with steps that are subdivided where the curvature is high.

A step is halved until its energy error is small. It is reversible if the step back would be halved as often
(Bou-Rabee, Carpenter, Kleppe and Liu 2026).
"""

import math

import numpy as np

from pymc_pg.linalg.dense import add_combination, add_scaled, compute_dot, copy_vector, multiply_rows
from pymc_pg.mcmc.joint_density import JointDensity, evaluate_position, evaluate_start
from pymc_pg.mcmc.state import ChainContext
from pymc_pg.numerics.random import fill_normal
from pymc_pg.runtime.abi import Floats, Struct
from pymc_pg.runtime.jit import compile_cached

MAX_HALVING_COUNT = 4
MAX_STEP_ERROR = 3.0  # of the energy, in a step that is not halved


class PhasePoint(Struct):
    """A point of a trajectory."""

    position: Floats
    momentum: Floats
    force: Floats
    energy: float = 0.0

    @classmethod
    def allocate_arrays(cls, size: int) -> PhasePoint:
        return cls(position=np.empty(size), momentum=np.empty(size), force=np.empty(size))


class Integrator(Struct):
    """The momentum is standard normal. Its velocity is `scales` times it, and `root` times its last `root_size`.

    Unless `shear` is empty, the velocity of z also gets the product of its transpose and the velocity of θ.
    """

    density: JointDensity
    scales: Floats
    root: Floats
    root_size: int = 0
    shear: Floats
    max_step_error: float
    point: PhasePoint  # the current one, whose position is the density's
    gradient_count: int = 0  # since the trajectory started
    halving_count: int = 0  # of the last step
    # Buffers:
    velocity: Floats
    saved: PhasePoint

    @classmethod
    def allocate_arrays(cls, density: JointDensity) -> Integrator:
        size = len(density.position)
        return cls(
            density=density,
            scales=np.ones(size),
            root=np.zeros(0),
            shear=np.zeros(0),
            max_step_error=MAX_STEP_ERROR,
            point=PhasePoint.allocate_arrays(size).replace(position=density.position),
            velocity=np.empty(size),
            saved=PhasePoint.allocate_arrays(size),
        )


@compile_cached
def copy_point(source: PhasePoint, out: PhasePoint) -> None:
    copy_vector(source.position, out.position)
    copy_vector(source.momentum, out.momentum)
    copy_vector(source.force, out.force)
    out.energy = source.energy


@compile_cached
def compute_force(integrator: Integrator) -> None:
    """Multiply the density's gradient, which this overwrites, by the transposed map from momentum to velocity."""
    gradient, force, scales = integrator.density.gradient, integrator.point.force, integrator.scales
    size, start = len(integrator.density.z), len(force) - integrator.root_size
    if len(integrator.shear):
        multiply_rows(integrator.shear, size, gradient[:size], force[size:])
        add_scaled(1.0, force[size:], gradient[size:])
    for i in range(len(force)):
        force[i] = scales[i] * gradient[i] if i < start else 0.0
    add_combination(integrator.root, integrator.root_size, gradient[start:], force[start:])


@compile_cached
def start_trajectory(integrator: Integrator, chain: ChainContext) -> float:
    """Move to the chain's point, and draw a momentum. Return the energy, or NaN if the point has no whitening."""
    point, log_density = integrator.point, evaluate_start(integrator.density, chain)
    compute_force(integrator)
    fill_normal(chain.state.rng, point.momentum)
    point.energy, integrator.gradient_count = compute_dot(point.momentum, point.momentum) / 2 - log_density, 0
    return point.energy


@compile_cached
def integrate_leapfrog(integrator: Integrator, chain: ChainContext, total_angle: float, step_count: int) -> bool:
    """Advance the point by `step_count` equal steps, and return whether the error of its energy is small.

    With the step sizes tan(angle / 2) and sin(angle), a step is exact for a Gaussian that the metric whitens.
    """
    point, velocity, scales, angle = integrator.point, integrator.velocity, integrator.scales, total_angle / step_count
    momentum, size, start = point.momentum, len(integrator.density.z), len(velocity) - integrator.root_size
    start_energy, log_density = point.energy, 0.0
    for _ in range(step_count):
        add_scaled(math.tan(angle / 2), point.force, momentum)
        for i in range(start):
            velocity[i] = scales[i] * momentum[i]
        multiply_rows(integrator.root, integrator.root_size, momentum[start:], velocity[start:])
        if len(integrator.shear):
            add_combination(integrator.shear, size, velocity[size:], velocity[:size])
        add_scaled(math.sin(angle), velocity, point.position)
        log_density = evaluate_position(integrator.density, chain, True)
        integrator.gradient_count += 1
        if not log_density > -math.inf:
            break
        compute_force(integrator)
        add_scaled(math.tan(angle / 2), point.force, momentum)
    point.energy = compute_dot(momentum, momentum) / 2 - log_density
    return abs(point.energy - start_energy) < integrator.max_step_error


@compile_cached
def integrate_step(integrator: Integrator, chain: ChainContext, angle: float) -> bool:
    """Advance the point by one step, and return whether the step back would restore it."""
    point, saved, halving_count = integrator.point, integrator.saved, 0
    copy_point(point, saved)
    while not integrate_leapfrog(integrator, chain, angle, 1 << halving_count) and halving_count < MAX_HALVING_COUNT:
        copy_point(saved, point)
        halving_count += 1
    integrator.halving_count = halving_count
    if halving_count == 0 or not point.energy < math.inf:
        return True
    copy_point(point, saved)
    is_reversible = True
    for count in range(halving_count):
        is_reversible = is_reversible and not integrate_leapfrog(integrator, chain, -angle, 1 << count)
        copy_point(saved, point)
    evaluate_position(integrator.density, chain, False)
    return is_reversible
