"""The self-check behind `python -m longspan`."""
