# Patches of latents for the stage STAGE, with its optimiser, validation and previews.

STAGE_patches:
  _target_: monai_gen.data.LatentPatches
  cache: "@latent_cache"
  cases: $@dataset.train
  patch_size: $@recipe.latent_patch_size
  stride: $@STAGE_denoiser.stride
  labelled: true
  extras: "@patch_extras"
  reader: "@STAGE_denoiser"
  augmented_share: 0.75
  small_size: $@recipe.small_patch_size
  small_share: 0.9
  few_shapes: "@compile"
  max_repeats: 10   # of a case in an epoch, if its class of a covariate is rare
  seed: "@seed"

STAGE_validation_patches:
  _target_: monai_gen.data.LatentPatches
  cache: "@latent_cache"
  cases: $@dataset.validation
  patch_size: $@recipe.latent_patch_size
  stride: $@STAGE_denoiser.stride
  labelled: true
  extras: "@patch_extras"
  reader: "@STAGE_denoiser"
  seed: "@seed"

#: use parts/optimizer.yaml STAGE=STAGE RATES=STAGE NETWORK=STAGE_denoiser

STAGE_evaluator:
  _target_: monai_gen.engines.DiffusionEvaluator
  denoiser: "@STAGE_denoiser"
  codec: $@model.latent_scaling()
  loss_function: $@recipe.STAGE_loss
  val_data_loader: $validation_loader(@STAGE_validation_patches, max_cases=@recipe.max_validation_cases)
  weights: "@STAGE_optimizer"
  device: "@device"
  precision: "@precision"
  seed: "@seed"

#: use parts/sample_preview.yaml STAGE=STAGE
