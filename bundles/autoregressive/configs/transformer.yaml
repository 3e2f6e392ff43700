# A transformer that predicts each token of a VQ autoencoder's latent from those before it.
transformer_steps: <preset>
transformer_batch_size: <preset>
transformer_learning_rate: <preset>
transformer_width: <preset>
transformer_depth: <preset>
transformer_heads: <preset>
transformer_weights: null            # a state dictionary to start from; base_model does the same for a model folder
num_phantoms: 240

presets:
  transformer_steps: {tiny: 1200, small: 6000, maisi: 200000}
  transformer_batch_size: {tiny: 1, small: 2, maisi: 4}
  transformer_learning_rate: {tiny: 0.003, small: 0.002, maisi: 3.0e-4}
  transformer_width: {tiny: 96, small: 128, maisi: 512}
  transformer_depth: {tiny: 3, small: 4, maisi: 16}
  transformer_heads: {tiny: 3, small: 4, maisi: 8}

include: [shared/sampling.yaml, latent_diffusion/configs/shared/denoising.yaml]
without: [latent_patch_size, roi_weight, image_loss_weight, image_loss_level, num_steps, solver]
stages: [transformer]
imports: [$import monai_gen]
initialize: [$monai_gen.runner.prepare()]
run: [$monai_gen.runner.run_stages(@stages)]
finalize: [$monai_gen.distributed.stop()]

# Its tokens, positions and cross-attention follow from the autoencoder and the data.
transformer_network:
  _target_: monai.networks.nets.DecoderOnlyTransformer
  _mode_: callable
  attn_layers_dim: "@transformer_width"
  attn_layers_depth: "@transformer_depth"
  attn_layers_heads: "@transformer_heads"

token_model: $@model.start_token_model(@transformer_network, @dataset, @field_conditioners, weights=@transformer_weights, **@connections)

transformer_patches:
  _target_: monai_gen.data.LatentPatches
  cache: "@latent_cache"
  cases: $@dataset.train
  patch_size: null
  stride: 1
  seed: "@seed"

transformer_validation_patches:
  _target_: monai_gen.data.LatentPatches
  cache: "@latent_cache"
  cases: $@dataset.validation
  patch_size: null
  stride: 1
  seed: "@seed"

transformer_length: $@max_steps or @transformer_steps

transformer_optimizer:
  _target_: monai_gen.engines.OptimizerStep
  optimizer: $monai_gen.engines.make_optimizer(@optimizer, @token_model.parameters(), @learning_rate or @transformer_learning_rate)
  schedule: $monai_gen.engines.WarmupDecay(@transformer_length, @warmup_steps)
  accumulation_steps: "@accumulation_steps"
  max_grad_norm: "@max_grad_norm"
  ema_decay: "@ema_decay"

transformer_loader:
  _target_: monai_gen.data.TrainingLoader
  dataset: "@transformer_patches"
  batch_size: $@batch_size or @transformer_batch_size
  accumulation_steps: "@accumulation_steps"
  num_workers: "@num_workers"
  seed: "@seed"

transformer_evaluator:
  _target_: monai_gen.engines.TokenEvaluator
  token_model: "@token_model"
  codec: $@model.latent_scaling()
  val_data_loader: $monai_gen.data.validation_loader(@transformer_validation_patches, max_cases=@max_validation_cases)
  weights: "@transformer_optimizer"
  device: "@device"
  precision: "@precision"

transformer_preview:
  _target_: monai_gen.handlers.SamplePreview
  folder: $@output_dir / 'previews/transformer'
  datasets: ["@transformer_validation_patches", "@transformer_patches"]
  inferer: "@inferer"
  codec: "@codec"
  scales: "@preview_guidance"
  interval: "@preview_interval"
  count: "@num_previews"

transformer_handlers: []  # your own, for this trainer

transformer_all_handlers:
  - $monai_gen.handlers.ProgressBar('transformer')
  - $monai_gen.handlers.Validation(@transformer_evaluator, interval=@validation_interval)
  - $monai_gen.handlers.TensorBoardCurves(@output_dir / 'logs/transformer', interval=@log_interval)
  - "@transformer_preview"
  - "@train_handlers"
  - "@transformer_handlers"
  - _target_: monai_gen.handlers.Checkpointer
    folder: $@output_dir / 'checkpoints/transformer'
    every_steps: "@checkpoint_interval"
    every_seconds: "@checkpoint_seconds"
    keep: "@keep_checkpoints"
  - $monai_gen.handlers.ModelExport(@model.save_token_model, @token_model, @dataset)

transformer_trainer:
  _target_: monai_gen.engines.TokenTrainer
  token_model: "@token_model"
  codec: $@model.latent_scaling()
  dropout: "@dropout"
  optimizer: "@transformer_optimizer"
  train_data_loader: "@transformer_loader"
  max_steps: "@transformer_length"
  max_bad_steps: "@max_bad_steps"
  device: "@device"
  precision: "@precision"
  compile: "@compile"
  seed: "@seed"
  train_handlers: "@transformer_all_handlers"
