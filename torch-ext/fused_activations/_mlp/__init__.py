"""An MLP as one operation, with or without LoRA.

passes.py has its forward and its backward, which are made of the linear layers in linear.py and of
the steps in epilogues.py. Those fuse the activation into a GEMM where a kernel for that is faster:
hopper.py and few_tokens.py launch the kernels. adapters.py and masked.py have LoRA's own kernels.
function.py runs the passes under autograd, for the experts too. functional.py has the public calls.
"""
