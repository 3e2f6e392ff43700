# The loader and optimiser of the stage STAGE, which trains NETWORK with the batch size and learning rate of RATES.

STAGE_loader:
  _target_: monai_gen.data.TrainingLoader
  dataset: "@STAGE_patches"
  batch_size: $@batch_size or @recipe.RATES_batch_size
  accumulation_steps: "@accumulation_steps"
  num_workers: $@recipe.num_workers
  seed: "@seed"

STAGE_length: $@max_steps or @recipe.STAGE_steps

STAGE_optimizer:
  _target_: monai_gen.engines.OptimizerStep
  optimizer: $monai_gen.engines.make_optimizer(@recipe.optimizer, @NETWORK.parameters(), @learning_rate or @recipe.RATES_learning_rate)
  schedule: $monai_gen.engines.WarmupDecay(@STAGE_length, @recipe.warmup_steps)
  accumulation_steps: "@accumulation_steps"
  max_grad_norm: $@recipe.max_grad_norm
  ema_decay: $@recipe.ema_decay
