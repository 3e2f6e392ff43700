# Stage 4: a ControlNet that makes the frozen U-Net follow a mask. The data's settings are in shared/training.yaml.
controlnet_steps: <preset>
controlnet_batch_size: <preset>
controlnet_learning_rate: <preset>
controlnet_loss: <preset>
controlnet_time_shift: <preset>      # above 1 trains more at high noise, where the mask matters most
mask_embedding_channels: <preset>
default_mask_guidance: <preset>      # stored in the model, for generation
contrastive_weight: 0                # MAISI v2 uses 0.01; it needs roi_labels

include: [shared/denoising.yaml]
stages: [controlnet]
imports: [$import monai_gen]
initialize: [$monai_gen.runner.prepare()]
run: [$monai_gen.runner.run_stages(@stages)]
finalize: [$monai_gen.distributed.stop()]
inferer: {}  # declared in shared/common.yaml

# Its other arguments are the U-Net's, from the manifest.
controlnet_network:
  _target_: monai.apps.generation.maisi.networks.controlnet_maisi.ControlNetMaisi
  _mode_: callable
  conditioning_embedding_in_channels: $@dataset.label_bits
  conditioning_embedding_num_channels: "@mask_embedding_channels"

frozen_unet: $@model.network('unet')
controlnet: $@model.start_controlnet(@controlnet_network, @frozen_unet, @mask_conditioner)
mask_conditioner: $@model.start_mask_conditioner(@roi_ids)

controlnet_denoiser:
  _target_: monai_gen.networks.Denoiser
  unet: "@frozen_unet"
  controlnet: "@controlnet"
  scheduler: $@model.process()
  conditioners: $[*@model.conditioners(**@connections), @mask_conditioner]
  activation_checkpointing: "@activation_checkpointing"

controlnet_patches:
  _target_: monai_gen.data.LatentPatches
  cache: "@latent_cache"
  cases: $@dataset.train
  patch_size: "@latent_patch_size"
  stride: $@controlnet_denoiser.stride
  labelled: true
  extras: "@patch_extras"
  seed: "@seed"

controlnet_validation_patches:
  _target_: monai_gen.data.LatentPatches
  cache: "@latent_cache"
  cases: $@dataset.validation
  patch_size: "@latent_patch_size"
  stride: $@controlnet_denoiser.stride
  labelled: true
  extras: "@patch_extras"
  seed: "@seed"

controlnet_length: $@max_steps or @controlnet_steps

controlnet_optimizer:
  _target_: monai_gen.engines.OptimizerStep
  optimizer: $monai_gen.engines.make_optimizer(@optimizer, @controlnet.parameters(), @learning_rate or @controlnet_learning_rate)
  schedule: $monai_gen.engines.WarmupDecay(@controlnet_length, @warmup_steps)
  accumulation_steps: "@accumulation_steps"
  max_grad_norm: "@max_grad_norm"
  ema_decay: "@ema_decay"

controlnet_loader:
  _target_: monai_gen.data.TrainingLoader
  dataset: "@controlnet_patches"
  batch_size: $@batch_size or @controlnet_batch_size
  accumulation_steps: "@accumulation_steps"
  num_workers: "@num_workers"
  seed: "@seed"

controlnet_evaluator:
  _target_: monai_gen.engines.DiffusionEvaluator
  denoiser: "@controlnet_denoiser"
  codec: $@model.latent_scaling()
  loss_function: "@controlnet_loss"
  val_data_loader: $monai_gen.data.validation_loader(@controlnet_validation_patches, max_cases=@max_validation_cases)
  weights: "@controlnet_optimizer"
  device: "@device"
  precision: "@precision"
  seed: "@seed"

controlnet_preview:
  _target_: monai_gen.handlers.SamplePreview
  folder: $@output_dir / 'previews/controlnet'
  datasets: ["@controlnet_validation_patches", "@controlnet_patches"]
  inferer: "@inferer"
  codec: "@codec"
  scales: "@preview_guidance"
  interval: "@preview_interval"
  count: "@num_previews"

controlnet_handlers: []  # your own, for this trainer

controlnet_all_handlers:
  - $monai_gen.handlers.ProgressBar('controlnet')
  - $monai_gen.handlers.Validation(@controlnet_evaluator, interval=@validation_interval)
  - $monai_gen.handlers.TensorBoardCurves(@output_dir / 'logs/controlnet', interval=@log_interval)
  - "@controlnet_preview"
  - "@train_handlers"
  - "@controlnet_handlers"
  - _target_: monai_gen.handlers.Checkpointer
    folder: $@output_dir / 'checkpoints/controlnet'
    every_steps: "@checkpoint_interval"
    every_seconds: "@checkpoint_seconds"
    keep: "@keep_checkpoints"
  - _target_: monai_gen.handlers.ModelExport
    save: $@model.save_controlnet
    network: "@controlnet_denoiser"
    data: "@dataset"
    guidance: $@default_mask_guidance if @mask_dropout else 1

controlnet_trainer:
  _target_: monai_gen.engines.ControlNetTrainer
  denoiser: "@controlnet_denoiser"
  codec: $@model.latent_scaling()
  loss_function: "@controlnet_loss"
  roi: $monai_gen.losses.RoiWeights(@roi_ids, @roi_weight)
  contrastive_weight: "@contrastive_weight"
  image_loss: "@image_loss"
  dropout: "@dropout"
  time_shift: "@controlnet_time_shift"
  optimizer: "@controlnet_optimizer"
  train_data_loader: "@controlnet_loader"
  max_steps: "@controlnet_length"
  max_bad_steps: "@max_bad_steps"
  device: "@device"
  precision: "@precision"
  compile: "@compile"
  seed: "@seed"
  train_handlers: "@controlnet_all_handlers"
