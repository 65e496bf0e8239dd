"""The first call in a new process that has imported PyMC, with empty compile caches and then with full ones."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

SAMPLER_NAMES = ["pg.sample", "step", "nutpie"]


def measure_first_call(sampler_name, cache_directory):
    environment = os.environ | {
        "NUMBA_CACHE_DIR": f"{cache_directory}/numba",
        "PYTENSOR_FLAGS": f"base_compiledir={cache_directory}/pytensor",
    }
    command = [sys.executable, Path(__file__).with_name("first_call.py"), sampler_name]
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    return float(output.splitlines()[-1])


def measure_first_calls():
    for name in SAMPLER_NAMES:
        with tempfile.TemporaryDirectory() as cache_directory:
            yield {
                "Sampler": name,
                "Empty caches, s": measure_first_call(name, cache_directory),
                "Full caches, s": measure_first_call(name, cache_directory),
            }
