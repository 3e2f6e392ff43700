# From a few labelled scans and many unlabelled ones to a segmenter in model/, and pairs in samples/.
data: null   # A data list in which some cases have labels; null is the built-in phantoms.
output_dir: output
preset: tiny
spatial_dims: 3
max_labelled: $None if @data else 2
rounds: $2 if @preset == 'small' and @spatial_dims == 2 else 1
use_pairs: $@spatial_dims == 2 and @preset != 'maisi'   # Store the segmenter that trained on pairs. In 3D they do not help.
self_training: true

stages: [autoencoder, encode, diffusion, teacher, pseudo_label, encode_labels, controlnet, generate, segmenter, rival, score]
val_fraction: 0.2   # The share of labelled patients that is held out, unless the list has its own validation cases.
num_samples: $1 if @preset in ('tiny', 'small') else 4
num_steps: 4
max_attempts: 2
segmenter_steps: $@recipe.segmenter_steps
#: use parts/data.yaml
#: drop time_budget
recipe::family: few_labels
dataset::data_list:
  _target_: monai_gen.few_labels.cases.hold_out_labelled
  data_list: "@data_list"
  val_fraction: "@val_fraction"
  max_labelled: "@max_labelled"
  fold: "@fold"
  group_by: "@group_by"
  seed: "@seed"
  base_scans: $@model.base and @model.base.training_cases
  run_dir: "@split_dir"
  memory: $Path(@output_dir, 'cache/scans.json')
dataset::val_fraction: 0
dataset::run_dir: "@split_dir"
split_dir: $run_of_split(Path(@output_dir), @teacher_dir)
#: use parts/autoencoder.yaml
#: use parts/diffusion.yaml
#: use parts/concatenated_mask.yaml

# === What the three segmenters share
segmenter_seed: "@seed"

# Any MONAI segmentation network. Its stride must divide window_multiple.
segmenter_network:
  _target_: monai.networks.nets.UNet
  _mode_: callable
  spatial_dims: $@dataset.spatial_dims
  in_channels: $@dataset.num_channels
  out_channels: $len(@segmenter_labels)
  channels: $@recipe.segmenter_channels
  strides: $strides_for(@dataset, @recipe.segmenter_window, len(@recipe.segmenter_channels))
  num_res_units: 2
  act: leakyrelu
  norm: "$'batch' if @dataset.spatial_dims == 2 else ['group', {'num_groups': 1}]"   # a 3D batch is too small for its statistics

window_multiple: $2 ** (len(@recipe.segmenter_channels) - 1)
fitted_window: $window_for(@dataset, @recipe.segmenter_window, @window_multiple)
segmenter_labels: $class_labels(@dataset)
pair_cache: $Path(@output_dir, 'cache/pairs')

spatial_augmentation:
  _target_: monai_gen.segmentation.warp.RandWarpd
  size: "@fitted_window"
  max_angle: $1.8 if @dataset.spatial_dims == 2 else 0.25   # a slice's turn is the operator's choice
  max_zoom: $1.75 if @dataset.spatial_dims == 2 else 1.15
  max_stretch: $1.2 if @dataset.spatial_dims == 2 else 1.1
  max_bend: 0.04

intensity_augmentation:
  _target_: monai.transforms.Compose
  transforms:
    - {_target_: monai.transforms.RandAdjustContrastd, keys: image, gamma: [0.6, 2.0], retain_stats: true, prob: 0.6}
    - {_target_: monai.transforms.RandHistogramShiftd, keys: image, num_control_points: [4, 7], prob: 0.4}
    - {_target_: monai.transforms.RandScaleIntensityd, keys: image, factors: [-0.5, 1.0], prob: 0.8}
    - {_target_: monai.transforms.RandShiftIntensityd, keys: image, offsets: 0.1, prob: 0.3}
    - {_target_: monai.transforms.RandGaussianSmoothd, keys: image, sigma_x: [0.3, 1.5], sigma_y: [0.3, 1.5], sigma_z: [0.3, 1.5], prob: 0.25}
    - {_target_: monai.transforms.RandGaussianNoised, keys: image, std: 0.05, prob: 0.2}

held_out_patches:
  _target_: monai_gen.segmentation.mixture.MixedPatches
  real: $PairSource.of(@pair_cache, @dataset, held_out=True)
  labels: "@segmenter_labels"
  size: "@fitted_window"

# === The teacher stage: a first segmenter learns from the labelled scans
teacher_folder: $SegmenterFolder.open(@teacher_dir) if @teacher_dir else SegmenterFolder(@model.path / 'teacher')
#: use parts/segmenter.yaml STAGE=teacher BASE=None GUESSES=null

