# Trains a model that is given other scans of a patient, and then translates held-out scans.
# With slice_thickness or added_noise, the other scan is a degraded copy, which is made on the fly.
data: null   # Cases with several contrasts, or with the columns image and source_image; null is MR and CT phantoms.
output_dir: output
preset: auto
source_contrasts: null
target_contrasts: null
source_modality: mri
slice_thickness: null
added_noise: 0
num_samples: $1 if @dataset.contrast_roles else 4
max_steps: null

#: use parts/data.yaml
#: use parts/autoencoder.yaml
#: use parts/conditioning.yaml

degradation:
  _target_: monai_gen.data.training.pairs.Degradation
  _disabled_: $not (@slice_thickness or @added_noise)
  thickness: $@slice_thickness or 1
  axis: 2   # of RAS
  noise: "@added_noise"

# A training pair for each contrast that is written. Plain pairs and restoration have no contrast_roles.
data_list::by_contrast: $not @degradation
pairs:
  _target_: monai_gen.data.training.contrast_pairs.translation_pairs
  data_list: "@data_list"
  sources: "@source_contrasts"
  targets: "@target_contrasts"
  source_modality: "@source_modality"
dataset::data_list: "@pairs"

translation_task: $'restoration' if @degradation else 'translation'
sources: $DegradedScans(@scan_cache, @degradation) if @degradation else PairedScans(Path(@output_dir, 'cache/sources'), @dataset, modality=@source_modality)

#: use parts/diffusion.yaml
#: use parts/controlnet.yaml
#: use parts/generate_in_run.yaml
#: use parts/from_scans.yaml
#: use parts/report_in_run.yaml
#: use parts/end_of_training.yaml
stages: [autoencoder, encode, diffusion, generate]
num_phantoms: 60
scans: "@held_out_cases"
recipe::family: $'contrasts' if @dataset.contrast_roles else 'translation'
scans_to_read: $@data or monai_gen.data.write_phantoms(Path(@output_dir, 'phantoms'), count=@num_phantoms, shape=@phantom_size, paired=not @degradation, described=bool(@text_column or @covariates))
patch_extras: ["@sources"]
requests::degradation: "@degradation"
requests::modality: $None if @dataset.contrast_roles else @modality
sample_generator::modality: $None if @dataset.contrast_roles else @model.known_modality(@modality)

volume_conditioners:
  - _target_: monai_gen.networks.conditioners.volumes.ScanConditioner
    task: "@translation_task"
    latent_channels: $@model.latent_channels()
    source_modality: "@source_modality"
    roles: $@dataset.contrast_roles

# For named contrasts the U-Net predicts the clean image, and mostly from nearly pure noise. One step is then its best
# estimate. Other models have the usual scheduler.
contrast_scheduler: {_target_: monai.networks.schedulers.DDPMScheduler, prediction_type: sample, beta_end: 0.03}
diffusion_denoiser::scheduler: $@model.start_process(@contrast_scheduler if @dataset.contrast_roles else @scheduler)
