"""Small images, built by imgbuild."""
