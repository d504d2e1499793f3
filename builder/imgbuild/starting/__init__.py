"""`imgbuild init`: a spec for the project in this folder, from the files that it already has."""

from imgbuild.starting.writing import Started, init_spec

__all__ = ["Started", "init_spec"]
