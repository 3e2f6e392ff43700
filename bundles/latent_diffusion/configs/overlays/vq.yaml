# A vector-quantised autoencoder in place of the KL one. It runs whole, outside memory_limit_gb.
num_codes: 128
planned_recipe: false

autoencoder_network:
  _target_: monai.networks.nets.VQVAE
  _mode_: callable
  spatial_dims: $@dataset.spatial_dims
  in_channels: $@dataset.num_channels
  out_channels: $@dataset.num_channels
  channels: $@autoencoder_channels[1:]
  num_res_channels: $@autoencoder_channels[1:]
  num_res_layers: "@autoencoder_res_blocks"
  downsample_parameters: [2, 4, 1, 1]
  upsample_parameters: [2, 4, 1, 1, 0]
  num_embeddings: "@num_codes"
  embedding_dim: "@latent_channels"
  decay: 0.95
  act: swish
