"""What releases of triton need beyond their metadata."""

from imgbuild.frameworks.model import Rules

RULES = Rules(companions=("triton",))
