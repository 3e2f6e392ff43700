# A VQ autoencoder, a transformer over its tokens, samples, and likelihood maps of held-out scans.
data: null                # null is phantoms
output_dir: output
preset: tiny
planned_recipe: false
num_samples: 4
max_masks: <preset>       # held-out scans to map
stages: [autoencoder, encode, transformer, generate, likelihood]

# A transformer's work grows with the square of its tokens, so scans are compressed more than for diffusion.
presets:
  autoencoder_channels: {tiny: [1, 16, 32], small: [1, 32, 64], medium: [1, 32, 64, 128, 128], maisi: [1, 64, 128, 256, 256]}
  autoencoder_patch_size: {tiny: 32, small: 32, medium: 96, maisi: 128}
  autoencoder_steps: {tiny: 1500, small: 6000, medium: 30000, maisi: 200000}
  adversarial_weight: {tiny: 0, small: 0, medium: 0.02, maisi: 0.02}
  latent_channels: {tiny: 8, small: 8, medium: 16, maisi: 16}
  preview_interval: {tiny: 600, small: 2000, medium: 5000, maisi: 5000}

include:
  - transformer.yaml
  - latent_diffusion/configs/overlays/vq.yaml
  - latent_diffusion/configs/autoencoder.yaml
  - generate.yaml
  - likelihood.yaml
without: [model_dir, num_steps, solver]
imports: []
initialize: [$import monai_gen, $monai_gen.runner.prepare()]

samples_dir: $@output_dir / 'samples'
held_out_cases: $(@dataset.validation or @dataset.train)[:@max_masks]
likelihood_mapper: {..., cases: "@held_out_cases"}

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
copy_guard: {...}
covariate_values: {...}
data_list: {...}
dataset: {...}
decoder: {...}
demographics: {...}
discriminator_network: {...}
discriminator_optimizer: {...}
dropout: {...}
encoder: {...}
evaluator: {...}
guidance: {...}
inferer: {...}
latent_cache: {...}
latent_encoder: {...}
model: {...}
real_scans: {...}
requests: {..., layout: {...}, edit_options: {...}}
sample_folder: {...}
sample_generator: {...}
synthesizer: {...}
train: {..., trainer: {...}}
transformer_all_handlers: [{...}, {...}, {...}, {...}, {...}, {...}, {...}, {...}]
transformer_best: {...}
transformer_evaluator: {...}
transformer_loader: {...}
transformer_loss_terms: {...}
transformer_network: {...}
transformer_optimizer: {...}
transformer_patches: {...}
transformer_preview: {...}
transformer_trainer: {...}
transformer_validation: {...}
transformer_validation_patches: {...}
