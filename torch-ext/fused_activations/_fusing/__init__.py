"""Recognises what a module computes, and runs our code in its place."""
