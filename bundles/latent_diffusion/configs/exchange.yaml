# Exports a model folder's networks for other tools, as NumPy arrays, C source or ONNX graphs.

# === Usual settings
model_dir: output/model     # The model folder.
weights_dir: exported       # The folder of exported weights, or of MAISI's files.
weight_format: npy          # The format of exported weights: npy, c or onnx.
int8: false                 # Export npy or c weights in 8 bits, for a quarter of the storage.
output_size: null   # The image size that ONNX graphs are for; null is the model's.

# === Imports
package:
  - $import monai_gen
  - $from pathlib import Path

imports: []   # your own

# === The work
exported:
  _target_: monai_gen.exchange.models.export_model
  model_dir: "@model_dir"
  weights_dir: "@weights_dir"
  weight_format: "@weight_format"
  int8: "@int8"
  output_size: "@output_size"

# === What MONAI's runner evaluates
run: [$monai_gen.runner.build('exported')]
