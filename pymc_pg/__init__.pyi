from .api.diagnose import diagnose
from .api.ep import fit_ep
from .api.explain import explain
from .api.laplace import fit_laplace
from .api.sample import sample
from .api.step import PolyaGammaGibbs
from .api.variational import fit_variational
from .comparison import Comparison, compare
from .errors import (
    DensityMismatchError,
    ImproperPosteriorError,
    MemoryLimitError,
    PoorFitWarning,
    UnsupportedModelError,
)
from .numerics.polya_gamma import draw_polya_gamma

__all__ = [
    "Comparison",
    "DensityMismatchError",
    "ImproperPosteriorError",
    "MemoryLimitError",
    "PolyaGammaGibbs",
    "PoorFitWarning",
    "UnsupportedModelError",
    "compare",
    "diagnose",
    "draw_polya_gamma",
    "explain",
    "fit_ep",
    "fit_laplace",
    "fit_variational",
    "sample",
]
