"""OCI images on disk: the cache's store, reading from layers, and exports."""
