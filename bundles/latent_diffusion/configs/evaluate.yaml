# Writes report.html and report.json, on samples from this package or any other.

# === Usual settings
model_dir: $None if @samples else 'output/model'  # The model folder.
samples: null               # The samples, as a folder or data list; null is those beside the model.
data: null   # The real scans; null is those of the model's run.
train_data: null            # The training scans, if data has only the held-out ones.
output_dir: report          # The folder that the results go to.
# The measures that the report has.
measures: [features, intensity, spectrum, variety, masks, copies, usefulness, autoencoder]

# === Further settings: the run
stages: [evaluate]          # The stages to run.
seed: 0                     # The seed of the weights, the split, training noise and samples.
device: auto                # The device, such as cuda:1; auto takes CUDA, then MPS, then the CPU.
precision: auto             # The precision: auto, fp32, bf16 or fp16.
device_memory_gb: null      # GPU memory for batches and decoding; null is 80% of what is free.
memory_limit_gb: null       # Host memory for encoding and decoding; null is half of what is free.
scratch_dir: null           # A folder for what does not fit memory; null is the temporary one.

# === Further settings: data
image_pattern: null         # Where the scans lie under data, such as {patient}/{contrast}.nii.gz.
label_pattern: null         # Where the labels lie under data, such as {patient}/masks/{label}.nrrd.
modality: null              # The modality, such as ct or mri_t1; null is the data's or the model's.
channels: null              # The contrasts to use, by name or counted from 0; null is all.
spatial_dims: 3             # 3 for volumes, or 2 for pictures and the slices of stacks.
group_by: null              # A column, or a regular expression on names, that tells patients apart.

# === Further settings: labels and columns
aliases: {}                 # Names that are read as another label, such as {GTV_1: GTV}.

# === Further settings: generation
num_steps: null             # Number of sampling steps; null is the model's.
solver: null                # The solver: euler, multistep or tapered.

# === Further settings: the report
extractor: facebook/dinov2-small  # The Hugging Face image model behind the feature distances.
segmenter: null             # Your own segmenter for the report; null trains one.
segmenter_steps: 1000       # Number of optimiser steps of each segmenter.
report_cache: null          # Where reports share features and segmenters; null is OUTPUT_DIR/cache.

# === Imports
package:
  - $import monai_gen
  - $from pathlib import Path
  - $from monai_gen.exchange.networks import Networks

imports: []   # your own

# === The model
model: $@model_dir and monai_gen.weights.ModelFolder.open(@model_dir)

# === The inferer, and the way between images and latents
inferer:
  _target_: monai_gen.inferers.Sampler
  num_steps: $@num_steps or @model.manifest.sampling.num_steps
  solver: $@solver or @model.manifest.sampling.solver

# These two pass a volume through the autoencoder in slabs, exactly, and within the memory limits.
encoder:
  _target_: monai_gen.inferers.StreamingEncoder
  precision: "@precision"
  device_memory_gb: "@device_memory_gb"
  memory_limit_gb: "@memory_limit_gb"
  scratch_dir: "@scratch_dir"

decoder:
  _target_: monai_gen.inferers.StreamingDecoder
  precision: "@precision"
  device_memory_gb: "@device_memory_gb"
  memory_limit_gb: "@memory_limit_gb"
  scratch_dir: "@scratch_dir"

# === The evaluate stage: the report
real_scans:
  _target_: monai_gen.evaluation.real_scans.RealScans
  data: "@data"
  train_data: "@train_data"
  model: "@model"
  modality: "@modality"
  channels: "@channels"
  image_pattern: "@image_pattern"
  label_pattern: "@label_pattern"
  aliases: "@aliases"
  group_by: "@group_by"
  spatial_dims: "@spatial_dims"
  cache: $Path(@report_cache or Path(@output_dir, 'cache'), 'report')
  seed: "@seed"

study:
  _target_: monai_gen.evaluation.Study
  real: "@real_scans"
  samples: "@samples"
  max_scans: 200   # of each set; the search for copies and the segmenters take all
  seed: "@seed"

segmenter_network:
  _target_: monai_gen.segmentation.coarse_unet.CoarseUNet
  _mode_: callable
  channels: [24, 32, 64]

segmenter_augmentation:
  _target_: monai.transforms.Compose
  transforms:
    - _target_: monai.transforms.RandAffined
      keys: [image, label]
      mode: [bilinear, nearest]
      prob: 0.25
      rotate_range: [0.2, 0.2, 0.2]
      scale_range: [0.12, 0.12, 0.12]
      padding_mode: border
    - {_target_: monai.transforms.RandAdjustContrastd, keys: image, gamma: [0.75, 1.35], prob: 0.3}
    - {_target_: monai.transforms.RandScaleIntensityd, keys: image, factors: 0.1, prob: 0.3}
    - {_target_: monai.transforms.RandGaussianNoised, keys: image, std: 0.03, prob: 0.2}

segmenter_recipe:
  _target_: monai_gen.evaluation.segmenter.SegmenterRecipe
  network: "@segmenter_network"
  folder: $Path(@report_cache or Path(@output_dir, 'cache'), 'segmenters')
  steps: "@segmenter_steps"
  learning_rate: 0.02
  patch_size: $monai.utils.ensure_tuple_rep(@segmenter_patch_size, 3)
  transform: "@segmenter_augmentation"
  device: "@device"
  precision: "@precision"
  seed: "@seed"

all_measures:
  features:
    _target_: monai_gen.evaluation.realism.FeatureDistances
    extractor: "@extractor"
    encoder: "@encoder"
    decoder: "@decoder"
    device: "@device"
    precision: "@precision"
  intensity: {_target_: monai_gen.evaluation.realism.LabelIntensities}
  spectrum: {_target_: monai_gen.evaluation.realism.PowerSpectrum}
  variety: {_target_: monai_gen.evaluation.variety.Variety}
  masks: {_target_: monai_gen.evaluation.segmentation.MaskAgreement, recipe: "@segmenter_recipe", segmenter: "@segmenter"}
  copies: {_target_: monai_gen.evaluation.copying.Copies, false_alarms: 0.05}
  usefulness: {_target_: monai_gen.evaluation.segmentation.Usefulness, recipe: "@segmenter_recipe"}
  autoencoder: {_target_: monai_gen.evaluation.reconstruction.ReconstructionFidelity, encoder: "@encoder", decoder: "@decoder", device: "@device"}

report:
  _target_: monai_gen.evaluation.report.Report
  study: "@study"
  measures: "@all_measures"
  chosen: "@measures"
  output_dir: "@output_dir"
  handlers: []

segmenter_patch_size: 64   # in voxels

# === The names that MONAI's tools look for
bundle_root: .
dataset_dir: "@data"
save_execute_config: false
evaluator: {_target_: monai_gen.runner.Pipeline}
dataset: "@data"
network_def: $@model and Networks.of(@model)
finalize: [$monai_gen.distributed.stop()]
run: [$monai_gen.runner.Pipeline().run()]
