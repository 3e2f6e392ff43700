# A model folder's networks, for other tools. docs/exchange.md describes the formats.
model_dir: output/model
weights_dir: exported
weight_format: npy        # npy, c or onnx
int8: false               # for npy and c: a quarter of the storage, and no faster
output_size: null         # the image size that ONNX graphs are for; null is the model's default

imports: []
initialize: [$import monai_gen, $monai_gen.runner.prepare()]
run: ["@exported"]

exported:
  _target_: monai_gen.exchange.export_model
  model_dir: "@model_dir"
  weights_dir: "@weights_dir"
  weight_format: "@weight_format"
  int8: "@int8"
  output_size: "@output_size"
