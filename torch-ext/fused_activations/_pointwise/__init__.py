"""The activations, unary and gated, with their derivatives of every order."""
