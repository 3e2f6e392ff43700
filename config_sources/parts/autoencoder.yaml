# The autoencoder stage.

# === The autoencoder stage
# `_mode_: callable` leaves a class and its arguments unbuilt, so that the model folder can record them.
autoencoder_network:
  _target_: monai.networks.nets.AutoencoderKL
  _mode_: callable
  spatial_dims: $@dataset.spatial_dims
  in_channels: $@dataset.num_channels
  out_channels: $@dataset.num_channels
  latent_channels: $@recipe.latent_channels
  channels: $@recipe.autoencoder_channels
  num_res_blocks: $@recipe.autoencoder_res_blocks
  norm_num_groups: $@recipe.autoencoder_norm_groups
  norm_eps: $@recipe.autoencoder_norm_eps
  attention_levels: $[False] * len(@recipe.autoencoder_channels)
  with_encoder_nonlocal_attn: false
  with_decoder_nonlocal_attn: false

discriminator_network:
  _target_: monai.networks.nets.PatchDiscriminator
  _mode_: callable
  spatial_dims: $@dataset.spatial_dims
  in_channels: $@dataset.num_channels
  channels: $@recipe.discriminator_channels
  num_layers_d: $@recipe.discriminator_layers
  kernel_size: 3
  norm: instance

autoencoder: $@model.start_autoencoder(@autoencoder_network, as_maisi=@recipe.maisi_autoencoder, compression=@recipe.compression)
discriminator: $monai_gen.networks.Architecture.of(@discriminator_network).build(@seed, 'discriminator')

discriminator_optimizer:
  _target_: monai_gen.engines.OptimizerStep
  optimizer: $monai_gen.engines.make_optimizer('adamw', @discriminator.parameters(), @recipe.discriminator_learning_rate)
  max_grad_norm: $@recipe.max_grad_norm

#: use parts/scan_patches.yaml STAGE=autoencoder

autoencoder_export: $monai_gen.handlers.ModelExport(@model.save_autoencoder, @autoencoder, @dataset)

autoencoder_trainer:
  _target_: monai_gen.engines.AutoencoderTrainer
  autoencoder: "@autoencoder"
  input_key: "@input_key"
  target_key: "@target_key"
  kl_weight: $@recipe.kl_weight
  spectral_weight: $@recipe.spectral_weight
  discriminator: "@discriminator"
  discriminator_optimizer: "@discriminator_optimizer"
  adversarial_weight: $@recipe.adversarial_weight
  adversarial_start: $@recipe.adversarial_start
  perceptual_loss: $@perceptual_network and SliceFeatureLoss(@perceptual_network)
  perceptual_weight: 0.1
  encoder_freeze_step: "@encoder_freeze_step"
  activation_checkpointing: "@activation_checkpointing"
#: use parts/trainer.yaml STAGE=autoencoder OWN="@autoencoder_preview",
