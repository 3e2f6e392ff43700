# What every stage shares. docs/settings.md describes each setting.
output_dir: output
seed: 0
device: auto              # the best one present
precision: auto           # bf16 where the hardware has it, and fp16 on older GPUs; or fp32, bf16, fp16
modality: null            # such as ct or mri_t1; null takes it from the data or the model
num_steps: null           # of sampling; null is the model's default
solver: null              # euler, multistep or tapered; null is the model's default
device_memory_gb: null    # what encoding and decoding may keep on a GPU; null is most of what is free
memory_limit_gb: null     # and on the host; null is half of what is free
scratch_dir: null         # takes what does not fit that limit; null is the system's temporary folder
text_encoder: null        # a Hugging Face model or its folder; null is sentence-transformers/all-MiniLM-L6-v2
accept_changes: false     # continue in an output_dir although data or settings have changed

run: [$monai_gen.runner.run_stages(@stages)]
finalize: [$monai_gen.distributed.stop()]

inferer:
  _target_: monai_gen.inferers.Sampler
  num_steps: $@num_steps or @model.manifest.sampling.num_steps
  solver: $@solver or @model.manifest.sampling.solver

decoder:
  _target_: monai_gen.inferers.StreamingDecoder
  precision: "@precision"
  device_memory_gb: "@device_memory_gb"
  memory_limit_gb: "@memory_limit_gb"
  scratch_dir: "@scratch_dir"

encoder:
  _target_: monai_gen.inferers.StreamingEncoder
  precision: "@precision"
  device_memory_gb: "@device_memory_gb"
  memory_limit_gb: "@memory_limit_gb"
  scratch_dir: "@scratch_dir"

sentence_encoder: $monai_gen.networks.TextEncoder(@text_encoder)
codec: $@model.codec(@device, encoder=@encoder, decoder=@decoder)
