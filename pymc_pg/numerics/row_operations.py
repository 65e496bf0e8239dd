"""The functions from which a row-wise log density is built."""

from enum import IntEnum


class RowOperation(IntEnum):
    """A function of the arguments a, b and c. In a row program, s and t are an instruction's two constants."""

    # Instructions of row programs alone.
    LOAD_PREDICTOR = 0
    LOAD_PARAMETER = 1
    CONSTANT = 2  # s
    AFFINE = 3  # s a + t
    ADD_SCALED = 4  # s a + b
    MULTIPLY = 5
    RECIPROCAL = 6
    EXPM1 = 7
    LOG1P = 8
    # Instructions, and factors of expressions.
    EXP = 9
    LOG = 10
    SIGMOID = 11
    LOG_SIGMOID = 12
    NORMAL_CDF = 13
    LOG_NORMAL_CDF = 14
    LOG1MEXP = 15  # log(1 − exp(a))
    LOG_ADD_EXP = 16
    LOG_GAMMA = 17
    LOG_RISING = 18  # log Γ(a + b) − log Γ(a)
    LOG_GAMMA_CDF = 19  # log P(a, b), of the regularized incomplete gamma function
    LOG_BETA_CDF = 20  # log I_c(a, b), of the regularized incomplete beta function
    POWER = 21
    ABS = 22
    MAXIMUM = 23
    LESS = 24
    LESS_EQUAL = 25
    EQUAL = 26
    SWITCH = 27  # b if a, otherwise c
    SIN = 28
    COS = 29
    ARCTAN = 30
    FLOOR = 31
    # Factors of expressions alone.
    IDENTITY = 32  # a sum that is one factor of a product
    LOG_SOFTMAX = 33  # a − log Σ exp, over any number of arguments
    PREDICTOR = 34
    PARAMETER = 35
    TOTAL = 36  # a long sum, whose summands are rows of their own
    CONSTRAINT = 37  # 1 if a condition holds in all of its own rows, otherwise 0
    LOG_NORMAL_INTERVAL = 38  # log(Φ(a) − Φ(b))
