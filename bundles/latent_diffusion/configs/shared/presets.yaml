# Network sizes and step counts. A flag or an overlay replaces any one of these values.
#   tiny: minutes on a CPU.  small: real work on small volumes.  medium: whole scans on a GPU of 16 to 24 GB.
#   maisi: the published sizes.  With spatial_dims 2, NAME_2d takes the place of NAME in the rows that have it.
#   `other` is for every preset that a row does not name.
presets:
  # The plan replaces rows below to fit the data, and changes the next four where they apply: docs/realism.md.
  planned_recipe: {small: true, other: false}
  early_share: {other: 0}
  add_body: {other: false}
  small_patch_size: {other: null}
  flow_sample_method: {other: logit-normal}

  optimizer: {tiny: muon, small: muon, medium: muon, maisi: adamw}
  warmup_steps: {tiny: 30, small: 30, medium: 200, maisi: 500}
  ema_decay: {tiny: 0.98, small: 0.995, medium: 0.999, maisi: 0.999}
  num_workers: {tiny: 0, small: 0, medium: 4, maisi: 4}
  validation_interval: {tiny: 250, small: 1000, medium: 2000, maisi: 2000}
  max_validation_cases: {tiny: 6, small: 8, medium: 8, maisi: 16}
  preview_interval: {tiny: 500, small: 2000, medium: 5000, maisi: 5000}
  checkpoint_interval: {tiny: 250, small: 1000, medium: 2000, maisi: 2000}
  checkpoint_seconds: {tiny: 5, small: 60, medium: 600, maisi: 900}
  max_masks: {tiny: 8, small: 32, medium: 16, maisi: 16}
  segmenter_steps: {tiny: 150, small: 600, medium: 3000, maisi: 5000}
  segmenter_patch_size: {tiny: 32, small: 64, medium: 64, maisi: 64}

  autoencoder_steps: {tiny: 500, small: 2500, medium: 30000, maisi: 200000, tiny_2d: 800, small_2d: 5000}
  autoencoder_batch_size: {tiny: 1, small: 1, medium: 2, maisi: 1, tiny_2d: 4, small_2d: 4, medium_2d: 16}
  autoencoder_learning_rate: {tiny: 0.003, small: 0.003, medium: 1.0e-3, maisi: 1.0e-4}
  autoencoder_patch_size: {tiny: "@by_scan_size::autoencoder_patch_size", small: "@by_scan_size::autoencoder_patch_size", medium: 64, maisi: 64, tiny_2d: 32, small_2d: 64, medium_2d: 128}
  autoencoder_channels: {tiny: "@by_scan_size::autoencoder_channels", small: "@by_scan_size::autoencoder_channels", medium: [32, 64, 128], maisi: [64, 128, 256], small_2d: "@by_slice_size::autoencoder_channels"}
  autoencoder_res_blocks: {tiny: 1, small: 1, medium: 2, maisi: 2}
  autoencoder_norm_groups: {tiny: 1, small: 1, medium: 8, maisi: 32}
  autoencoder_norm_eps: {tiny: "@by_scan_size::autoencoder_norm_eps", small: "@by_scan_size::autoencoder_norm_eps", medium: 1.0, maisi: 1.0e-6}
  maisi_autoencoder: {maisi: true, maisi_2d: false, other: false}
  latent_channels: {tiny: 4, small: 4, medium: 4, maisi: 4}
  kl_weight: {tiny: 1.0e-5, small: 1.0e-5, medium: 1.0e-5, maisi: 1.0e-4}
  spectral_weight: {tiny: 1.0, small: 20.0, medium: 20.0, maisi: 1.0}
  adversarial_weight: {tiny: 0.002, small: 0.02, medium: 0.02, maisi: 0.02}
  adversarial_start: {tiny: 430, small: 1000, medium: 5000, maisi: 10000, tiny_2d: 700, small_2d: 2000}
  discriminator_channels: {tiny: 8, small: 8, medium: 32, maisi: 32, small_2d: 16}
  discriminator_layers: {tiny: 2, small: 2, medium: 3, maisi: 3}
  discriminator_learning_rate: {tiny: 5.0e-4, small: 5.0e-4, medium: 2.0e-4, maisi: 1.0e-4}

  diffusion_steps: {tiny: 700, small: 3500, medium: 60000, maisi: 300000, tiny_2d: 800, small_2d: 13000}
  diffusion_batch_size: {tiny: 1, small: 2, medium: 1, maisi: 1, tiny_2d: 4, small_2d: 4, medium_2d: 16}
  diffusion_learning_rate: {tiny: 0.003, small: 0.002, medium: 1.0e-3, maisi: 1.0e-4}
  latent_patch_size: {tiny: 40, small: 40, medium: 80, maisi: null, tiny_2d: 32, small_2d: 48}
  diffusion_loss: {tiny: l2, small: l2, medium: l2, maisi: l1}
  diffusion_time_shift: {tiny: "@by_scan_size::diffusion_time_shift", small: "@by_scan_size::diffusion_time_shift", medium: 1.0, maisi: 1.0, tiny_2d: 1.0, small_2d: 1.0}
  flow_base_voxels: {tiny: "@by_scan_size::flow_base_voxels", small: "@by_scan_size::flow_base_voxels", medium: 4096, maisi: 32768, tiny_2d: 1024, small_2d: 1024, medium_2d: 1024}
  unet_channels: {tiny: [16, 32, 32], small: [32, 64, 64], medium: [64, 128, 192, 256], maisi: [64, 128, 256, 512], small_2d: [32, 48, 64, 96]}
  unet_res_blocks: {tiny: 1, small: 1, medium: 1, maisi: 2}
  unet_norm_groups: {tiny: 4, small: 8, medium: 32, maisi: 32}
  unet_attention_levels: {tiny: 0, small: 0, medium: 1, maisi: 2}
  resblock_updown: {tiny: false, small: false, medium: true, maisi: true}
  condition_scale: {tiny: 1, small: 1, medium: 1, maisi: 100}

  controlnet_steps: {tiny: 400, small: 1500, medium: 20000, maisi: 100000, tiny_2d: 500, small_2d: 4000}
  controlnet_batch_size: {tiny: 1, small: 2, medium: 1, maisi: 1, tiny_2d: 4, small_2d: 4, medium_2d: 16}
  controlnet_learning_rate: {tiny: 0.003, small: 0.002, medium: 5.0e-4, maisi: 1.0e-5}
  controlnet_loss: {tiny: l1, small: l2, medium: l2, maisi: l1, tiny_2d: l2}
  controlnet_time_shift: {tiny: "@by_scan_size::controlnet_time_shift", small: "@by_scan_size::controlnet_time_shift", medium: 1.0, maisi: 1.0, tiny_2d: 1.5, small_2d: 1.5}
  label_weight: {tiny: 1, small: 1, medium: 1, maisi: 1, tiny_2d: 5, small_2d: 5}
  mask_embedding_channels: {tiny: [8, 16, 16], small: [8, 16, 32], medium: [8, 32, 64], maisi: [8, 32, 64]}
  default_mask_guidance: {tiny: 1.25, small: 1.5, medium: 1.25, maisi: 1}

# Without a planned recipe, scans over 64x64x64 are compressed by 4, not 2. docs/architecture.md has the reasons.
by_scan_size:
  autoencoder_channels: $[16, 16, 32] if @dataset.has_large_scans else [16, 16]
  autoencoder_patch_size: $[32] * 3 if @dataset.has_large_scans else [24] * 3
  autoencoder_norm_eps: $1e4 if @dataset.has_large_scans else 1.0
  flow_base_voxels: $512 if @dataset.has_large_scans else None
  diffusion_time_shift: $1.5 if @dataset.has_large_scans else 2.0
  controlnet_time_shift: $1.0 if @dataset.has_large_scans else 3.0

# In 2D the same goes for slices over 96x96.
by_slice_size:
  autoencoder_channels: $[16, 32, 32] if @dataset.has_large_scans else [32, 32]
