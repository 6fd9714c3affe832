"""Finds out what a module's method computes.

tracing.py runs the method on symbols, and sees the outside world only through facts (facts.py).
matching.py finds an activation among the traced steps, with the help of algebra.py. methods.py and
outlining.py find the code to trace where that is not a whole `forward`.
"""
