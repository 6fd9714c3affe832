"""Activations joined with the matrix products around them.

whole.py is the operation behind `gated_mlp` and `mlp`. It joins two halves: projections.py, from x
to the activation, and gated_linear.py, from there to the output, whose backward is backprojection.py.
With keep="input", tiled.py runs them on a few thousand tokens at a time. on_triton.py chooses
between our own matrix products and the vendor's.
"""
