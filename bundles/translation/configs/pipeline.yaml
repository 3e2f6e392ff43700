# Trains a model that is given another scan, then translates held-out scans. docs/steering.md explains it.
data: null                # a data list with the target as `image`, and `source_image`; null is MR and CT phantoms
output_dir: output
preset: tiny
planned_recipe: false
source_modality: mri      # decides how source_image is scaled
num_samples: 4            # for each scan; several give a mean and an uncertainty map
num_phantoms: 60

# With either of these two, the source is a degraded copy of the target, made on the fly.
slice_thickness: null     # in slices of the target
added_noise: 0            # a standard deviation, on the 0-1 scale
slice_axis: 2             # of RAS

presets:
  diffusion_steps: {tiny: 1000, small: 3500, medium: 60000, maisi: 300000}
  max_masks: {tiny: 4, small: 32, medium: 16, maisi: 16}

include: [latent_diffusion/configs/pipeline.yaml]
stages: [autoencoder, encode, diffusion, generate]
imports: []
initialize: [$import monai_gen, $monai_gen.runner.prepare()]

data_list:
  ...:
  source: $@data or monai_gen.data.write_phantoms(@output_dir / 'phantoms', count=@num_phantoms, shape=@phantom_size, paired=not @degradation, described=bool(@text_column or @covariates))

degradation: $monai_gen.data.Degradation(@slice_thickness or 1, @slice_axis, @added_noise) if @slice_thickness or @added_noise else None
translation_task: $'restoration' if @degradation else 'translation'

patch_extras:
  - $monai_gen.data.DegradedScans(@scan_cache, @degradation) if @degradation else monai_gen.data.PairedScans(@output_dir / 'cache/sources', @dataset, modality=@source_modality)

volume_conditioners:
  - _target_: monai_gen.networks.ScanConditioner
    task: "@translation_task"
    latent_channels: $@model.latent_channels()
    source_modality: "@source_modality"

scans: "@held_out_cases"
requests: {..., degradation: "@degradation"}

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
