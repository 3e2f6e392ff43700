# Real cases and samples as an nnU-Net v2 data set, with folds that keep patients apart. docs/nnunet.md explains it.
data: null                # the real cases: a Decathlon or nnU-Net folder, or a data list
samples: null             # a samples' folder or a data list; null exports the real cases alone, with the same folds
output_dir: nnUNet_raw/Dataset001_Synthetic
model_dir: $None          # the generator, to tell which patients it saw; unset, the one beside the samples
generator_saw_other_patients: false   # your word that its unknown training scans are of none of these patients

data_root: null           # where a list's relative paths start; null is the list's folder
image_pattern: null       # where the scans are under data, as a path with {patient}, {case}, {contrast} and *
label_pattern: null       # where the labels are under data, as a path with {patient}, {case}, {label} and *
modality: null            # such as ct or mri_t1; null takes it from the data or the samples
channels: null            # which of the data's channels to use
label_names: null         # a table of the data's ids and names, or a file with one
label_order: []           # names that win where masks overlap, the last over all
drop_labels: []           # names in the data's masks to read as background
aliases: {}               # label names, each with the label that it is read as, such as {GTV_1: GTV}
save_labels: null         # by name or by the data's id; null keeps the data's
clear_background: null    # set samples to zero outside their tissue; null does so if the real scans are

group_by: null            # a column or a regular expression; null is the generator's
num_folds: null           # null is the data's fold column, or else 5, the first being its validation list or the generator's
seed: 0
trust_untraced: false     # train on samples whose source is not in the data

imports: []
initialize: [$import monai_gen, $monai_gen.runner.prepare()]
run: ["@exported"]
finalize: [$monai_gen.distributed.stop()]
device: cpu               # With these two, ranks under torchrun join each other.
precision: fp32
also_declared: ["@device", "@precision"]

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
  _target_: monai_gen.nnunet.examine_real_cases
  data_list: "@data_list"
  label_names: "@label_names"

synthetic_cases:
  _target_: monai_gen.nnunet.examine_samples
  sample_list: "@sample_list"

generator:
  _target_: monai_gen.nnunet.find_generator
  samples: "@samples"
  model_dir: "@model_dir"
  other_patients: "@generator_saw_other_patients"

patients:
  _target_: monai_gen.nnunet.trace_patients
  real: "@real_cases"
  samples: "@synthetic_cases"
  group_by: "@group_by"
  generator: "@generator"

folds:
  _target_: monai_gen.nnunet.make_folds
  real: "@real_cases"
  patients: "@patients"
  num_folds: "@num_folds"
  seed: "@seed"
  trust_untraced: "@trust_untraced"
  generator: "@generator"

label_table:
  _target_: monai_gen.nnunet.match_labels
  real: "@real_cases"
  samples: "@synthetic_cases"
  keep: "@save_labels"

channel_table:
  _target_: monai_gen.nnunet.match_channels
  real: "@real_cases"
  samples: "@synthetic_cases"

background_removal:
  _target_: monai_gen.nnunet.BackgroundRemoval
  enabled: "@clear_background"

exported:
  _target_: monai_gen.nnunet.export_dataset
  folder: $monai_gen.nnunet.DatasetFolder(@output_dir)
  real: "@real_cases"
  samples: "@synthetic_cases"
  patients: "@patients"
  labels: "@label_table"
  channels: "@channel_table"
  folds: "@folds"
  background: "@background_removal"
