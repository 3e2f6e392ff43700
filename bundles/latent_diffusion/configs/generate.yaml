# Stage 5: images, image/label pairs, or edits and translations of scans, from a model folder. Sampling's settings are in shared/common.yaml.
model_dir: output/model
output_dir: samples
output_format: nifti      # dicom also writes each sample as a DICOM series with a DICOM-SEG
num_samples: 1            # for each mask file; otherwise in all
modality_guidance: null   # null is the model's default; 0 and 1 are off
mask_guidance: null       # against the mask without its tumours
scan_guidance: null
text: null                # for a model trained with text_column; null takes each mask's or scan's own column
text_guidance: null
covariate_values: {}      # such as {age: 60}; the same
covariate_guidance: null
early_guidance: null      # against the early U-Net of a model trained with early_share
quality_check: null       # reject, warn or skip; null rejects if the model has intensity limits
max_attempts: 3
save_labels: null         # by id or name; null keeps all
withhold_copies: true     # draw a copy of a training scan again, wherever those scans are within reach
data: null                # the real scans, for a model that has left its run's folder
train_data: null          # the training scans, if data does not have them
false_alarms: 0.05

# Where masks come from. With none of these three, images are generated without a mask.
masks: null               # a label file, a folder of them or a data list
mask_split: null          # of a data set with scans, only the masks of training or held_out cases
image_pattern: null       # where the scans are in a folder: of data if that is set, and else of masks or scans
label_pattern: null       # where the labels are in that folder, such as "{patient}/seg.nii.gz"
aliases: {}               # label names, each with the label that it is read as, such as {GTV_1: GTV}
mask_library: null        # MAISI's library, or a folder or list of your own, to choose from
generate_masks: false     # use the model's mask model

body_region: []           # head, chest, abdomen, lower
anatomy: []               # labels that the mask must show, by id or name
anatomy_sizes: {}         # for the mask model, such as {liver: 0.6}
demographics: {}          # for MAISI's version 2 mask model, such as {age: 60, sex: F}
mask_steps: null
mask_model_guidance: null # of that model; null is 2
augment_masks: null       # vary each library mask a little; null does so for MAISI's published ControlNets
output_size: null         # null is the model's default; a mask file keeps its own grid
spacing: null
lesion_scale: null        # resize each lesion within this range, such as [0.8, 1.25]
lesion_shift_mm: 0
outline_from_scans: false # for a model trained with add_body: copy the skin, face included, from each mask's own CT

# For a model that starts from real scans. docs/steering.md explains these.
scans: null               # a scan, a folder or a data list
label: null               # a single scan's label map
edit: insert              # for inpainting: insert, remove or extend
edit_labels: []           # the lesion to insert, or those to remove; by default the model's
lesion_mask: null         # where to insert; null is each case's lesion_mask column, or else a random ellipsoid
host_labels: []           # where that may lie; by default any tissue
lesion_radius_mm: null    # its range of radii
extend_voxels: [0, 0, 0, 0, 0, 8]   # left, right, posterior, anterior, inferior, superior
blend_voxels: 2           # beyond the region and this margin, the scan stays as it is
context_voxels: 32
interpolation_steps: 0    # for a diffusion autoencoder: from each scan to the next

include: [shared/common.yaml]
stages: [generate]
imports: []
initialize: [$import monai_gen, $monai_gen.runner.prepare()]

model: $monai_gen.weights.ModelFolder.open(@model_dir)
samples_dir: "@output_dir"

# One request for each sample: its mask or scan, its text and its covariates.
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
  mask_steps: "@mask_steps"
  mask_model_guidance: "@mask_model_guidance"
  augment_masks: "@augment_masks"
  lesion_scale: "@lesion_scale"
  lesion_shift_mm: "@lesion_shift_mm"
  outline_from_scans: "@outline_from_scans"
  scans: "@scans"
  label: "@label"
  lesion_mask: "@lesion_mask"
  edit_options:
    kind: "@edit"
    lesions: "@edit_labels"
    hosts: "@host_labels"
    radius_mm: "@lesion_radius_mm"
    extension: "@extend_voxels"
    blend: "@blend_voxels"
    context: "@context_voxels"
  interpolation_steps: "@interpolation_steps"
  text: "@text"
  covariate_values: "@covariate_values"
  modality: "@modality"
  decoder: "@decoder"
  device: "@device"
  seed: "@seed"

sampling_denoiser: >-
  $@model.denoiser(@device, control=monai_gen.generation.needs_controlnet(@requests),
  codec=@codec, text_encoder=@sentence_encoder)

guidance:
  modality: "@modality_guidance"
  mask: "@mask_guidance"
  scan: "@scan_guidance"
  text: "@text_guidance"
  covariate: "@covariate_guidance"
  early: "@early_guidance"

synthesizer:
  _target_: monai_gen.generation.Synthesizer
  denoiser: "@sampling_denoiser"
  codec: "@codec"
  inferer: "@inferer"
  intensity: $@model.manifest.intensity
  guidance: $@model.manifest.sampling.guidance_for(@sampling_denoiser.conditioners, @guidance)
  body_label: $@model.manifest.labels.body
  precision: "@precision"
  cast: true

real_scans:
  _target_: monai_gen.evaluation.RealScans
  data: "@data"
  train_data: "@train_data"
  model: "@model"
  modality: "@modality"
  image_pattern: "@image_pattern"
  label_pattern: "@label_pattern"
  aliases: "@aliases"
  cache: null   # a run's scans use that run's own cache, and any others stay in memory

copy_guard:
  _target_: monai_gen.evaluation.CopyGuard
  _disabled_: $not @withhold_copies
  real: "@real_scans"
  false_alarms: "@false_alarms"

sample_folder:
  _target_: monai_gen.generation.SampleFolder
  path: "@samples_dir"
  output_format: "@output_format"

generate_handlers: []  # your own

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

# From the included files, for `name::argument` to reach. scripts/refresh.py writes these lines.
decoder: {...}
encoder: {...}
evaluator: {...}
inferer: {...}
