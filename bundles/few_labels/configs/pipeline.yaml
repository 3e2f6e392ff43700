# From a few labelled scans and many unlabelled ones to pairs in samples/ and a segmenter in model/. docs/few_labels.md explains it.
data: null                # a data list in which some cases have labels; null is phantoms
output_dir: output
preset: tiny
val_fraction: 0.2         # of the labelled patients, rounded down, unless the list has its own validation cases
max_labelled: $None if @data else 2
rounds: <preset>
teacher_dir: null         # an earlier run, whose segmenter takes the teacher's place
self_training: true       # also learn from the unlabelled scans
use_pairs: <preset>       # false puts the segmenter without the pairs into model/
synthetic_share: 0.5      # of the labelled patches
confident_share: 0.75     # of the model-labelled scans: those that teach the ControlNet and give masks
controlnet_patch_size: <preset>
num_samples: <preset>     # for each mask
num_steps: 4
mask_deformation: 0.04    # how far each mask is bent, as a share of its labels' extent
mask_swelling: 4          # the largest factor on each label's volume
mask_filling: 0.5         # of the masks: those in which an enclosed label, such as a cavity, gives way to its wall
least_agreement: <preset> # a pair in which the teacher finds less Dice is drawn again, or dropped
max_attempts: 2
largest_piece: true
segmenter_channels: <preset>
segmenter_window: <preset>
segmenter_seed: "@seed"   # of the segmenters alone
teacher_steps: <preset>
teacher_batch_size: "@segmenter_batch_size"
teacher_learning_rate: "@segmenter_learning_rate"
segmenter_steps: <preset>
segmenter_batch_size: <preset>
segmenter_learning_rate: <preset>
rival_steps: "@segmenter_steps"
rival_batch_size: "@segmenter_batch_size"
rival_learning_rate: "@segmenter_learning_rate"
stages: [autoencoder, encode, diffusion, teacher, pseudo_label, encode_labels, controlnet, generate, segmenter, rival, score]

presets:
  rounds: {small_2d: 2, other: 1}
  use_pairs: {tiny_2d: true, small_2d: true, medium_2d: true, other: false}   # on real 3D scans they have not helped
  teacher_steps: {tiny: 200, small: 2000, medium: 20000, maisi: 20000, small_2d: 1600}
  segmenter_steps: {tiny: 120, small: 1500, medium: 20000, maisi: 20000, small_2d: 2000}
  segmenter_batch_size: {tiny: 1, small: 1, medium: 2, maisi: 2, tiny_2d: 4, small_2d: 4, medium_2d: 12}
  segmenter_learning_rate: {tiny: 0.005, small: 0.003, medium: 1.0e-3, maisi: 1.0e-3}
  segmenter_channels: {tiny: [8, 16, 32], small: [16, 32, 64, 64], medium: [32, 64, 128, 256, 320], maisi: [32, 64, 128, 256, 320], small_2d: [24, 48, 64, 96, 96]}
  segmenter_window: {tiny: 24, small: 64, medium: 128, maisi: 128, tiny_2d: 48, small_2d: 96, medium_2d: 256}
  num_samples: {tiny: 1, small: 1, medium: 4, maisi: 4}
  diffusion_steps: {..., small_2d: 6500}
  controlnet_steps: {..., small_2d: 2000}
  controlnet_patch_size: {small_2d: 32, other: null}
  least_agreement: {tiny: 0, small: 0.3, medium: 0.3, maisi: 0.3, small_2d: 0}

include:
  - {file: shared/segmenter.yaml, ARM: teacher}
  - {file: shared/segmenter.yaml, ARM: segmenter}
  - {file: shared/segmenter.yaml, ARM: rival}
  - latent_diffusion/configs/autoencoder.yaml
  - latent_diffusion/configs/diffusion.yaml
  - latent_diffusion/configs/controlnet.yaml
  - latent_diffusion/configs/generate.yaml
without: [model_dir, train_data, time_budget, step_planner, mask_split]
imports: []
initialize: [$import monai_gen, $monai_gen.runner.prepare()]
run: ["$monai_gen.few_labels.run_rounds(@stages, @rounds)"]
also_declared: ["@controlnet_builds_on", "@segmenter_builds_on", "@rival_builds_on"]   # a stage starts again if these change

split_dir: $monai_gen.few_labels.run_of_split(@output_dir, @teacher_dir)

