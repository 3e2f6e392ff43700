# The encode stage.

# === The encode stage: every scan into the latent cache
latent_augmentation:
  _target_: monai_gen.data.training.augmentation.AugmentedCopies
  count: $@recipe.augmented_copies
  seed: "@seed"

added_body_label: $@model.added_body_label(@dataset) if @recipe.add_body else None

latent_cache:
  _target_: monai_gen.data.training.cache.LatentCache
  folder: $Path(@output_dir, 'cache/latents')
  data: "@dataset"
  autoencoder: $@model.stored('autoencoder').identity
  factor: $@model.factor()
  augmentation: "@latent_augmentation"
  body_label: "@added_body_label"

latent_encoder:
  _target_: monai_gen.engines.encoding.LatentEncoder
  cache: "@latent_cache"
  codec: "@codec"
  save_statistics: $@model.save_latent_statistics
  handlers: [$monai_gen.handlers.ProgressBar('encode')]
