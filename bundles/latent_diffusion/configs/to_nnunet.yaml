# Exports real cases and samples as an nnU-Net v2 data set, with folds that keep patients apart.

# === Usual settings
data: null   # The real cases, as a folder or a data list.
samples: null   # The samples, as a folder or a data list; null exports the real cases alone.
output_dir: nnUNet_raw/Dataset001_Synthetic  # The folder that the results go to.
model_dir: $None   # The generator, to tell which patients it saw; unset, the one beside the samples.
num_folds: null             # Number of nnU-Net folds; null is the data's fold column, or 5.

# === Further settings: the run
seed: 0                     # The seed of the weights, the split, training noise and samples.
device: cpu   # Ranks under torchrun join each other on this device.

# === Further settings: data
data_root: null             # The folder where a list's relative paths start; null is the list's own.
image_pattern: null         # Where the scans lie under data, such as {patient}/{contrast}.nii.gz.
label_pattern: null         # Where the labels lie under data, such as {patient}/masks/{label}.nrrd.
modality: null              # The modality, such as ct or mri_t1; null is the data's or the model's.
channels: null              # The contrasts to use, by name or counted from 0; null is all.
group_by: null              # A column, or a regular expression on names, that tells patients apart.

# === Further settings: labels and columns
label_names: null           # A table of label ids and names, or a file with one.
aliases: {}                 # Names that are read as another label, such as {GTV_1: GTV}.
label_order: []             # Labels that win where masks overlap, the last over all others.
drop_labels: []             # Names of labels to read as background.

# === Further settings: generation
save_labels: null           # The labels to keep in the saved masks; null is all.

# === Further settings: exports
trust_untraced: false       # Let nnU-Net train on samples whose source is not in the data.
generator_saw_other_patients: false  # Your word that the generator saw none of these patients.

# === Imports
package:
  - $import monai_gen
  - $from pathlib import Path

imports: []   # your own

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

# === What MONAI's runner evaluates
finalize: [$monai_gen.distributed.stop()]
run: [$monai_gen.runner.build('exported')]
