"""The errors that pymc_pg raises about a model."""


class UnsupportedModelError(ValueError):
    """The model does not have a form that the method can handle exactly.

    The message names the variable, the cause and the remedy.
    """


class DensityMismatchError(UnsupportedModelError):
    """The log density that was derived from the model differs from `model.logp` at a test point."""


class MemoryLimitError(UnsupportedModelError):
    """An array that the method needs would take more than half of the machine's memory."""


class ImproperPosteriorError(ValueError):
    """The posterior has infinite mass: neither the data nor the prior bound some direction."""


class PoorFitWarning(UserWarning):
    """A marginal of an approximation differs from the posterior's, or the check cannot confirm that none does."""
