"""What releases of OpenCV need beyond their metadata."""

from itertools import combinations

from imgbuild.frameworks.model import Rules, Substitute

# Each installs cv2. contrib has all of the plain build's functions, and headless needs no X11.
_BEST_FIRST = (
    "opencv-contrib-python-headless",
    "opencv-contrib-python",
    "opencv-python-headless",
    "opencv-python",
)

RULES = Rules(
    substitutes=tuple(
        Substitute(loser, winner, "contrib" if "contrib" in winner else "headless")
        for winner, loser in combinations(_BEST_FIRST, 2)
    )
)
