"""One rule for each Op that can be followed exactly. Importing this package registers them all."""

from pymc_pg.graph.rules import elementwise, linalg, linear
from pymc_pg.graph.rules import indexing as movement
from pymc_pg.graph.rules.registry import find_rule

__all__ = ["elementwise", "find_rule", "linalg", "linear", "movement"]
