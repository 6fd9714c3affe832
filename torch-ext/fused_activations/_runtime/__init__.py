"""Runs any operation: picks its mode and backend, caches its plans, and launches its kernels."""

from . import graph  # noqa: F401  (Importing it registers our two operations with torch.)
