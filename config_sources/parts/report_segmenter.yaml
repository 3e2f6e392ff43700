# The segmenter with which samples are scored.

segmenter_network:
  _target_: monai_gen.segmentation.coarse_unet.CoarseUNet
  _mode_: callable
  channels: [24, 32, 64]

segmenter_augmentation:
  _target_: monai.transforms.Compose
  transforms:
    - _target_: monai.transforms.RandAffined
      keys: [image, label]
      mode: [bilinear, nearest]
      prob: 0.25
      rotate_range: [0.2, 0.2, 0.2]
      scale_range: [0.12, 0.12, 0.12]
      padding_mode: border
    - {_target_: monai.transforms.RandAdjustContrastd, keys: image, gamma: [0.75, 1.35], prob: 0.3}
    - {_target_: monai.transforms.RandScaleIntensityd, keys: image, factors: 0.1, prob: 0.3}
    - {_target_: monai.transforms.RandGaussianNoised, keys: image, std: 0.03, prob: 0.2}

segmenter_recipe:
  _target_: monai_gen.evaluation.segmenter.SegmenterRecipe
  network: "@segmenter_network"
  folder: $Path(@output_dir, 'cache/segmenters')
  steps: "@segmenter_steps"
  learning_rate: 0.02
  patch_size: [64, 64, 64]
  transform: "@segmenter_augmentation"
  device: "@device"
  precision: "@precision"
  seed: "@seed"
