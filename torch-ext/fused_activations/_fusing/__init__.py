"""`fuse` and the layers: they recognise what a module computes, and run our code in its place.

tracing.py runs a method on a symbol, and matching.py turns the trace into a recipe. recognition.py
feeds those two with facts about a real module, and guards.py notices when a fact has changed.
forward.py runs the recipe.
"""
