# A vector-quantised autoencoder in place of the KL one. It runs whole, outside memory_limit_gb.
planned_recipe: false

autoencoder_network:
  _target_: monai.networks.nets.VQVAE
  _mode_: callable
  spatial_dims: $@dataset.spatial_dims
  in_channels: $@dataset.num_channels
  out_channels: $@dataset.num_channels
  channels: $@recipe.autoencoder_channels[1:]
  num_res_channels: $@recipe.autoencoder_channels[1:]
  num_res_layers: $@recipe.autoencoder_res_blocks
  downsample_parameters: [2, 4, 1, 1]
  upsample_parameters: [2, 4, 1, 1, 0]
  num_embeddings: 128
  embedding_dim: $@recipe.latent_channels
  decay: 0.95
  act: swish
