"""Print the seconds that the sampler named on the command line takes on pima. `startup.py` runs this."""

import sys

from measure import time_call
from models import BUILDERS
from samplers import SAMPLERS, SETTINGS

if __name__ == "__main__":
    print(time_call(SAMPLERS[sys.argv[1]], BUILDERS["pima"](), **SETTINGS)[0])
