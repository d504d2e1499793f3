"""What a wheel says of its needs before it is downloaded: its metadata, its file names and its binaries."""
