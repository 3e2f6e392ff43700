"""Weights for other tools: NumPy arrays, int8, C source and ONNX."""

from monai_gen.exchange.arrays import load_arrays, save_arrays
from monai_gen.exchange.c_source import save_c_source
from monai_gen.exchange.models import export_model, restore_model
from monai_gen.exchange.networks import Networks

__all__ = ["Networks", "export_model", "load_arrays", "restore_model", "save_arrays", "save_c_source"]
