"""Ways into other libraries. Each module imports its host, if at all, when it is itself imported."""
