# What surrounds every trainer. Include it as {file: shared/trainer.yaml, STAGE: name}, and declare STAGE_steps,
# STAGE_batch_size, STAGE_learning_rate, STAGE_trained (the network), STAGE_patches and STAGE_trainer's own part.
STAGE_handlers: []        # your own, for this trainer
STAGE_loss_terms: {}      # your own, by name
STAGE_evaluator: null
STAGE_preview: null
STAGE_snapshot: $None
STAGE_export: null

STAGE_length: $@max_steps or @STAGE_steps

STAGE_optimizer:
  _target_: monai_gen.engines.OptimizerStep
  optimizer: $monai_gen.engines.make_optimizer(@optimizer, @STAGE_trained.parameters(), @learning_rate or @STAGE_learning_rate)
  schedule: $monai_gen.engines.WarmupDecay(@STAGE_length, @warmup_steps)
  accumulation_steps: "@accumulation_steps"
  max_grad_norm: "@max_grad_norm"
  ema_decay: "@ema_decay"

STAGE_loader:
  _target_: monai_gen.data.TrainingLoader
  dataset: "@STAGE_patches"
  batch_size: $@batch_size or @STAGE_batch_size
  accumulation_steps: "@accumulation_steps"
  num_workers: "@num_workers"
  seed: "@seed"

STAGE_validation:
  _target_: monai_gen.handlers.Validation
  _disabled_: $@STAGE_evaluator is None
  evaluator: "@STAGE_evaluator"
  interval: "@validation_interval"

STAGE_best:
  _target_: monai_gen.handlers.BestWeights
  _disabled_: $@STAGE_evaluator is None or not (@keep_best or @patience)
  keep: "@keep_best"
  patience: "@patience"

STAGE_all_handlers:
  - $monai_gen.handlers.ProgressBar('STAGE')
  - ["@STAGE_validation", "@STAGE_best", "@STAGE_snapshot"]
  - $monai_gen.handlers.TensorBoardCurves(@output_dir / 'logs/STAGE', interval=@log_interval)
  - "@STAGE_preview"
  - "@train_handlers"
  - "@STAGE_handlers"
  - _target_: monai_gen.handlers.Checkpointer
    folder: $@output_dir / 'checkpoints/STAGE'
    every_steps: "@checkpoint_interval"
    every_seconds: "@checkpoint_seconds"
    keep: "@keep_checkpoints"
  - "@STAGE_export"

STAGE_trainer:
  optimizer: "@STAGE_optimizer"
  train_data_loader: "@STAGE_loader"
  loss_terms: "@STAGE_loss_terms"
  max_steps: "@STAGE_length"
  max_bad_steps: "@max_bad_steps"
  device: "@device"
  precision: "@precision"
  compile: "@compile"
  seed: "@seed"
  train_handlers: "@STAGE_all_handlers"
