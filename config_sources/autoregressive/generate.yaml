# Generates images from a token model.
model_dir: output/model
output_dir: samples
num_samples: 1
temperature: 1
top_k: null

#: use parts/generation.yaml
#: use parts/token_sampling.yaml
sampling_denoiser: $@model.token_model(@device, text_encoder=@sentence_encoder)