dataset:
  ...:
  data_list: $monai_gen.few_labels.hold_out_labelled(@data_list, val_fraction=@val_fraction, max_labelled=@max_labelled, fold=@fold, group_by=@group_by, seed=@seed, run_dir=@split_dir, memory=@output_dir / 'cache/scans.json')
  val_fraction: 0
  run_dir: "@split_dir"

# Any MONAI segmentation network. Its stride must divide window_multiple.
segmenter_network:
  _target_: monai.networks.nets.UNet
  _mode_: callable
  spatial_dims: $@dataset.spatial_dims
  in_channels: $@dataset.num_channels
  out_channels: $len(@segmenter_labels)
  channels: "@segmenter_channels"
  strides: $monai_gen.segmentation.strides_for(@dataset, @segmenter_window, len(@segmenter_channels))
  num_res_units: 2
  act: leakyrelu
  norm: "$'batch' if @dataset.spatial_dims == 2 else ['group', {'num_groups': 1}]"   # a 3D batch is too small for its statistics

window_multiple: $2 ** (len(@segmenter_channels) - 1)
fitted_window: $monai_gen.segmentation.window_for(@dataset, @segmenter_window, @window_multiple)
segmenter_labels: $monai_gen.segmentation.class_labels(@dataset)
pair_cache: $@output_dir / 'cache/pairs'

spatial_augmentation:
  _target_: monai_gen.segmentation.RandWarpd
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
  _target_: monai_gen.segmentation.MixedPatches
  real: $monai_gen.segmentation.PairSource.of(@pair_cache, @dataset, held_out=True)
  labels: "@segmenter_labels"
  size: "@fitted_window"

# 1. The teacher learns from the labelled scans.
teacher_folder: $monai_gen.segmentation.SegmenterFolder.open(@teacher_dir) if @teacher_dir else monai_gen.segmentation.SegmenterFolder(@model.path / 'teacher')
teacher_start: $None
teacher_synthetic: $None
teacher_unlabelled: $None
trained_teacher: $monai_gen.segmentation.ScanSegmenter(@teacher_folder, device=@device, precision=@precision)

# 2. It labels the others.
unlabelled_cases: $[case for case in @dataset.train if not case.label]
pseudo_labels: $monai_gen.segmentation.LabelFolder(@model.path.parent / 'pseudo_labels')

pseudo_labeller:
  _target_: monai_gen.segmentation.Labeller
  cases: "@unlabelled_cases"
  segmenter: "@trained_teacher"
  folder: "@pseudo_labels"
  confidence: true
  handlers: [$monai_gen.handlers.ProgressBar('pseudo_label')]

guessed_data: $monai_gen.few_labels.with_guessed_labels(@dataset, @pseudo_labels, memory=@output_dir / 'cache/guessed.json')
confident_data: $monai_gen.few_labels.confident_cases(@guessed_data, @pseudo_labels, @confident_share)

# 3. The ControlNet learns from the surest of those.
labelled_latents:
  _target_: monai_gen.data.LatentCache
  folder: $@output_dir / 'cache/latents'
  data: "@confident_data"
  autoencoder: $@model.stored('autoencoder').identity
  factor: $@model.factor()
  augmentation: "@latent_augmentation"
  body_label: "@added_body_label"

label_encoder:
  _target_: monai_gen.engines.LatentEncoder
  cache: "@labelled_latents"
  codec: "@codec"
  handlers: [$monai_gen.handlers.ProgressBar('encode_labels')]

controlnet_patches: {..., cache: "@labelled_latents", cases: $@confident_data.train, patch_size: $@controlnet_patch_size or @latent_patch_size}
controlnet_builds_on: {set of labels: $monai_gen.few_labels.contents_of(@confident_data)}

# 4. Each mask gets new images, which fit it even where it was wrong for its own scan.
masks: $monai_gen.generation.cases_of_run(@confident_data, 'training')
samples_dir: $@output_dir / 'samples'
real_scans: {..., data: "@dataset", train_data: null}

requests: {..., mask_split: null, layout: {...}, edit_options: {...}}

sample_generator:
  ...:
  _target_: monai_gen.few_labels.PairGenerator
  requests: $monai_gen.few_labels.with_deformed_masks(@requests, @mask_deformation, swelling=@mask_swelling, filling=@mask_filling, spatial_dims=@dataset.spatial_dims, seed=@seed)
  segmenter: "@trained_teacher"
  least_agreement: "@least_agreement"

