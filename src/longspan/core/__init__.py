"""Argument checks, packed ranges and backend choice. Importing these needs torch alone."""
