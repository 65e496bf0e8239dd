"""Random draws from the Pólya-Gamma distribution, for every shape b and tilt z."""

from pymc_pg.numerics.polya_gamma.dispatch import fill_polya_gamma
from pymc_pg.numerics.polya_gamma.draw import draw_polya_gamma

__all__ = ["draw_polya_gamma", "fill_polya_gamma"]
