# A fast autoencoder in the latent space of base_model's. OUTPUT_DIR/model is that model with the student in its place.
output_dir: output
base_model: null
student_channels: <preset>           # of the decoder, from the latent's level up
student_encoder_channels: null       # null keeps the teacher's encoder, and trains the decoder alone
distillation_steps: <preset>
distillation_batch_size: <preset>
distillation_learning_rate: <preset>
teacher_weight: 0.5                  # of matching the teacher's images, beside an L1 weight of 1
latent_weight: 1                     # of matching its latents

presets:
  student_channels: {tiny: [16], small: [16], medium: [64, 32], maisi: [128, 64]}
  distillation_steps: {tiny: 500, small: 3000, medium: 20000, maisi: 100000}
  distillation_batch_size: {tiny: 1, small: 1, medium: 2, maisi: 1}
  distillation_learning_rate: {tiny: 0.003, small: 0.003, medium: 1.0e-3, maisi: 2.0e-4}

include: [autoencoder.yaml, {file: shared/trainer.yaml, STAGE: distillation}]
stages: [distillation]
imports: []
initialize: [$import monai_gen, $monai_gen.runner.prepare()]

planned_recipe: false

# The patches, the evaluator and the preview are the autoencoder stage's, turned to the student.
autoencoder: $@model.start_student(@student_channels, @student_encoder_channels)
autoencoder_loader: {..., batch_size: $@batch_size or @distillation_batch_size}
autoencoder_evaluator: {..., weights: "@distillation_optimizer"}
autoencoder_preview: {..., folder: $@output_dir / 'previews/distillation'}

distillation_loader: "@autoencoder_loader"
distillation_evaluator: "@autoencoder_evaluator"
distillation_preview: "@autoencoder_preview"
distillation_export: $monai_gen.handlers.ModelExport(@model.save_student, @autoencoder, @dataset)

distillation_trained: "@autoencoder"

distillation_trainer:
  ...:
  _target_: monai_gen.engines.DistillationTrainer
  student: "@autoencoder"
  teacher: $@model.teacher()
  train_encoder: $@student_encoder_channels is not None
  teacher_weight: "@teacher_weight"
  latent_weight: "@latent_weight"
  spectral_weight: "@spectral_weight"

# From the included files, for `name::argument` to reach. scripts/refresh.py writes these lines.
aliases: {...}
augmentation: {..., transforms: [{...}, {...}]}
autoencoder_all_handlers: [{...}, {...}, {...}, {...}, {...}, {...}, {...}, {...}]
autoencoder_best: {...}
autoencoder_loss_terms: {...}
autoencoder_network: {...}
autoencoder_optimizer: {...}
autoencoder_patches: {...}
autoencoder_trainer: {...}
autoencoder_validation: {...}
autoencoder_validation_patches: {...}
by_scan_size: {...}
by_slice_size: {...}
data_list: {...}
dataset: {...}
decoder: {...}
discriminator_network: {...}
discriminator_optimizer: {...}
distillation_all_handlers: [{...}, {...}, {...}, {...}, {...}, {...}, {...}, {...}]
distillation_best: {...}
distillation_loss_terms: {...}
distillation_optimizer: {...}
distillation_validation: {...}
encoder: {...}
evaluator: {...}
inferer: {...}
model: {...}
train: {..., trainer: {...}}
