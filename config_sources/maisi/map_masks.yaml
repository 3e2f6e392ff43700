# Maps your own masks to a model's labels by name, and adds the body label from the CT.
data: null   # A data list or folder of CTs and masks, or one CT.
label: null
output_dir: mapped_masks
label_names: null
aliases: {}
keep_unmatched: false
base_model: null   # The model whose labels to map to; null is MAISI's CT vocabulary.

#: use parts/start.yaml

# === The work
data_list:
  _target_: monai_gen.data.read_data_list
  source: "@data"
  label: "@label"
  data_root: "@data_root"
  image_pattern: "@image_pattern"
  label_pattern: "@label_pattern"
  modality: ct

mapper:
  _target_: monai_gen.data.labels.mapping.LabelMapper
  target: $@base_model and monai_gen.weights.ModelFolder.open(@base_model).manifest.labels.names
  aliases: "@aliases"
  keep_unmatched: "@keep_unmatched"

mapped:
  _target_: monai_gen.data.labels.mapping.map_masks
  data_list: "@data_list"
  mapper: "@mapper"
  output_dir: "@output_dir"
  label_names: "@label_names"
  add_body: true

#: use parts/task.yaml TASK=mapped
