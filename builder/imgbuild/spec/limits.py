"""How large a spec may be. Each limit is far above real use, and bounds the time that a refusal takes."""

SPEC_BYTES = 256 * 1024
PACKAGES_BYTES = 64 * 1024
REQUIREMENTS_BYTES = 4 * 1024 * 1024
NESTING = 16
VALUES = 10_000
"""Keys and values in one file, with each alias counted at its expanded size."""
EXPANDED_CHARACTERS = 1024 * 1024
EXTENDS_DEPTH = 32
REQUIREMENTS_FILES = 64
VALUE_BYTES = 16 * 1024
"""A Dockerfile line ends at 64 KiB, and quoting can triple a value."""
FOLDER_DEPTH = 200
"""In a copied folder or a local package. Python's own functions recurse to make or remove a tree."""
