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
reuse: null               # controlnet or deep: faster and less exact, by extrapolating those from earlier steps
reuse_interval: 2         # every so many steps are computed whole
check_reuse: true         # measure its error, at the cost of two more samples
quality_check: null       # reject, warn or skip; null rejects if the model has intensity limits
max_attempts: 3
save_labels: null         # by id or name; null keeps all
withhold_copies: false    # save no sample that the report would flag; it needs the next two
data: null                # held-out real scans, or all of them: the model knows its own
train_data: null
false_alarms: 0.05

# Where masks come from. With none of these three, images are generated without a mask.
masks: null               # a label file, a folder of them or a data list
mask_split: null          # of a data set with scans, only the masks of training or held_out cases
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
outline_from_scans: true  # for a model trained with add_body: place the skin as in the CT that a mask is listed with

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

chosen_masks: $monai_gen.generation.cases_of_split(@model, @masks or @data, @mask_split) if @mask_split and not isinstance(@masks, list) else @masks

planned_requests:
  _target_: monai_gen.generation.plan_samples
  model: "@model"
  masks: "@chosen_masks"
  mask_library: "@mask_library"
  generate_masks: "@generate_masks"
  num_samples: "@num_samples"
  output_size: "@output_size"
  spacing: "@spacing"
  body_region: "@body_region"
  anatomy: "@anatomy"
  anatomy_sizes: "@anatomy_sizes"
  demographics: "@demographics"
  mask_steps: "@mask_steps"
  mask_model_guidance: "@mask_model_guidance"
  augment_masks: "@augment_masks"
  decoder: "@decoder"
  device: "@device"
  seed: "@seed"

mask_requests:
  _target_: monai_gen.generation.with_varied_lesions
  requests: "@planned_requests"
  model: "@model"
  scale: "@lesion_scale"
  shift_mm: "@lesion_shift_mm"
  seed: "@seed"

scan_planner:
  _target_: monai_gen.generation.ScanPlanner
  model: "@model"
  edit_options:
    kind: "@edit"
    lesions: "@edit_labels"
    hosts: "@host_labels"
    radius_mm: "@lesion_radius_mm"
    extension: "@extend_voxels"
    blend: "@blend_voxels"
    context: "@context_voxels"
  spacing: "@spacing"
  interpolation_steps: "@interpolation_steps"
  modality: "@modality"
  seed: "@seed"

scan_requests: $@scan_planner.requests(@scans, num_samples=@num_samples, label=@label, lesion_mask=@lesion_mask)
outlined_requests: $monai_gen.generation.with_outlines(@mask_requests, @model, wanted=@outline_from_scans)
requests: $monai_gen.generation.with_fields(@scan_requests or @outlined_requests, @model, text=@text, covariates=@covariate_values)

sampling_denoiser: $@model.denoiser(@device, control=@requests[0].has_mask or bool(@scans), codec=@codec, text_encoder=@sentence_encoder)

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
  inferer: $monai_gen.inferers.with_reuse(@inferer, @reuse, interval=@reuse_interval)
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
  cache: null   # what it would hold is patient data, so that stays in memory

copy_guard: $monai_gen.evaluation.CopyGuard(@real_scans, false_alarms=@false_alarms)

reuse_error: $monai_gen.handlers.ReuseError() if @reuse and @check_reuse else None
generate_handlers: []  # your own

sample_generator:
  _target_: monai_gen.engines.SampleGenerator
  requests: "@requests"
  modality: $@model.known_modality(@modality)
  synthesizer: "@synthesizer"
  manifest: $@model.manifest
  folder: $monai_gen.generation.SampleFolder(@samples_dir, output_format=@output_format)
  seed: "@seed"
  quality_check: "@quality_check"
  max_attempts: "@max_attempts"
  save_labels: "@save_labels"
  replace_changed: "@accept_changes"
  withhold: $@copy_guard.ready() if @withhold_copies else None
  handlers: [$monai_gen.handlers.ProgressBar('generate'), "@generate_handlers", "@reuse_error"]

# From the included files, for `name::argument` to reach. scripts/refresh.py writes these lines.
decoder: {...}
encoder: {...}
evaluator: {...}
inferer: {...}
