# Stage 2: every scan into the latent cache, and the latents' statistics into the model.
output_dir: output
augmented_copies: 0       # of each training scan, for the U-Net and the ControlNet
add_body: <preset>        # give the masks of CT a body label, made from the scan

include: [shared/training.yaml]
stages: [encode]
imports: []
initialize: [$import monai_gen, $monai_gen.runner.prepare()]

latent_augmentation:
  _target_: monai_gen.data.AugmentedCopies
  count: "@augmented_copies"
  mirror: true
  max_degrees: 8
  max_zoom: 0.1
  max_shift: 2
  max_gamma: 0.2
  seed: "@seed"

added_body_label: $@model.added_body_label(@dataset) if @add_body else None

latent_cache:
  _target_: monai_gen.data.LatentCache
  folder: $@output_dir / 'cache/latents'
  data: "@dataset"
  autoencoder: $@model.stored('autoencoder').identity
  factor: $@model.factor()
  augmentation: "@latent_augmentation"
  body_label: "@added_body_label"

latent_encoder:
  _target_: monai_gen.engines.LatentEncoder
  cache: "@latent_cache"
  codec: "@codec"
  save_statistics: $@model.save_latent_statistics
  handlers: [$monai_gen.handlers.ProgressBar('encode')]

# From the included files, for `name::argument` to reach. scripts/refresh.py writes these lines.
aliases: {...}
by_scan_size: {...}
by_slice_size: {...}
data_list: {...}
dataset: {...}
decoder: {...}
encoder: {...}
evaluator: {...}
inferer: {...}
model: {...}
train: {..., trainer: {...}}
