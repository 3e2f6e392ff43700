# Generates images from a token model.

# === Usual settings
model_dir: output/model     # The model folder.
output_dir: samples         # The folder that the results go to.
num_samples: 1              # Number of samples for each mask or scan, or else in all.
temperature: 1              # Below 1, a token model's samples are more typical and less varied.
top_k: null                 # Let a token model draw only among this many likeliest codes.

# === Further settings: the run
stages: [generate]          # The stages to run.
seed: 0                     # The seed of the weights, the split, training noise and samples.
accept_changes: false       # Continue a run although its data or settings have changed.
device: auto                # The device, such as cuda:1; auto takes CUDA, then MPS, then the CPU.
precision: auto             # The precision: auto, fp32, bf16 or fp16.
device_memory_gb: null      # GPU memory for batches and decoding; null is 80% of what is free.
memory_limit_gb: null       # Host memory for encoding and decoding; null is half of what is free.
scratch_dir: null           # A folder for what does not fit memory; null is the temporary one.
compile: false              # Use torch.compile: in training, or in generate.yaml for sampling.

# === Further settings: data
data: null                  # A folder of scans or a data list; null is the built-in phantoms.
image_pattern: null         # Where the scans lie under data, such as {patient}/{contrast}.nii.gz.
label_pattern: null         # Where the labels lie under data, such as {patient}/masks/{label}.nrrd.
modality: null              # The modality, such as ct or mri_t1; null is the data's or the model's.

# === Further settings: labels and columns
aliases: {}                 # Names that are read as another label, such as {GTV_1: GTV}.
text_encoder: null          # The Hugging Face model that reads sentences; null is all-MiniLM-L6-v2.

# === Further settings: other kinds of model
source_contrasts: null      # The contrasts that translation reads; null is all that it can.
target_contrasts: null      # The contrasts that translation writes; null is all that it can.

# === Further settings: generation
masks: null                 # The masks to generate from: a label file, a folder or a data list.
mask_split: null            # Whose masks to use: held_out, training or all.
mask_library: null          # A folder or list of masks to choose from by anatomy and region.
generate_masks: false       # Draw new masks from the model's mask model.
output_format: nifti        # With dicom, each sample is also a series and a SEG. A cohort can also be nnunet.
output_size: null           # The size in voxels, in RAS order, where no mask file gives it.
spacing: null               # The spacing in mm, where no mask file gives it.
mask_guidance: null         # How strongly a sample follows its mask; null is the model's, and 1 is off.
early_guidance: null        # How strongly sampling steers away from the early U-Net.
modality_guidance: null     # How strongly a sample follows its modality.
text: null                  # A sentence to steer by; null is each case's own.
text_guidance: null         # How strongly a sample follows its sentence.
covariate_values: {}        # Values to steer by, such as {age: [40, 60]}, or a table of wanted rows.
covariate_guidance: null    # How strongly a sample follows its covariates.
body_region: []             # The regions that a mask must cover, of head, chest, abdomen and lower.
anatomy: []                 # The labels that a mask must show, by id or name.
anatomy_sizes: {}           # Organ sizes from 0 to 1 for the mask model, such as {liver: 0.6}.
demographics: {}            # Age, sex, weight or bmi for MAISI's version 2 mask model.
lesion_scale: null          # Resize each lesion of a mask within this range, such as 0.8,1.25.
lesion_shift_mm: 0          # Move each lesion of a mask by up to this distance.
outline_from_scans: false   # Give each sample the skin of the real CT that its mask belongs to.
save_labels: null           # The labels to keep in the saved masks; null is all.
quality_check: null         # What to do with implausible HU: reject, warn or skip.
max_attempts: 3             # Number of draws of noise before a sample is rejected.
withhold_copies: true       # Write no sample that is a copy of a training scan.

