"""Activations joined with the matrix products around them.

whole.py is the operation behind `gated_mlp` and `mlp`. It joins two halves: projections.py goes
from x to the activation, and gated_linear.py from there to the output, with backprojection.py as
its backward. For keep="input", recomputation.py and tiled.py take a few thousand tokens at a time.
on_triton.py chooses between the vendor's matrix products and ours, which hopper.py and
few_tokens.py launch. low_rank.py and masked.py have the arithmetic of LoRA's adapters, and
adapted_linear.py is the second half for a down projection that has some.
"""
