# A ControlNet reads the source, at full resolution, and the U-Net does not. With a base_model, add
# `--stages controlnet,generate`.
stages: [autoencoder, encode, diffusion, controlnet, generate]
volume_conditioners: []
mask_conditioner:
  _target_: monai_gen.networks.conditioners.volumes.ScanConditioner
  task: "@translation_task"
  latent_channels: null
  source_modality: "@source_modality"
  roles: $@dataset.contrast_roles
controlnet_network::conditioning_embedding_in_channels: $@mask_conditioner.width(@dataset.num_channels)
controlnet_patches::labelled: false
controlnet_validation_patches::labelled: false
controlnet_loss: l2
default_mask_guidance: 1
