# From noise to a latent, and between latents and images.

# === The inferer, and the way between images and latents
inferer:
  _target_: monai_gen.inferers.Sampler
  num_steps: $@num_steps or @model.manifest.sampling.num_steps
  solver: $@solver or @model.manifest.sampling.solver

# These two pass a volume through the autoencoder in slabs, exactly, and within the memory limits.
encoder:
  _target_: monai_gen.inferers.StreamingEncoder
  precision: "@precision"
  device_memory_gb: "@device_memory_gb"
  memory_limit_gb: "@memory_limit_gb"
  scratch_dir: "@scratch_dir"

decoder:
  _target_: monai_gen.inferers.StreamingDecoder
  precision: "@precision"
  device_memory_gb: "@device_memory_gb"
  memory_limit_gb: "@memory_limit_gb"
  scratch_dir: "@scratch_dir"

codec: $@model.codec(@device, encoder=@encoder, decoder=@decoder)
sentence_encoder: $TextEncoder(@text_encoder)
