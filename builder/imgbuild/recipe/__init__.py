"""The one description of an image: its parts in order, and its config. `render` and `build` both read it."""
