# Stage 4: a ControlNet that makes the frozen U-Net follow a mask. The data's settings are in shared/training.yaml.
output_dir: output
controlnet_steps: <preset>
controlnet_batch_size: <preset>
controlnet_learning_rate: <preset>
controlnet_loss: <preset>
controlnet_time_shift: <preset>      # above 1 trains more at high noise, where the mask matters most
mask_embedding_channels: <preset>
default_mask_guidance: <preset>      # stored in the model, for generation
label_weight: <preset>               # of the loss over all labels, if there are no roi_labels
body_dropout: 0.25                   # the share of masks without the label that add_body makes
contrastive_weight: 0                # MAISI v2 uses 0.01; it needs roi_labels

include: [shared/denoising.yaml, {file: shared/trainer.yaml, STAGE: controlnet}]
stages: [controlnet]
imports: []
initialize: [$import monai_gen, $monai_gen.runner.prepare()]

# Its other arguments are the U-Net's, from the manifest.
controlnet_network:
  _target_: monai.apps.generation.maisi.networks.controlnet_maisi.ControlNetMaisi
  _mode_: callable
  conditioning_embedding_in_channels: $@dataset.label_bits
  conditioning_embedding_num_channels: "@mask_embedding_channels"

frozen_unet: $@model.network('unet')
mask_conditioner: $@model.start_mask_conditioner(@roi_ids)
control_conditioners: []             # your own, which only the ControlNet reads
controlnet: $@model.start_controlnet(@controlnet_network, @frozen_unet, @mask_conditioner, @control_conditioners)

controlnet_denoiser:
  _target_: monai_gen.networks.Denoiser
  unet: "@frozen_unet"
  controlnet: "@controlnet"
  scheduler: $@model.process()
  conditioners: $@model.conditioners(**@connections)
  control_conditioners: $@model.start_control_conditioners(@mask_conditioner, @control_conditioners, **@connections)
  activation_checkpointing: "@activation_checkpointing"
  unet_reads_augmentation: $@model.manifest.unet_reads_augmentation

controlnet_patches:
  _target_: monai_gen.data.LatentPatches
  cache: "@latent_cache"
  cases: $@dataset.train
  patch_size: "@latent_patch_size"
  stride: $@controlnet_denoiser.stride
  labelled: true
  extras: "@patch_extras"
  reader: "@controlnet_denoiser"
  augmented_share: "@augmented_share"
  small_size: "@small_patch_size"
  small_share: "@small_patch_share"
  body_dropout: "@body_dropout"
  seed: "@seed"

controlnet_validation_patches:
  _target_: monai_gen.data.LatentPatches
  cache: "@latent_cache"
  cases: $@dataset.validation
  patch_size: "@latent_patch_size"
  stride: $@controlnet_denoiser.stride
  labelled: true
  extras: "@patch_extras"
  reader: "@controlnet_denoiser"
  body_dropout: 0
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

controlnet_export:
  _target_: monai_gen.handlers.ModelExport
  save: $@model.save_controlnet
  network: "@controlnet_denoiser"
  data: "@dataset"
  guidance: $@default_mask_guidance if @mask_dropout else 1
  body_label: "@added_body_label"

controlnet_trained: "@controlnet_denoiser"

controlnet_trainer:
  ...:
  _target_: monai_gen.engines.ControlNetTrainer
  denoiser: "@controlnet_denoiser"
  codec: $@model.latent_scaling()
  loss_function: "@controlnet_loss"
  roi: $monai_gen.losses.RoiWeights(@roi_ids, @roi_weight) if @roi_ids or @label_weight == 1 else monai_gen.losses.RoiWeights([label for label in @dataset.labels if label], @label_weight)
  contrastive_weight: "@contrastive_weight"
  image_loss: "@image_loss"
  dropout: "@dropout"
  time_shift: "@controlnet_time_shift"

# From the included files, for `name::argument` to reach. scripts/refresh.py writes these lines.
aliases: {...}
by_scan_size: {...}
by_slice_size: {...}
connections: {...}
controlnet_all_handlers: [{...}, {...}, {...}, {...}, {...}, {...}, {...}, {...}]
controlnet_best: {...}
controlnet_loader: {...}
controlnet_loss_terms: {...}
controlnet_optimizer: {...}
controlnet_validation: {...}
data_list: {...}
dataset: {...}
decoder: {...}
dropout: {...}
encoder: {...}
evaluator: {...}
inferer: {...}
latent_augmentation: {...}
latent_cache: {...}
latent_encoder: {...}
model: {...}
train: {..., trainer: {...}}
