"""FP8: `gated_fp8`'s output, and the cache that saves FP8 copies of inputs for backward."""
