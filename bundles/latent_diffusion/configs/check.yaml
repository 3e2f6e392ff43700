# Lists every problem in the data, and whatever else pipeline.yaml would refuse, given the same settings. It trains nothing.
output_dir: output
include: [shared/checking.yaml, pipeline.yaml]
imports: []
initialize: [$import monai_gen, $monai_gen.runner.prepare()]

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
