"""`build --repair`: finds the constraints under which a build's failed imports pass."""

from imgbuild.repair.rounds import Repaired, repair_image

__all__ = ["Repaired", "repair_image"]
