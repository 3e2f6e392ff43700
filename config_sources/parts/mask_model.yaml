# The mask_model stage.

# === The mask_model stage
# The masks' code, and what is usual in their sizes, covariates, grids, pieces and neighbours.
mask_survey:
  _target_: monai_gen.data.training.label_data.MaskSurvey
  data: "@dataset"
  cache: $Path(@output_dir, 'cache/masks')
  size_labels: "@size_labels"
  side: $@recipe.mask_model_size
  levels: $len(@recipe.mask_model_channels)

mask_model_patches: {_target_: monai_gen.data.training.label_data.CodedMasks, survey: "@mask_survey", cases: $@mask_survey.train, seed: "@seed"}
mask_model_validation_patches: {_target_: monai_gen.data.training.label_data.CodedMasks, survey: "@mask_survey", cases: $@mask_survey.validation}

# It reads the noisy code, each voxel's position, and a case's sizes and covariates as its context.
mask_unet_network:
  _target_: monai_gen.networks.lean.unet.LeanUNet
  _mode_: callable
  spatial_dims: $len(@mask_survey.code.size)
  in_channels: $@mask_survey.code.channels + len(@mask_survey.code.size)
  out_channels: $@mask_survey.code.channels
  channels: $@recipe.mask_model_channels
  num_res_blocks: 1
  level_strides: $@mask_survey.code.strides(len(@recipe.mask_model_channels))
  with_conditioning: true
  cross_attention_dim: $@mask_survey.context_width

# A mask's shape is settled at high noise, and more so in a larger code.
mask_model_scheduler:
  _target_: monai.networks.schedulers.RFlowScheduler
  use_discrete_timesteps: false
  use_timestep_transform: true
  base_img_size_numel: 256

mask_model_denoiser: $@model.start_mask_model(@mask_unet_network, @mask_model_scheduler)
mask_model_inferer: {_target_: monai_gen.inferers.Sampler, num_steps: 12}

#: use parts/optimizer.yaml STAGE=mask_model RATES=mask_model NETWORK=mask_model_denoiser

mask_model_evaluator:
  _target_: monai_gen.engines.DiffusionEvaluator
  denoiser: "@mask_model_denoiser"
  val_data_loader: $validation_loader(@mask_model_validation_patches, max_cases=@recipe.max_validation_cases)
  weights: "@mask_model_optimizer"
  device: "@device"
  precision: "@precision"
  seed: "@seed"

#: use parts/sample_preview.yaml STAGE=mask_model
mask_model_preview::inferer: "@mask_model_inferer"
mask_model_preview::codec: $monai_gen.networks.Codec()

mask_model_export:
  _target_: monai_gen.handlers.ModelExport
  save: $@model.save_mask_model
  network: "@mask_model_denoiser"
  data: "@mask_survey"
  num_steps: $@mask_model_inferer.num_steps

mask_model_trainer:
  _target_: monai_gen.engines.DiffusionTrainer
  denoiser: "@mask_model_denoiser"
#: use parts/trainer.yaml STAGE=mask_model OWN="@mask_model_preview",
