# Stage 2: every scan into the latent cache, and the latents' statistics into the model.
include: [shared/training.yaml]
stages: [encode]
imports: [$import monai_gen]
initialize: [$monai_gen.runner.prepare()]
run: [$monai_gen.runner.run_stages(@stages)]
finalize: [$monai_gen.distributed.stop()]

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
