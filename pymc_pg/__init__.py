"""Pólya-Gamma Gibbs sampling and Laplace fits for unchanged PyMC models."""

import lazy_loader

# The public names are listed in __init__.pyi. Each is imported when first used, since numba and SciPy load slowly.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
