# The handlers that every trainer has, for the stage STAGE.

STAGE_best:
  _target_: monai_gen.handlers.BestWeights
  _disabled_: $@STAGE_evaluator is None or not (@keep_best or @patience)
  keep: "@keep_best"
  patience: "@patience"

STAGE_checkpointer:
  _target_: monai_gen.handlers.Checkpointer
  folder: $Path(@output_dir, 'checkpoints/STAGE')
  every_steps: $@recipe.checkpoint_interval
  every_seconds: $@recipe.checkpoint_seconds
  keep: $@recipe.keep_checkpoints
