"""What a command has of its machine: settings, the cache, files, HTTP, processes and threads."""
