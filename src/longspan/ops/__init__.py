"""One package per operator; each is entered through its `api` module."""