# === The pseudo_label stage: it labels the other scans
trained_teacher: $ScanSegmenter(@teacher_folder, device=@device, precision=@precision)
unlabelled_cases: $[case for case in @dataset.train if not case.label]
pseudo_labels: $LabelFolder(@model.path.parent / 'pseudo_labels')

pseudo_labeller:
  _target_: monai_gen.segmentation.labeller.Labeller
  cases: "@unlabelled_cases"
  segmenter: "@trained_teacher"
  folder: "@pseudo_labels"
  confidence: true
  handlers: [$monai_gen.handlers.ProgressBar('pseudo_label')]

guessed_data: $with_guessed_labels(@dataset, @pseudo_labels, memory=Path(@output_dir, 'cache/guessed.json'))

# The surest of the model-labelled scans teach the ControlNet, and give the masks.
confident_data: {_target_: monai_gen.few_labels.cases.confident_cases, data: "@guessed_data", folder: "@pseudo_labels", share: 0.75}

# === The encode_labels stage
labelled_latents:
  _target_: monai_gen.data.training.cache.LatentCache
  folder: $Path(@output_dir, 'cache/latents')
  data: "@confident_data"
  autoencoder: $@model.stored('autoencoder').identity
  factor: $@model.factor()
  augmentation: "@latent_augmentation"
  body_label: "@added_body_label"

label_encoder:
  _target_: monai_gen.engines.encoding.LatentEncoder
  cache: "@labelled_latents"
  codec: "@codec"
  handlers: [$monai_gen.handlers.ProgressBar('encode_labels')]

#: use parts/controlnet.yaml
controlnet_patches::cache: "@labelled_latents"
controlnet_patches::cases: $@confident_data.train
controlnet_patches::patch_size: $@recipe.controlnet_patch_size or @recipe.latent_patch_size
# A stage starts again if what it builds on changes.
controlnet_builds_on: {set of labels: $contents_of(@confident_data)}

#: use parts/generate_in_run.yaml
held_out_cases: $cases_of_run(@confident_data, 'training')
requests::mask_split: null

# Each mask is varied, and gets new images that fit it even where it was wrong for its own scan.
varied_requests:
  _target_: monai_gen.few_labels.pairs.with_deformed_masks
  requests: "@requests"
  share: 0.04   # how far a mask is bent, as a share of its labels' extent
  swelling: "@mask_swelling"
  filling: 0.5   # the share of masks in which an enclosed label, such as a cavity, gives way to its wall
  spatial_dims: $@dataset.spatial_dims
  seed: "@seed"

sample_generator::_target_: monai_gen.few_labels.pairs.PairGenerator
sample_generator::requests: "@varied_requests"
sample_generator::segmenter: "@trained_teacher"
sample_generator::least_agreement: $@recipe.least_agreement

# === The segmenter stage: the teacher trains on
synthetic_data: $synthetic_pairs(@dataset, @model.path.parent / 'samples', memory=Path(@output_dir, 'cache/pairs.json'))
pairs: $PairSource.of(@pair_cache, @synthetic_data)
unlabelled: $PairSource.unlabelled(@pair_cache, @dataset, @confident_data) if @self_training else None
segmenter_folder: $SegmenterFolder(@model.path)

segmenter_builds_on:
  teacher: $@teacher_folder.identity
  set of pairs: $contents_of(@synthetic_data) if @use_pairs else ''

#: use parts/segmenter.yaml STAGE=segmenter BASE=@teacher_folder GUESSES="@unlabelled"
segmenter_patches::synthetic: $@pairs if @use_pairs else None

# === The rival stage: the same the other way, with the pairs or without them
rival_folder: $SegmenterFolder(@model.path / 'rival')
rival_start: $rival_start(@teacher_folder)

rival_builds_on:
  teacher: $@rival_start.identity
  set of pairs: $'' if @use_pairs else contents_of(@synthetic_data)

#: use parts/segmenter.yaml STAGE=rival BASE=@rival_start GUESSES="@unlabelled"
rival_patches::synthetic: $None if @use_pairs else @pairs
segmenter_length: $@max_steps or @segmenter_steps
rival_length: "@segmenter_length"

# === The score stage: whether the pairs helped
scorer:
  _target_: monai_gen.few_labels.comparison.Comparison
  data: "@dataset"
  teacher: "@teacher_folder"
  with_pairs: $@segmenter_folder if @use_pairs else @rival_folder
  without_pairs: $@rival_folder if @use_pairs else @segmenter_folder
  shipped: $'with_pairs' if @use_pairs else 'without_pairs'
  pairs: $len(@synthetic_data.train)
  output_dir: "@output_dir"
  device: "@device"
  precision: "@precision"
  handlers: [$monai_gen.handlers.ProgressBar('score')]

#: use parts/end_of_training.yaml
run: [$run_rounds()]
