"""DEFLATE streams, which are copied from a zip into a gzip file without being compressed again."""
