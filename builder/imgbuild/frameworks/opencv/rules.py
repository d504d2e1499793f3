"""What releases of OpenCV need beyond their metadata."""

from imgbuild.frameworks.model import Rules, Substitute

RULES = Rules(substitutes=(Substitute("opencv-python", "opencv-python-headless", "headless"),))
