"""Imported by multiprocessing's fork server, so that the workers of `pm.sample` start with everything loaded."""

import gc

import pymc_pg.api.step  # noqa: F401
from pymc_pg.runtime.jit import load_cached_functions

load_cached_functions()
gc.freeze()  # a worker's first full collection would copy every page of the server
