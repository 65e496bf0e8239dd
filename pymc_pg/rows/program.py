"""The interpreter of row programs, which compute any row-wise log density without compiling anything for it.

Each instruction runs over a block of rows, and writes the register with its own index: a value and its partial
derivatives in the arguments. A reverse pass then gives the score. The last register is the log density.
"""

import math

import numpy as np

from pymc_pg.numerics.incomplete import compute_log_beta_cdf, compute_log_gamma_cdf
from pymc_pg.numerics.row_functions import (
    compute_exp,
    compute_exp_and_expm1,
    compute_log,
    compute_log1mexp,
    compute_log_gamma,
    compute_log_near_one,
    compute_log_normal_cdf,
    compute_log_sigmoid,
    compute_normal_cdf,
)
from pymc_pg.numerics.row_operations import RowOperation
from pymc_pg.rows.tile import TILE_SIZE, RowTile, WeightKind
from pymc_pg.runtime.abi import Floats, Indices
from pymc_pg.runtime.jit import compile_cached, compile_inline

BLOCK_SIZE = 128
REGISTER_SIZE = 5 * BLOCK_SIZE + 8  # values, adjoints and three partial derivatives; padded against cache aliasing
INSTRUCTION_SIZE = 9  # words: the operation, three arguments, a bit for each that needs an adjoint, and two floats
RELATIVE_STEP = 1e-7  # of the finite differences of the score
MIN_STEP = 1e-10
MIN_STIRLING_START = 1e5  # from here, the difference of two values of log Γ loses too many digits


def compute_workspace_size(instruction_count: int, predictor_count: int) -> int:
    return instruction_count * REGISTER_SIZE + (predictor_count + 3) * TILE_SIZE


@compile_inline
def _read_float(words: Indices) -> float:
    return np.int64(words[0] | (words[1] << 32)).view(np.float64)


@compile_cached
def apply_arithmetic(operation: int, s: float, t: float, a: Floats, b: Floats, c: Floats, out: Floats) -> None:
    """Write the values of an instruction whose derivatives the reverse pass knows. `a` has the block's length."""
    count = len(a)
    if operation == RowOperation.AFFINE:
        for i in range(count):
            out[i] = s * a[i] + t
    elif operation == RowOperation.ADD_SCALED:
        for i in range(count):
            out[i] = s * a[i] + b[i]
    elif operation == RowOperation.MULTIPLY:
        for i in range(count):
            out[i] = a[i] * b[i]
    elif operation == RowOperation.CONSTANT:
        for i in range(count):
            out[i] = s
    elif operation == RowOperation.LESS:
        for i in range(count):
            out[i] = 1.0 if a[i] < b[i] else 0.0
    elif operation == RowOperation.LESS_EQUAL:
        for i in range(count):
            out[i] = 1.0 if a[i] <= b[i] else 0.0
    elif operation == RowOperation.EQUAL:
        for i in range(count):
            out[i] = 1.0 if a[i] == b[i] else 0.0
    else:
        for i in range(count):
            out[i] = np.floor(a[i])


