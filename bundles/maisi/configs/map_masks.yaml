# Maps your own masks to a model's labels by name, and adds the body label from the CT.

# === Usual settings
data: null   # A data list or folder of CTs and masks, or one CT.
label: null                 # The label map of a single scan.
output_dir: mapped_masks    # The folder that the results go to.
label_names: null           # A table of label ids and names, or a file with one.
aliases: {}                 # Names that are read as another label, such as {GTV_1: GTV}.
keep_unmatched: false       # Give labels that the model does not know free ids, and do not drop them.
base_model: null   # The model whose labels to map to; null is MAISI's CT vocabulary.

# === Further settings: data
data_root: null             # The folder where a list's relative paths start; null is the list's own.
image_pattern: null         # Where the scans lie under data, such as {patient}/{contrast}.nii.gz.
label_pattern: null         # Where the labels lie under data, such as {patient}/masks/{label}.nrrd.

# === Imports
package:
  - $import monai_gen
  - $from pathlib import Path

imports: []   # your own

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

# === What MONAI's runner evaluates
run: [$monai_gen.runner.build('mapped')]
