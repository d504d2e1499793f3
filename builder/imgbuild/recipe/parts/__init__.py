"""The kinds of part. `Recipe.parts` puts them in order."""
