"""Downloads on the host, through the indexes and the network settings that the user already has."""
