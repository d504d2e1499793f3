"""What a wheel is built from: archives, git repositories and folders. Nothing here runs their code."""
