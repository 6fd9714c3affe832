"""Activations joined with the matrix products around them."""
