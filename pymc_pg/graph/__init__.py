"""Proofs about PyTensor graphs: which values are affine or quadratic in the coefficients."""
