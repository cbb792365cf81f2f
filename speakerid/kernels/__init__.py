"""Compiled loops, and the SIMD vector type that they use."""
