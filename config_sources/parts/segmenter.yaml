# The training of one segmenter, in the stage STAGE. It starts from BASE, and also learns from the unlabelled scans GUESSES.

STAGE_trained: $start_segmenter(@segmenter_network, @dataset, base=BASE, seed=@segmenter_seed)

STAGE_patches:
  _target_: monai_gen.segmentation.mixture.MixedPatches
  real: $PairSource.of(@pair_cache, @dataset)
  synthetic: null
  synthetic_share: 0.5   # of the labelled patches
  unlabelled: GUESSES
  labels: "@segmenter_labels"
  size: "@fitted_window"
  margin: $0.25 if @dataset.spatial_dims == 2 else 0.125
  spatial: "@spatial_augmentation"
  intensity: "@intensity_augmentation"
  seed: "@segmenter_seed"

#: use parts/optimizer.yaml STAGE=STAGE RATES=segmenter NETWORK=STAGE_trained

STAGE_evaluator:
  _target_: monai_gen.segmentation.trainer.SegmenterEvaluator
  network: "@STAGE_trained"
  val_data_loader: $validation_loader(@held_out_patches, max_cases=@recipe.max_validation_cases)
  weights: "@STAGE_optimizer"
  device: "@device"
  precision: "@precision"

#: use parts/handlers.yaml STAGE=STAGE

STAGE_export: $monai_gen.handlers.ModelExport(@STAGE_folder.save, @STAGE_trained, @dataset, window=@fitted_window, largest_piece=@largest_piece)

STAGE_trainer:
  _target_: monai_gen.segmentation.SelfTrainingTrainer
  network: "@STAGE_trained"
  threshold: 0.8
#: use parts/trainer.yaml STAGE=STAGE OWN=
STAGE_trainer::seed: "@segmenter_seed"
