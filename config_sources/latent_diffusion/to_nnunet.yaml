# Exports real cases and samples as an nnU-Net v2 data set, with folds that keep patients apart.
data: null   # The real cases, as a folder or a data list.
samples: null   # The samples, as a folder or a data list; null exports the real cases alone.
output_dir: nnUNet_raw/Dataset001_Synthetic
model_dir: $None   # The generator, to tell which patients it saw; unset, the one beside the samples.
num_folds: null

#: use parts/start.yaml

# === The work
data_list:
  _target_: monai_gen.data.read_data_list
  source: "@data"
  modality: "@modality"
  channels: "@channels"
  data_root: "@data_root"
  label_order: "@label_order"
  drop_labels: "@drop_labels"
  image_pattern: "@image_pattern"
  label_pattern: "@label_pattern"
  aliases: "@aliases"

sample_list: $@samples and monai_gen.data.read_data_list(@samples)

real_cases:
  _target_: monai_gen.nnunet.cases.examine_real_cases
  data_list: "@data_list"
  label_names: "@label_names"

synthetic_cases:
  _target_: monai_gen.nnunet.cases.examine_samples
  sample_list: "@sample_list"

generator:
  _target_: monai_gen.nnunet.generator.find_generator
  samples: "@samples"
  model_dir: "@model_dir"
  other_patients: "@generator_saw_other_patients"

patients:
  _target_: monai_gen.nnunet.patients.trace_patients
  real: "@real_cases"
  samples: "@synthetic_cases"
  group_by: "@group_by"
  generator: "@generator"

folds:
  _target_: monai_gen.nnunet.folds.make_folds
  real: "@real_cases"
  patients: "@patients"
  num_folds: "@num_folds"
  seed: "@seed"
  trust_untraced: "@trust_untraced"
  generator: "@generator"

label_table:
  _target_: monai_gen.nnunet.labels.match_labels
  real: "@real_cases"
  samples: "@synthetic_cases"
  keep: "@save_labels"

channel_table:
  _target_: monai_gen.nnunet.channels.match_channels
  real: "@real_cases"
  samples: "@synthetic_cases"

exported:
  _target_: monai_gen.nnunet.export.export_dataset
  output_dir: "@output_dir"
  real: "@real_cases"
  samples: "@synthetic_cases"
  patients: "@patients"
  labels: "@label_table"
  channels: "@channel_table"
  folds: "@folds"
  clear_background: null   # null sets samples to zero outside their tissue if the real scans are

#: use parts/task.yaml TASK=exported
device: cpu   # Ranks under torchrun join each other on this device.
finalize: [$monai_gen.distributed.stop()]
