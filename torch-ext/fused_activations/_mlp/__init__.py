"""An MLP as one operation, with or without LoRA and 4-bit weights, and a LoRA layer as another.

passes.py has its forward and its backward, which are made of the linear layers in linear.py and of
the steps in epilogues.py. Those fuse the activation into a GEMM where a kernel for that is faster:
hopper.py and few_tokens.py launch the kernels. adapters.py and low_rank.py launch LoRA's own, and
masks.py draws its dropout. functional.py has the public calls.

The experts share the rest: function.py runs passes under autograd, tiles.py does so for
keep="input", and composite.py chooses between those and the plain expression.
"""
