"""Other libraries' code that cannot be traced, and is tried out instead (trials.py).

lora.py reads peft's LoRA layers, and experts.py takes over the forward of transformers' experts.
"""
