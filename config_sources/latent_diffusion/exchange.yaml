# Exports a model folder's networks for other tools, as NumPy arrays, C source or ONNX graphs.
model_dir: output/model
weights_dir: exported
weight_format: npy
int8: false
output_size: null   # The image size that ONNX graphs are for; null is the model's.

#: use parts/start.yaml

# === The work
exported:
  _target_: monai_gen.exchange.models.export_model
  model_dir: "@model_dir"
  weights_dir: "@weights_dir"
  weight_format: "@weight_format"
  int8: "@int8"
  output_size: "@output_size"

#: use parts/task.yaml TASK=exported
