"""cuDNN's front end."""
