# Samples from a token model. shared/sampling.yaml and latent_diffusion's generate.yaml have the other settings.
model_dir: output/model
output_dir: samples
num_samples: 1

include: [shared/sampling.yaml, latent_diffusion/configs/generate.yaml]
without: [num_steps, solver]
imports: []
initialize: [$import monai_gen, $monai_gen.runner.prepare()]

sampling_denoiser: $@model.token_model(@device, text_encoder=@sentence_encoder)

# From the included files, for `name::argument` to reach. scripts/refresh.py writes these lines.
aliases: {...}
anatomy_sizes: {...}
copy_guard: {...}
covariate_values: {...}
decoder: {...}
demographics: {...}
encoder: {...}
evaluator: {...}
guidance: {...}
inferer: {...}
real_scans: {...}
requests: {..., layout: {...}, edit_options: {...}}
sample_folder: {...}
sample_generator: {...}
synthesizer: {...}
