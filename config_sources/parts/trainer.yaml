# The arguments that every trainer has, for the stage STAGE. OWN is the handlers that only this stage has.

STAGE_trainer::train_data_loader: "@STAGE_loader"
STAGE_trainer::optimizer: "@STAGE_optimizer"
STAGE_trainer::loss_terms: "@STAGE_loss_terms"
STAGE_trainer::max_steps: "@STAGE_length"
STAGE_trainer::device: "@device"
STAGE_trainer::precision: "@precision"
STAGE_trainer::compile: "@compile"
STAGE_trainer::seed: "@seed"
STAGE_trainer::train_handlers:
  - $monai_gen.handlers.ProgressBar('STAGE')
  - $@STAGE_evaluator and monai_gen.handlers.Validation(@STAGE_evaluator, interval=@recipe.validation_interval)
  - $monai_gen.handlers.TensorBoardCurves(Path(@output_dir, 'logs/STAGE'))
  - ["@STAGE_best", OWN"@train_handlers", "@STAGE_handlers"]
  - ["@STAGE_checkpointer", "@STAGE_export"]
