# The generate stage.

# === The generate stage
held_out_cases: null

# One request for each sample, with its mask or scan, its text and its covariates.
requests:
  _target_: monai_gen.generation.plan_samples
  model: "@model"
  num_samples: "@num_samples"
  masks: "@masks"
  mask_split: "@mask_split"
  data: "@data"
  layout: {image_pattern: "@image_pattern", label_pattern: "@label_pattern", aliases: "@aliases"}
  mask_library: "@mask_library"
  generate_masks: "@generate_masks"
  output_size: "@output_size"
  spacing: "@spacing"
  body_region: "@body_region"
  anatomy: "@anatomy"
  anatomy_sizes: "@anatomy_sizes"
  demographics: "@demographics"
  lesion_scale: "@lesion_scale"
  lesion_shift_mm: "@lesion_shift_mm"
  outline_from_scans: "@outline_from_scans"
  text: "@text"
  covariate_values: "@covariate_values"
  modality: "@modality"
  decoder: "@decoder"
  device: "@device"
  seed: "@seed"

use_controlnet: $needs_controlnet(@requests)
sampling_denoiser: $@model.denoiser(@device, control=@use_controlnet, codec=@codec, text_encoder=@sentence_encoder)

#: use parts/guidance.yaml

synthesizer:
  _target_: monai_gen.generation.Synthesizer
  denoiser: "@sampling_denoiser"
  codec: "@codec"
  inferer: "@inferer"
  intensity: $@model.manifest.intensity
  guidance: $@model.manifest.sampling.guidance_for(@sampling_denoiser.conditioners, @guidance)
  body_label: $@model.manifest.labels.body
  clears_air: $@model.manifest.labels.clears_air
  precision: "@precision"
  cast: true

# The scans that a sample must not be a copy of. Without data, they are those of the model's run, if it is at hand.
real_scans:
  _target_: monai_gen.evaluation.real_scans.RealScans
  data: "@data"
  train_data: "@train_data"
  model: "@model"
  modality: "@modality"
  image_pattern: "@image_pattern"
  label_pattern: "@label_pattern"
  aliases: "@aliases"
  cache: null   # nothing is written; the run's own cache is read if it is there

copy_guard: {_target_: monai_gen.evaluation.copying.CopyGuard, _disabled_: $not @withhold_copies, real: "@real_scans", false_alarms: 0.05}
samples_dir: "@output_dir"
sample_folder: {_target_: monai_gen.generation.sample_folder.SampleFolder, path: "@samples_dir", output_format: "@output_format"}

sample_generator:
  _target_: monai_gen.engines.SampleGenerator
  requests: "@requests"
  modality: $@model.known_modality(@modality)
  synthesizer: "@synthesizer"
  manifest: $@model.manifest
  folder: "@sample_folder"
  seed: "@seed"
  quality_check: "@quality_check"
  max_attempts: "@max_attempts"
  save_labels: "@save_labels"
  replace_changed: "@accept_changes"
  copy_guard: "@copy_guard"
  handlers: [$monai_gen.handlers.ProgressBar('generate'), "@generate_handlers"]
