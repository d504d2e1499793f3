"""OCI images: the cache's store, reading from layers, exports, and the client for registries."""
