"""Fit one model by several methods, and compare their results and run times."""

from pymc_pg.comparison.result import Comparison
from pymc_pg.comparison.runner import compare

__all__ = ["Comparison", "compare"]
