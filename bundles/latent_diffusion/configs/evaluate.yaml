# report.json and report.html, for samples from this package or any other. docs/evaluation.md explains the measures.
samples: null             # a folder or data list; null is the samples beside the model
data: null                # real scans that the model has not seen; null is those of the model's run
train_data: null          # the scans that it was trained on; with a model, data may hold both kinds
model_dir: $None if @samples else 'output/model'   # optional with samples
output_dir: report
channels: null
image_pattern: null       # where the real scans are under data and train_data, as in training
label_pattern: null
aliases: {}
group_by: null            # what else tells patients apart: a column, or a regular expression on the name
spatial_dims: 3           # 2 for pictures and stacks of slices; a 2D model implies it
measures: [features, intensity, spectrum, variety, masks, copies, usefulness, autoencoder]
max_scans: 200            # of each set; the search for copies and the segmenters' training take all
false_alarms: 0.05        # the share of held-out scans that the threshold for copies may flag

extractor: facebook/dinov2-small   # a Hugging Face image model or its folder; null leaves its measures out
extractor_size: null      # of each slice; null is 224, or 112 for small scans
segmenter: null           # your own, as a TorchScript or .pt2 file; null trains one on the real scans
segmenter_steps: 1000
segmenter_patch_size: 64

include: [shared/common.yaml]
stages: [evaluate]
imports: []
initialize: [$import monai_gen, $monai_gen.runner.prepare()]

model: $@model_dir and monai_gen.weights.ModelFolder.open(@model_dir)

real_scans:
  _target_: monai_gen.evaluation.RealScans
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
  cache: $@output_dir / 'cache/report'
  seed: "@seed"

study:
  _target_: monai_gen.evaluation.Study
  real: "@real_scans"
  samples: "@samples"
  max_scans: "@max_scans"
  seed: "@seed"

segmenter_network:
  _target_: monai.networks.nets.SegResNet
  _mode_: callable
  init_filters: 16
  blocks_down: [1, 1, 1]
  blocks_up: [1, 1]
  norm: [group, {num_groups: 4}]

segmenter_augmentation:
  _target_: monai.transforms.Compose
  transforms:
    - _target_: monai.transforms.RandAffined
      keys: [image, label]
      mode: [bilinear, nearest]
      prob: 0.5
      rotate_range: [0.2, 0.2, 0.2]
      scale_range: [0.12, 0.12, 0.12]
      padding_mode: border
    - {_target_: monai.transforms.RandAdjustContrastd, keys: image, gamma: [0.75, 1.35], prob: 0.3}
    - {_target_: monai.transforms.RandScaleIntensityd, keys: image, factors: 0.1, prob: 0.3}
    - {_target_: monai.transforms.RandGaussianNoised, keys: image, std: 0.03, prob: 0.2}

segmenter_recipe:
  _target_: monai_gen.evaluation.SegmenterRecipe
  network: "@segmenter_network"
  folder: $@output_dir / 'cache/segmenters'
  steps: "@segmenter_steps"
  patch_size: "@segmenter_patch_size"
  transform: "@segmenter_augmentation"
  device: "@device"
  precision: "@precision"
  seed: "@seed"

all_measures:
  features:
    _target_: monai_gen.evaluation.FeatureDistances
    extractor: "@extractor"
    size: "@extractor_size"
    encoder: "@encoder"
    decoder: "@decoder"
    device: "@device"
    precision: "@precision"
  intensity: {_target_: monai_gen.evaluation.LabelIntensities}
  spectrum: {_target_: monai_gen.evaluation.PowerSpectrum}
  variety: {_target_: monai_gen.evaluation.Variety}
  masks: {_target_: monai_gen.evaluation.MaskAgreement, recipe: "@segmenter_recipe", segmenter: "@segmenter"}
  copies: {_target_: monai_gen.evaluation.Copies, false_alarms: "@false_alarms"}
  usefulness: {_target_: monai_gen.evaluation.Usefulness, recipe: "@segmenter_recipe"}
  autoencoder: {_target_: monai_gen.evaluation.ReconstructionFidelity, encoder: "@encoder", decoder: "@decoder", device: "@device"}

evaluate_handlers: []  # your own

report:
  _target_: monai_gen.evaluation.Report
  study: "@study"
  measures: "@all_measures"
  chosen: "@measures"
  output_dir: "@output_dir"
  handlers: "@evaluate_handlers"

# From the included files, for `name::argument` to reach. scripts/refresh.py writes these lines.
decoder: {...}
encoder: {...}
evaluator: {...}
inferer: {...}
