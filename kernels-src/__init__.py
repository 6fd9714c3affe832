"""Triton device code. Importing any module here needs Triton."""
