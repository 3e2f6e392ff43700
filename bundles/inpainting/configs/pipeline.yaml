# Trains a model that fills a hidden region of a scan, then edits held-out scans. docs/steering.md explains it.
data: null                # null is phantoms
output_dir: output
preset: tiny
planned_recipe: false
roi_labels: $[] if @data else ['lesion']   # the lesions that the model learns to draw; by default every label
region_shares: {box: 0.3, label: 0.45, slab: 0.2, whole: 0.05}   # how often each kind of region is hidden
hidden_weight: 30         # of the loss over the hidden region, beside 1 for what the model can copy
edit: insert              # or remove, or extend
host_labels: $[] if @data else ['liver']
num_phantoms: 80

presets:
  diffusion_steps: {tiny: 1000, small: 3500, medium: 60000, maisi: 300000, small_2d: 10000}

include: [latent_diffusion/configs/pipeline.yaml]
stages: [autoencoder, encode, diffusion, generate]
imports: []
initialize: [$import monai_gen, $monai_gen.runner.prepare()]

# An empty mask means "no lesion here", so it must never stand for a lesion that was left out.
mask_dropout: 0
condition_dropout: 0
scans: "@held_out_cases"
lesion_ids: $@roi_ids or [label for label in @dataset.labels if label]

scan_conditioner:
  _target_: monai_gen.networks.ScanConditioner
  task: inpainting
  latent_channels: $@model.latent_channels()

volume_conditioners: $[monai_gen.networks.LabelConditioner(@lesion_ids, @model.factor()), @scan_conditioner] if @lesion_ids else [@scan_conditioner]

patch_extras:
  - _target_: monai_gen.data.HiddenRegions
    cache: "@scan_cache"
    lesions: "@lesion_ids"
    shares: "@region_shares"

# From the included files, for `name::argument` to reach. scripts/refresh.py writes these lines.
aliases: {...}
all_measures: {..., features: {...}, intensity: {...}, spectrum: {...}, variety: {...}, masks: {...}, copies: {...}, usefulness: {...}, autoencoder: {...}}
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
controlnet_patches: {...}
controlnet_preview: {...}
controlnet_trainer: {...}
controlnet_validation: {...}
controlnet_validation_patches: {...}
copy_guard: {...}
covariate_values: {...}
data_list: {...}
dataset: {...}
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
real_scans: {...}
report: {...}
requests: {..., layout: {...}, edit_options: {...}}
sample_folder: {...}
sample_generator: {...}
scheduler: {...}
segmenter_augmentation: {..., transforms: [{...}, {...}, {...}, {...}]}
segmenter_network: {..., norm: [{...}, {...}]}
segmenter_recipe: {...}
study: {...}
synthesizer: {...}
train: {..., trainer: {...}}
unet_network: {...}
