"""Scaled FP8 and FP4: the outputs of `gated_fp8` and `gated_quantized`, and the FP8 cache."""
