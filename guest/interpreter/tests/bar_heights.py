"""Prints the heights of the red bars in a PNG, given the height of the tallest."""

import itertools
import sys

import numpy
from PIL import Image

image = Image.open(sys.argv[1], formats=["PNG"]).convert("RGB")
columns = (numpy.asarray(image) == (255, 0, 0)).all(axis=2).sum(axis=0).tolist()
bars = [max(run) for is_bar, run in itertools.groupby(columns, bool) if is_bar]
print([round(bar / max(bars) * int(sys.argv[2])) for bar in bars])
