"""Other libraries' code that cannot be traced, and is tried out instead (trials.py).

lora.py reads peft's LoRA layers, and linears.py the plain and 4-bit layers beneath them. experts.py
takes over the forward of transformers' experts.
"""
