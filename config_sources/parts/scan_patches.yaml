# Patches of scans, for the stage STAGE, which trains an autoencoder.

scan_cache: $ScanCache(Path(@output_dir, 'cache/scans'), @dataset)

augmentation:
  _target_: monai.transforms.Compose
  transforms:
    - {_target_: monai.transforms.RandFlipd, keys: [image, valid], spatial_axis: 0, prob: 0.5}
    - {_target_: monai.transforms.RandScaleIntensityd, keys: image, factors: 0.1, prob: 0.3}

patch_transform: null   # your own, for training and validation; it may add input_key or target_key

STAGE_patches:
  _target_: monai_gen.data.ScanPatches
  cache: "@scan_cache"
  cases: $@dataset.train
  patch_size: $@recipe.autoencoder_patch_size
  multiple: $@autoencoder.architecture.stride
  transform: $monai.transforms.Compose([@augmentation, @patch_transform]) if @patch_transform else @augmentation
  few_shapes: "@compile"
  seed: "@seed"

# Twice the training size, which also shows how the network carries over to larger volumes.
STAGE_validation_patches:
  _target_: monai_gen.data.ScanPatches
  cache: "@scan_cache"
  cases: $@dataset.validation
  patch_size: $@recipe.autoencoder_patch_size and [2 * size for size in @recipe.autoencoder_patch_size]
  multiple: $@autoencoder.architecture.stride
  transform: "@patch_transform"
  seed: "@seed"

#: use parts/optimizer.yaml STAGE=STAGE RATES=STAGE NETWORK=autoencoder

STAGE_evaluator:
  _target_: monai_gen.engines.AutoencoderEvaluator
  network: "@autoencoder"
  input_key: "@input_key"
  target_key: "@target_key"
  val_data_loader: $validation_loader(@STAGE_validation_patches, max_cases=@recipe.max_validation_cases)
  weights: "@STAGE_optimizer"
  device: "@device"
  precision: "@precision"

STAGE_preview:
  _target_: monai_gen.handlers.preview.ReconstructionPreview
  folder: $Path(@output_dir, 'previews/STAGE')
  datasets: ["@STAGE_validation_patches", "@STAGE_patches"]
  interval: $@recipe.preview_interval
  count: "@num_previews"

#: use parts/handlers.yaml STAGE=STAGE