# === Further settings: editing real scans
scans: null                 # The real scans to start from: a file, a folder or a data list.
label: null                 # The label map of a single scan.
edit: insert                # What to do with a scan: insert, remove, extend or counterfactual.
edit_labels: []             # The labels to insert or remove; empty is the model's lesions.
lesion_mask: null           # A mask of the lesion to insert; null is a random one.
host_labels: []             # The labels in which a new lesion may lie; empty is where real ones do.
lesion_radius_mm: null      # The range of a new lesion's radius; null follows the real ones.
lesion_count: null          # The range of the number of new lesions in a scan; null follows the real ones.
lesion_contrast: null       # The range of a new lesion's contrast, where 1 is the real lesions' mean.
lesion_texture: null        # The range of the strength of its texture, where 1 is the real lesions' mean.
extend_voxels: [0, 0, 0, 0, 0, 8]  # Voxels to add left, right, behind, in front, below and above.
scan_values: {}             # A counterfactual scan's own covariates and text; empty is its row's.
keep_mask: false            # Let a counterfactual follow its scan's label map, and save that map with it.
interpolation_steps: 0      # Number of images that a diffusion autoencoder puts between two scans.

# === Further settings: the report
train_data: null            # The training scans, if data has only the held-out ones.

# === Further settings: your own additions
generate_handlers: []       # Your own handlers for generation.

# === Imports
package:
  - $import monai_gen
  - $from pathlib import Path
  - $from monai_gen.exchange.networks import Networks
  - $from monai_gen.networks.conditioners.fields import TextEncoder

imports: []   # your own

# === The model
model: $monai_gen.weights.ModelFolder.open(@model_dir)

# === The inferer, and the way between images and latents
inferer: {_target_: monai_gen.inferers.token_sampler.TokenSampler, temperature: "@temperature", top_k: "@top_k"}

# These two pass a volume through the autoencoder in slabs, exactly, and within the memory limits.
encoder:
  _target_: monai_gen.inferers.StreamingEncoder
  precision: "@precision"
  device_memory_gb: "@device_memory_gb"
  memory_limit_gb: "@memory_limit_gb"
  scratch_dir: "@scratch_dir"

decoder:
  _target_: monai_gen.inferers.StreamingDecoder
  precision: "@precision"
  device_memory_gb: "@device_memory_gb"
  memory_limit_gb: "@memory_limit_gb"
  scratch_dir: "@scratch_dir"
  compile: "@compile"

codec: $@model.codec(@device, encoder=@encoder, decoder=@decoder)
sentence_encoder: $TextEncoder(@text_encoder)

# === The generate stage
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
  scans: "@scans"
  label: "@label"
  lesion_mask: "@lesion_mask"
  interpolation_steps: "@interpolation_steps"
  source_contrasts: "@source_contrasts"
  target_contrasts: "@target_contrasts"
  scan_values: "@scan_values"
  keep_mask: "@keep_mask"
  edit_options:
    kind: "@edit"
    lesions: "@edit_labels"
    hosts: "@host_labels"
    radius_mm: "@lesion_radius_mm"
    count: "@lesion_count"
    contrast: "@lesion_contrast"
    texture: "@lesion_texture"
    attempts: "@max_attempts"
    extension: "@extend_voxels"
    painter: profile   # or network
    blend: 2   # beyond the region and this many voxels, the scan stays as it is
    context: 32   # the voxels that the model sees around that

sampling_denoiser: $@model.token_model(@device, text_encoder=@sentence_encoder)

# The scale of guidance for each condition. Null is the model's own.
guidance:
  mask: "@mask_guidance"
  early: "@early_guidance"
  modality: "@modality_guidance"
  text: "@text_guidance"
  covariate: "@covariate_guidance"
  scan: null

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
  compile: "@compile"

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

# === The names that MONAI's tools look for
bundle_root: .
dataset_dir: "@masks"
save_execute_config: false
evaluator: {_target_: monai_gen.runner.Pipeline}
dataset: "@requests"
network_def: $Networks.of(@model)
finalize: [$monai_gen.distributed.stop()]
run: [$monai_gen.runner.Pipeline().run()]
