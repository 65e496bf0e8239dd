"""One module for each likelihood, with its matchers and its density.

Importing this package imports all its modules, in alphabetical order, which registers their matchers.
"""

from importlib import import_module
from pkgutil import iter_modules

for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
