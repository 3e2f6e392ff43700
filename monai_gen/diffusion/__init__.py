"""Noise processes and solvers: tensors in, tensors out."""
