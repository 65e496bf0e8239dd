"""Run the examples, and save their figures in docs/figures. Name some examples to run only those."""

import runpy
import sys
from contextlib import chdir
from pathlib import Path

import matplotlib.pyplot as plt
from PIL import Image

ROOT = Path(__file__).resolve().parent.parent
COLOR_COUNT = 128  # a palette makes the files about a third as large


def build_figure(name: str) -> None:
    with chdir(ROOT / "docs" / "figures"):
        runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
        plt.close("all")
        image = Image.open(f"{name}.png").convert("RGB")
        image.quantize(COLOR_COUNT, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE).save(
            f"{name}.png", optimize=True
        )


if __name__ == "__main__":
    for name in sys.argv[1:] or sorted(path.stem for path in ROOT.glob("examples/*.py")):
        build_figure(name)
