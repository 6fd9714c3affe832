"""Turns a trace into the code that runs on each call.

placement.py decides which projections can go with the activation. program.py writes the steps out
again as a function that calls us, and guards.py writes one that checks the trace's facts. runner.py
chooses between that program and the module's own code. routes.py chooses what our call does for the
tensors that it meets. resumption.py finishes a call during which a child has changed the module.
adapters.py prepares LoRA's tensors for our call, and lora_runner.py runs a LoRA layer by itself.
"""
