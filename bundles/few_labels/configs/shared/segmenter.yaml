# One segmenter's training. Include it as {file: shared/segmenter.yaml, ARM: name}, and declare ARM_start, ARM_folder,
# ARM_synthetic and ARM_unlabelled, and what latent_diffusion's shared/trainer.yaml asks for.
include: [{file: latent_diffusion/configs/shared/trainer.yaml, STAGE: ARM}]

ARM_trained: $monai_gen.segmentation.start_segmenter(@segmenter_network, @dataset, base=@ARM_start, seed=@segmenter_seed)

ARM_patches:
  _target_: monai_gen.segmentation.MixedPatches
  real: $monai_gen.segmentation.PairSource.of(@pair_cache, @dataset)
  synthetic: "@ARM_synthetic"
  synthetic_share: "@synthetic_share"
  unlabelled: $@ARM_unlabelled if @self_training else None
  labels: "@segmenter_labels"
  size: "@fitted_window"
  margin: $0.25 if @dataset.spatial_dims == 2 else 0.125
  spatial: "@spatial_augmentation"
  intensity: "@intensity_augmentation"
  seed: "@segmenter_seed"

ARM_evaluator:
  _target_: monai_gen.segmentation.SegmenterEvaluator
  network: "@ARM_trained"
  val_data_loader: $monai_gen.data.validation_loader(@held_out_patches, max_cases=@max_validation_cases)
  weights: "@ARM_optimizer"
  device: "@device"
  precision: "@precision"

ARM_preview: $None
ARM_export: $monai_gen.handlers.ModelExport(@ARM_folder.save, @ARM_trained, @dataset, window=@fitted_window, largest_piece=@largest_piece)

ARM_trainer:
  ...:
  _target_: monai_gen.segmentation.SelfTrainingTrainer
  network: "@ARM_trained"
  threshold: 0.8
  seed: "@segmenter_seed"