@compile_cached
def apply_unary(operation: int, a: Floats, out: Floats, slope: Floats) -> None:
    count = len(a)
    if operation == RowOperation.EXP:
        for i in range(count):
            out[i] = slope[i] = compute_exp(a[i])
    elif operation == RowOperation.EXPM1:
        for i in range(count):
            slope[i], out[i] = compute_exp_and_expm1(a[i])
    elif operation == RowOperation.LOG:
        for i in range(count):
            out[i], slope[i] = compute_log(a[i]), 1 / a[i]
    elif operation == RowOperation.LOG1P:
        for i in range(count):
            out[i], slope[i] = compute_log_near_one(1 + a[i], a[i]), 1 / (1 + a[i])
    elif operation == RowOperation.RECIPROCAL:
        for i in range(count):
            value = 1 / a[i]
            out[i], slope[i] = value, -value * value
    elif operation == RowOperation.SIGMOID:
        for i in range(count):
            odds = compute_exp(-abs(a[i]))
            larger = 1 / (1 + odds)
            out[i], slope[i] = odds * larger if a[i] < 0 else larger, odds * larger * larger
    elif operation == RowOperation.LOG_SIGMOID:
        for i in range(count):
            out[i], slope[i] = compute_log_sigmoid(a[i])
    elif operation == RowOperation.NORMAL_CDF:
        for i in range(count):
            out[i], slope[i] = compute_normal_cdf(a[i])
    elif operation == RowOperation.LOG_NORMAL_CDF:
        for i in range(count):
            out[i], slope[i] = compute_log_normal_cdf(a[i])
    elif operation == RowOperation.LOG1MEXP:
        for i in range(count):
            out[i], slope[i] = compute_log1mexp(a[i])
    elif operation == RowOperation.LOG_GAMMA:
        for i in range(count):
            out[i], slope[i] = compute_log_gamma(a[i])
        for i in range(count):
            if not a[i] > 0:
                out[i], slope[i] = math.lgamma(a[i]), 0.0
    elif operation == RowOperation.ABS:
        for i in range(count):
            out[i], slope[i] = abs(a[i]), -1.0 if a[i] < 0 else 1.0
    elif operation == RowOperation.SIN:
        for i in range(count):
            out[i], slope[i] = math.sin(a[i]), math.cos(a[i])
    elif operation == RowOperation.COS:
        for i in range(count):
            out[i], slope[i] = math.cos(a[i]), -math.sin(a[i])
    else:
        for i in range(count):
            out[i], slope[i] = math.atan(a[i]), 1 / (1 + a[i] * a[i])


@compile_cached
def apply_multiary(operation: int, active: int, a: Floats, b: Floats, c: Floats, out: Floats) -> None:
    """Write the values and the partial derivatives of a function of two or three arguments."""
    count, by_a, by_b, by_c = len(a), out[2 * BLOCK_SIZE :], out[3 * BLOCK_SIZE :], out[4 * BLOCK_SIZE :]
    if operation == RowOperation.LOG_ADD_EXP:
        for i in range(count):
            log_fraction, by_smaller = compute_log_sigmoid(0.0 if a[i] == b[i] else abs(a[i] - b[i]))
            out[i] = (b[i] if a[i] < b[i] else a[i]) - log_fraction
            by_a[i], by_b[i] = (by_smaller, 1 - by_smaller) if a[i] < b[i] else (1 - by_smaller, by_smaller)
    elif operation == RowOperation.LOG_RISING:
        for i in range(count):
            out[i], by_b[i] = compute_log_gamma(a[i] + b[i])
        for i in range(count):
            value, slope = compute_log_gamma(a[i])
            out[i], by_a[i] = out[i] - value, by_b[i] - slope
        for i in range(count):
            if a[i] > MIN_STIRLING_START:
                end, log_ratio = a[i] + b[i], math.log1p(b[i] / a[i])
                out[i] = (a[i] - 0.5) * log_ratio + b[i] * (math.log(end) - 1) - b[i] / (12 * a[i] * end)
                by_a[i] = log_ratio + b[i] / (2 * a[i] * end)
    elif operation == RowOperation.MAXIMUM:
        for i in range(count):
            out[i], by_a[i], by_b[i] = (b[i], 0.0, 1.0) if a[i] < b[i] or b[i] != b[i] else (a[i], 1.0, 0.0)
    elif operation == RowOperation.SWITCH:
        for i in range(count):
            out[i], by_b[i], by_c[i] = (b[i], 1.0, 0.0) if a[i] != 0 else (c[i], 0.0, 1.0)
    elif operation == RowOperation.POWER:
        for i in range(count):
            value = a[i] ** b[i]
            out[i], by_a[i], by_b[i] = value, b[i] * a[i] ** (b[i] - 1), value * math.log(a[i]) if value else 0.0
    elif operation == RowOperation.LOG_GAMMA_CDF:
        for i in range(count):
            value, step = compute_log_gamma_cdf(a[i], b[i]), 1e-5 * a[i]
            out[i], by_b[i] = value, math.exp((a[i] - 1) * math.log(b[i]) - b[i] - math.lgamma(a[i]) - value)
            if active & 1:
                by_a[i] = (compute_log_gamma_cdf(a[i] + step, b[i]) - compute_log_gamma_cdf(a[i] - step, b[i])) / (
                    2 * step
                )
    else:
        for i in range(count):
            alpha, beta, x = a[i], b[i], c[i]
            value = compute_log_beta_cdf(alpha, beta, x)
            log_beta = math.lgamma(alpha) + math.lgamma(beta) - math.lgamma(alpha + beta)
            out[i], by_c[i] = (
                value,
                math.exp((alpha - 1) * math.log(x) + (beta - 1) * math.log1p(-x) - log_beta - value),
            )
            if active & 1:
                change = compute_log_beta_cdf(alpha * 1.00001, beta, x) - compute_log_beta_cdf(alpha * 0.99999, beta, x)
                by_a[i] = change / (2e-5 * alpha)
            if active & 2:
                change = compute_log_beta_cdf(alpha, beta * 1.00001, x) - compute_log_beta_cdf(alpha, beta * 0.99999, x)
                by_b[i] = change / (2e-5 * beta)


