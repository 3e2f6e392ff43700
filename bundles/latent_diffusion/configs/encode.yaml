# Stage 2: every scan into the latent cache, and the latents' statistics into the model.
output_dir: output
include: [shared/training.yaml]
stages: [encode]
imports: []
initialize: [$import monai_gen, $monai_gen.runner.prepare()]

latent_cache:
  _target_: monai_gen.data.LatentCache
  folder: $@output_dir / 'cache/latents'
  data: "@dataset"
  autoencoder: $@model.stored('autoencoder').identity
  factor: $@model.factor()

latent_encoder:
  _target_: monai_gen.engines.LatentEncoder
  cache: "@latent_cache"
  codec: "@codec"
  save_statistics: $@model.save_latent_statistics
  handlers: [$monai_gen.handlers.ProgressBar('encode')]

# From the included files, for `name::argument` to reach. scripts/refresh.py writes these lines.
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
