# The ControlNet stage.

#: use parts/conditioning.yaml

# === The ControlNet stage
# The U-Net's noise process. Another scheduler may draw noise levels in another way, but must have the same target.
controlnet_scheduler: $@model.process()

# `_mode_: callable` leaves the class unbuilt. Its other arguments are the U-Net's, from the model folder.
controlnet_network:
  _target_: monai.apps.generation.maisi.networks.controlnet_maisi.ControlNetMaisi
  _mode_: callable
  conditioning_embedding_in_channels: $@dataset.label_bits
  conditioning_embedding_num_channels: $@recipe.mask_embedding_channels

frozen_unet: $@model.network('unet')
mask_conditioner: $@model.start_mask_conditioner(@roi_ids)
controlnet: $@model.start_controlnet(@controlnet_network, @frozen_unet, @mask_conditioner, @control_conditioners)

controlnet_denoiser:
  _target_: monai_gen.networks.Denoiser
  unet: "@frozen_unet"
  controlnet: "@controlnet"
  scheduler: $@model.controlnet_process(@controlnet_scheduler)
  conditioners: $@model.conditioners(**@connections)
  control_conditioners: $@model.start_control_conditioners(@mask_conditioner, @control_conditioners, **@connections)
  activation_checkpointing: "@activation_checkpointing"
  unet_reads_augmentation: $@model.manifest.unet_reads_augmentation

#: use parts/latent_patches.yaml STAGE=controlnet
controlnet_patches::body_dropout: 0.25   # the share of masks that are shown without an added body label
controlnet_validation_patches::body_dropout: 0

controlnet_export:
  _target_: monai_gen.handlers.ModelExport
  save: $@model.save_controlnet
  network: "@controlnet_denoiser"
  data: "@dataset"
  guidance: $@recipe.default_mask_guidance if @dropout['mask'] else 1
  body_label: "@added_body_label"

# The loss weighs lesions more, or all labels if there are no roi_labels.
controlnet_roi:
  _target_: monai_gen.losses.RoiWeights
  labels: $@roi_ids or [label for label in @dataset.labels if label and @recipe.label_weight != 1]
  weight: $10 if @roi_ids else @recipe.label_weight

controlnet_trainer:
  _target_: monai_gen.engines.ControlNetTrainer
  denoiser: "@controlnet_denoiser"
  codec: $@model.latent_scaling()
  loss_function: $@recipe.controlnet_loss
  roi: "@controlnet_roi"
  contrastive_weight: "@contrastive_weight"
  image_loss: "@image_loss"
  dropout: "@dropout"
  time_shift: $@recipe.controlnet_time_shift
#: use parts/trainer.yaml STAGE=controlnet OWN="@controlnet_preview",
