"""An image as a folder of files, on which containers run with no import into an engine."""
