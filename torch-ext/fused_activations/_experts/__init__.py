"""`gated_experts`: a gated MLP for each expert, on the tokens that have chosen it.

whole.py is the operation. It is made of steps, each an operation of its own: routing.py sorts the
slots and moves rows, grouped.py has the matrix products, and activation.py the pass between them.
halves.py puts the steps together, forward and backward.
"""