@compile_inline
def _is_arithmetic(operation: int) -> bool:
    is_comparison = RowOperation.LESS <= operation <= RowOperation.EQUAL
    return operation <= RowOperation.MULTIPLY or is_comparison or operation == RowOperation.FLOOR


@compile_inline
def _is_multiary(operation: int) -> bool:
    is_special = RowOperation.LOG_RISING <= operation <= RowOperation.POWER or operation == RowOperation.LOG_ADD_EXP
    return is_special or operation == RowOperation.MAXIMUM or operation == RowOperation.SWITCH


@compile_cached
def run_forward(tile: RowTile, start: int, count: int) -> None:
    """Fill the registers for `count` rows from row `start` of the tile, and clear their adjoints."""
    registers = tile.workspace
    for index in range(len(tile.program) // INSTRUCTION_SIZE):
        words, out = tile.program[index * INSTRUCTION_SIZE :], registers[index * REGISTER_SIZE :]
        operation = words[0]
        for i in range(count):
            out[BLOCK_SIZE + i] = 0.0
        if operation <= RowOperation.LOAD_PARAMETER:
            inputs = tile.eta if operation == RowOperation.LOAD_PREDICTOR else tile.parameters
            inputs = inputs[words[1] * TILE_SIZE + start :]
            for i in range(count):
                out[i] = inputs[i]
            continue
        a = registers[words[1] * REGISTER_SIZE :][:count]
        b, c = registers[words[2] * REGISTER_SIZE :], registers[words[3] * REGISTER_SIZE :]
        if _is_arithmetic(operation):
            apply_arithmetic(operation, _read_float(words[5:]), _read_float(words[7:]), a, b, c, out)
        elif _is_multiary(operation):
            apply_multiary(operation, words[4], a, b, c, out)
        else:
            apply_unary(operation, a, out, out[2 * BLOCK_SIZE :])


@compile_cached
def run_reverse(tile: RowTile, start: int, count: int, score: Floats) -> None:
    """Propagate the adjoints of the last register to `score`. A branch that is not taken adds 0, even if it is NaN."""
    registers = tile.workspace
    for index in range(len(tile.program) // INSTRUCTION_SIZE - 1, -1, -1):
        words, adjoints = tile.program[index * INSTRUCTION_SIZE :], registers[index * REGISTER_SIZE + BLOCK_SIZE :]
        operation = words[0]
        if operation == RowOperation.LOAD_PREDICTOR:
            out = score[words[1] * TILE_SIZE + start :]
            for i in range(count):
                out[i] = adjoints[i]
        for argument in range(3):
            if not words[4] >> argument & 1:
                continue
            out = registers[words[1 + argument] * REGISTER_SIZE + BLOCK_SIZE :]
            if operation <= RowOperation.ADD_SCALED:
                scale = _read_float(words[5:]) if argument == 0 else 1.0
                for i in range(count):
                    out[i] += scale * adjoints[i]
                continue
            is_product = operation == RowOperation.MULTIPLY
            slopes = (
                registers[words[2 - argument] * REGISTER_SIZE :]
                if is_product
                else adjoints[(1 + argument) * BLOCK_SIZE :]
            )
            for i in range(count):
                adjoint, slope = adjoints[i], slopes[i]
                out[i] += adjoint * slope if (adjoint != 0) & (slope != 0) else 0.0


@compile_cached
def run_program(tile: RowTile, values: Floats, score: Floats) -> float:
    """Write each row's log density to `values`. Return their sum, weighted by parameter 0, and write its gradient."""
    total, result = 0.0, tile.workspace[(len(tile.program) // INSTRUCTION_SIZE - 1) * REGISTER_SIZE :]
    for start in range(0, tile.row_count, BLOCK_SIZE):
        count, multiplicities = min(BLOCK_SIZE, tile.row_count - start), tile.parameters[start:]
        run_forward(tile, start, count)
        for i in range(count):
            total += multiplicities[i] * result[i]
            values[start + i], result[BLOCK_SIZE + i] = result[i], multiplicities[i]
        run_reverse(tile, start, count, score)
    return total


@compile_cached
def compute_score_differences(tile: RowTile, buffers: Floats) -> None:
    """Write the negative Hessian to the tile's weights, by central differences of the score."""
    count, saved, steps, score = tile.row_count, buffers[TILE_SIZE:], buffers[2 * TILE_SIZE :], buffers[3 * TILE_SIZE :]
    for k in range(tile.predictor_count):
        eta, typical = tile.eta[k * TILE_SIZE :], 0.0
        for i in range(count):
            saved[i] = eta[i]
            typical += abs(eta[i]) / count
        for i in range(count):
            steps[i] = max(RELATIVE_STEP * (abs(saved[i]) + typical), MIN_STEP)
        for sign in (-1.0, 1.0):
            for i in range(count):
                eta[i] = saved[i] + sign * steps[i]
            run_program(tile, buffers, score)
            for other in range(k + 1):
                weights = tile.weights[(k * (k + 1) // 2 + other) * TILE_SIZE :]
                for i in range(count):
                    shifted = score[other * TILE_SIZE + i]
                    difference = (weights[i] - shifted) / (2 * steps[i])
                    weights[i] = shifted if sign < 0 else difference if abs(difference) < math.inf else 0.0
        for i in range(count):
            eta[i] = saved[i]


@compile_cached
def make_weights_positive(tile: RowTile, radii: Floats) -> None:
    """Clip the diagonal at 0, and shrink the correlations until the rescaled matrix is diagonally dominant."""
    weights, size = tile.weights, tile.predictor_count
    for i in range(tile.row_count):
        for k in range(size):
            index = k * (k + 3) // 2 * TILE_SIZE + i
            weights[index], radii[k] = max(weights[index], 0.0), 0.0
        for is_shrinking in (False, True):
            for k in range(size):
                for other in range(k):
                    index = (k * (k + 1) // 2 + other) * TILE_SIZE + i
                    product = (
                        weights[k * (k + 3) // 2 * TILE_SIZE + i] * weights[other * (other + 3) // 2 * TILE_SIZE + i]
                    )
                    if is_shrinking:
                        weights[index] /= math.sqrt(max(radii[k], 1.0) * max(radii[other], 1.0))
                    elif product > 0:
                        correlation = abs(weights[index]) / math.sqrt(product)
                        radii[k] += correlation
                        radii[other] += correlation
                    else:
                        weights[index] = 0.0


@compile_cached
def evaluate_program_rows(tile: RowTile, weight_kind: int) -> float:
    """If no curvature is requested, the first quantity of the weights gets each row's log density."""
    buffers = tile.workspace[len(tile.program) // INSTRUCTION_SIZE * REGISTER_SIZE :]
    if weight_kind != WeightKind.NONE:
        compute_score_differences(tile, buffers)
    if weight_kind == WeightKind.POSITIVE:
        make_weights_positive(tile, buffers)
    return run_program(tile, tile.weights if weight_kind == WeightKind.NONE else buffers, tile.score)
