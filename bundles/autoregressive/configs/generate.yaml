# Samples from a token model. shared/sampling.yaml and latent_diffusion's generate.yaml have the other settings.
model_dir: output/model
output_dir: samples
num_samples: 1

include: [shared/sampling.yaml, latent_diffusion/configs/generate.yaml]
without: [num_steps, solver]
imports: [$import monai_gen]
initialize: [$monai_gen.runner.prepare()]
run: [$monai_gen.runner.run_stages(@stages)]
finalize: [$monai_gen.distributed.stop()]

sampling_denoiser: $@model.token_model(@device, text_encoder=@sentence_encoder)
