# Your own masks to a model's labels, by name, with the body label added from the CT.
data: null                # a data list or Decathlon folder of CTs and masks, or one CT
label: null               # that one CT's mask
data_root: null
image_pattern: null       # where the CTs are under data, such as "{patient}/ct.nii.gz"
label_pattern: null       # where their masks are, such as "{patient}/segmentations/{label}.nii.gz"
output_dir: mapped_masks
label_names: null         # your table of ids and names; null reads the data's own, or TotalSegmentator's extension
aliases: {}               # your names that do not match by themselves, such as {lesion: hepatic tumor}
keep_unmatched: false     # give other names free ids, for fine-tuning, rather than dropping them
add_body: true
base_model: null          # map to this model's labels; null is MAISI's CT vocabulary

imports: []
initialize: [$import monai_gen, $monai_gen.runner.prepare()]
run: ["@mapped"]

data_list:
  _target_: monai_gen.data.read_data_list
  source: "@data"
  label: "@label"
  data_root: "@data_root"
  image_pattern: "@image_pattern"
  label_pattern: "@label_pattern"
  modality: ct

mapper:
  _target_: monai_gen.data.LabelMapper
  target: $@base_model and monai_gen.weights.ModelFolder.open(@base_model).manifest.labels.names
  aliases: "@aliases"
  keep_unmatched: "@keep_unmatched"

mapped:
  _target_: monai_gen.data.map_masks
  data_list: "@data_list"
  mapper: "@mapper"
  output_dir: "@output_dir"
  label_names: "@label_names"
  add_body: "@add_body"
