"""`gated_experts`: a gated MLP for each expert, on the tokens that have chosen it.

passes.py has its forward and backward, which are sequences of steps: routing.py sorts the slots and
moves rows, grouped.py has the grouped GEMMs, and activation.py the pass between them. launches.py
and hopper.py work out the arguments of the GEMMs' kernels.
"""
