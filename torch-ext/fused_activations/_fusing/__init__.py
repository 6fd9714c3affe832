"""`fuse` and the layers: they recognise what a module computes, and run our code in its place.

tracing.py runs a method on symbols, and sees the outside world only through facts (facts.py).
matching.py finds an activation among the traced steps, with the help of algebra.py, and
placement.py decides which projections go with it. program.py writes the steps out again as a
function, with our operation in their place, and guards.py writes a function that checks the facts.
runner.py chooses between that program and the module's own code on each call, and attachment.py
ties a runner to a module. methods.py and outlining.py find the code to trace where that is not a
whole `forward`. resumption.py finishes a call during which a child has changed the module.

Two kinds of code cannot be traced, and are tried out instead (trials.py): peft's LoRA layers, which
lora.py reads for adapted_calls.py, and the forward of transformers' experts (experts.py).
"""
