# Writes a map of a token model's surprise for each scan, under OUTPUT_DIR/likelihood. High values are unusual.

# === Usual settings
model_dir: output/model     # The model folder.
scans: null                 # The real scans to start from: a file, a folder or a data list.
output_dir: output          # The folder that the results go to.

# === Further settings: the run
stages: [likelihood]        # The stages to run.
device: auto                # The device, such as cuda:1; auto takes CUDA, then MPS, then the CPU.
precision: auto             # The precision: auto, fp32, bf16 or fp16.
device_memory_gb: null      # GPU memory for batches and decoding; null is 80% of what is free.
memory_limit_gb: null       # Host memory for encoding and decoding; null is half of what is free.
scratch_dir: null           # A folder for what does not fit memory; null is the temporary one.

# === Further settings: data
modality: null              # The modality, such as ct or mri_t1; null is the data's or the model's.

# === Further settings: labels and columns
text_encoder: null          # The Hugging Face model that reads sentences; null is all-MiniLM-L6-v2.

# === Further settings: generation
temperature: 1              # Below 1, a token model's samples are more typical and less varied.
top_k: null                 # Let a token model draw only among this many likeliest codes.

# === Imports
package:
  - $import monai_gen
  - $from pathlib import Path
  - $from monai_gen.exchange.networks import Networks
  - $from monai_gen.generation.scan_planning import scan_cases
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

codec: $@model.codec(@device, encoder=@encoder, decoder=@decoder)
sentence_encoder: $TextEncoder(@text_encoder)

# === The likelihood stage: for each scan, a map of the model's surprise
likelihood_mapper:
  _target_: monai_gen.engines.tokens.LikelihoodMapper
  cases: $scan_cases(@model, @scans, modality=@modality)
  token_model: $@model.token_model(@device, text_encoder=@sentence_encoder)
  codec: "@codec"
  intensity: $@model.manifest.intensity
  grid: $@model.manifest.grid
  folder: $Path(@output_dir, 'likelihood')
  handlers: [$monai_gen.handlers.ProgressBar('likelihood')]

# === The names that MONAI's tools look for
bundle_root: .
dataset_dir: "@scans"
save_execute_config: false
evaluator: {_target_: monai_gen.runner.Pipeline}
dataset: "@scans"
network_def: $Networks.of(@model)
finalize: [$monai_gen.distributed.stop()]
run: [$monai_gen.runner.Pipeline().run()]
