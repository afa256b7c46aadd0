"""Ways into other libraries. Importing this package loads none of them."""
