"""Views of a whole folder of specs: the bake file, the CI matrix and the catalog."""
