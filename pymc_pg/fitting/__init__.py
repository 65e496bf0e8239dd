"""The parts of `fit_laplace` and `fit_variational` that know PyMC: models as targets, the check and the result."""
