"""Weights for other tools: NumPy arrays, int8, C source and ONNX."""

from monai_gen.exchange.arrays import load_arrays, save_arrays
from monai_gen.exchange.c_source import save_c_source

__all__ = ["load_arrays", "save_arrays", "save_c_source"]
