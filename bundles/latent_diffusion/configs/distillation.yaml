# A fast autoencoder in the latent space of base_model's. OUTPUT_DIR/model is that model with the student in its place.
base_model: null
student_channels: <preset>           # of the decoder, from the latent's level up
student_encoder_channels: null       # null keeps the teacher's encoder, and trains the decoder alone
distillation_steps: <preset>
distillation_batch_size: <preset>
distillation_learning_rate: <preset>
teacher_weight: 0.5                  # of matching the teacher's images, beside an L1 weight of 1
latent_weight: 1                     # of matching its latents

presets:
  student_channels: {tiny: [16], small: [16], maisi: [128, 64]}
  distillation_steps: {tiny: 500, small: 3000, maisi: 100000}
  distillation_batch_size: {tiny: 1, small: 1, maisi: 1}
  distillation_learning_rate: {tiny: 0.003, small: 0.003, maisi: 2.0e-4}

include: [autoencoder.yaml]
stages: [distillation]
imports: [$import monai_gen]
initialize: [$monai_gen.runner.prepare()]
run: [$monai_gen.runner.run_stages(@stages)]
finalize: [$monai_gen.distributed.stop()]

# The patches, the evaluator and the preview are the autoencoder stage's, turned to the student.
autoencoder: $@model.start_student(@student_channels, @student_encoder_channels)
autoencoder_loader: {batch_size: $@batch_size or @distillation_batch_size}
autoencoder_evaluator: {weights: "@distillation_optimizer"}
autoencoder_preview: {folder: $@output_dir / 'previews/distillation'}

distillation_length: $@max_steps or @distillation_steps

distillation_optimizer:
  _target_: monai_gen.engines.OptimizerStep
  optimizer: $monai_gen.engines.make_optimizer(@optimizer, @autoencoder.parameters(), @learning_rate or @distillation_learning_rate)
  schedule: $monai_gen.engines.WarmupDecay(@distillation_length, @warmup_steps)
  accumulation_steps: "@accumulation_steps"
  max_grad_norm: "@max_grad_norm"
  ema_decay: "@ema_decay"

distillation_handlers: []  # your own, for this trainer

distillation_all_handlers:
  - $monai_gen.handlers.ProgressBar('distillation')
  - $monai_gen.handlers.Validation(@autoencoder_evaluator, interval=@validation_interval)
  - $monai_gen.handlers.TensorBoardCurves(@output_dir / 'logs/distillation', interval=@log_interval)
  - "@autoencoder_preview"
  - "@train_handlers"
  - "@distillation_handlers"
  - _target_: monai_gen.handlers.Checkpointer
    folder: $@output_dir / 'checkpoints/distillation'
    every_steps: "@checkpoint_interval"
    every_seconds: "@checkpoint_seconds"
    keep: "@keep_checkpoints"
  - $monai_gen.handlers.ModelExport(@model.save_student, @autoencoder, @dataset)

distillation_trainer:
  _target_: monai_gen.engines.DistillationTrainer
  student: "@autoencoder"
  teacher: $@model.teacher()
  train_encoder: $@student_encoder_channels is not None
  teacher_weight: "@teacher_weight"
  latent_weight: "@latent_weight"
  spectral_weight: "@spectral_weight"
  optimizer: "@distillation_optimizer"
  train_data_loader: "@autoencoder_loader"
  max_steps: "@distillation_length"
  max_bad_steps: "@max_bad_steps"
  device: "@device"
  precision: "@precision"
  compile: "@compile"
  seed: "@seed"
  train_handlers: "@distillation_all_handlers"
