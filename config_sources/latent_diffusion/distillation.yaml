# Trains a fast autoencoder in the latent space of base_model's. OUTPUT_DIR/model is that model with the new one.
data: null
output_dir: output
preset: auto
base_model: null
max_steps: null

stages: [distillation]
#: use parts/data.yaml
model::latent_space: null
recipe::family: distillation

# === The distillation stage
# Given a width for each of the teacher's levels, the encoder is distilled too.
student_encoder_channels: null
autoencoder: $@model.start_light_autoencoder(@recipe.student_channels, @student_encoder_channels)

#: use parts/scan_patches.yaml STAGE=distillation

distillation_export: $monai_gen.handlers.ModelExport(@model.save_light_autoencoder, @autoencoder, @dataset)

distillation_trainer:
  _target_: monai_gen.engines.DistillationTrainer
  student: "@autoencoder"
  teacher: $@model.base_autoencoder()
  train_encoder: $@student_encoder_channels is not None
  teacher_weight: 0.5   # of matching the teacher's images, beside 1 for L1
  latent_weight: 1   # of matching its latents
  spectral_weight: $@recipe.spectral_weight
#: use parts/trainer.yaml STAGE=distillation OWN="@distillation_preview",
#: use parts/end_of_training.yaml