# 5. The teacher trains on twice, in the same way but for the pairs.
synthetic_data: $monai_gen.few_labels.synthetic_pairs(@dataset, @model.path.parent / 'samples', memory=@output_dir / 'cache/pairs.json')
pairs: $monai_gen.segmentation.PairSource.of(@pair_cache, @synthetic_data)
placed_unlabelled: $monai_gen.segmentation.PairSource.unlabelled(@pair_cache, @dataset, @confident_data)

segmenter_folder: $monai_gen.segmentation.SegmenterFolder(@model.path)
segmenter_start: "@teacher_folder"
segmenter_synthetic: $@pairs if @use_pairs else None
segmenter_unlabelled: "@placed_unlabelled"
segmenter_builds_on:
  teacher: $@segmenter_start.identity
  set of pairs: $monai_gen.few_labels.contents_of(@synthetic_data) if @use_pairs else ''

rival_folder: $monai_gen.segmentation.SegmenterFolder(@model.path / 'rival')
rival_start: $monai_gen.few_labels.rival_start(@teacher_folder)
rival_synthetic: $None if @use_pairs else @pairs
rival_unlabelled: "@placed_unlabelled"
rival_builds_on:
  teacher: $@rival_start.identity
  set of pairs: $'' if @use_pairs else monai_gen.few_labels.contents_of(@synthetic_data)

scorer:
  _target_: monai_gen.few_labels.Comparison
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

# From the included files, for `name::argument` to reach. scripts/refresh.py writes these lines.
aliases: {...}
anatomy_sizes: {...}
augmentation: {..., transforms: [{...}, {...}]}
autoencoder_all_handlers: [{...}, {...}, {...}, {...}, {...}, {...}, {...}, {...}]
autoencoder_best: {...}
autoencoder_evaluator: {...}
autoencoder_loader: {...}
autoencoder_loss_terms: {...}
autoencoder_network: {...}
autoencoder_optimizer: {...}
autoencoder_patches: {...}
autoencoder_preview: {...}
autoencoder_trainer: {...}
autoencoder_validation: {...}
autoencoder_validation_patches: {...}
by_scan_size: {...}
by_slice_size: {...}
connections: {...}
controlnet_all_handlers: [{...}, {...}, {...}, {...}, {...}, {...}, {...}, {...}]
controlnet_best: {...}
controlnet_denoiser: {...}
controlnet_evaluator: {...}
controlnet_export: {...}
controlnet_loader: {...}
controlnet_loss_terms: {...}
controlnet_network: {...}
controlnet_optimizer: {...}
controlnet_preview: {...}
controlnet_trainer: {...}
controlnet_validation: {...}
controlnet_validation_patches: {...}
copy_guard: {...}
covariate_values: {...}
data_list: {...}
decoder: {...}
demographics: {...}
diffusion_all_handlers: [{...}, {...}, {...}, {...}, {...}, {...}, {...}, {...}]
diffusion_best: {...}
diffusion_denoiser: {...}
diffusion_evaluator: {...}
diffusion_loader: {...}
diffusion_loss_terms: {...}
diffusion_optimizer: {...}
diffusion_patches: {...}
diffusion_preview: {...}
diffusion_snapshot: {...}
diffusion_trainer: {...}
diffusion_validation: {...}
diffusion_validation_patches: {...}
discriminator_network: {...}
discriminator_optimizer: {...}
dropout: {...}
encoder: {...}
evaluator: {...}
guidance: {...}
inferer: {...}
latent_augmentation: {...}
latent_cache: {...}
latent_encoder: {...}
model: {...}
rival_all_handlers: [{...}, {...}, {...}, {...}, {...}, {...}, {...}, {...}]
rival_best: {...}
rival_evaluator: {...}
rival_loader: {...}
rival_loss_terms: {...}
rival_optimizer: {...}
rival_patches: {...}
rival_trainer: {...}
rival_validation: {...}
sample_folder: {...}
scheduler: {...}
segmenter_all_handlers: [{...}, {...}, {...}, {...}, {...}, {...}, {...}, {...}]
segmenter_best: {...}
segmenter_evaluator: {...}
segmenter_loader: {...}
segmenter_loss_terms: {...}
segmenter_optimizer: {...}
segmenter_patches: {...}
segmenter_trainer: {...}
segmenter_validation: {...}
synthesizer: {...}
teacher_all_handlers: [{...}, {...}, {...}, {...}, {...}, {...}, {...}, {...}]
teacher_best: {...}
teacher_evaluator: {...}
teacher_loader: {...}
teacher_loss_terms: {...}
teacher_optimizer: {...}
teacher_patches: {...}
teacher_trainer: {...}
teacher_validation: {...}
train: {..., trainer: {...}}
unet_network: {...}
