from support.layers import store

__all__ = ["store"]
