# How tokens are drawn, in previews and in generation.

inferer: {_target_: monai_gen.inferers.token_sampler.TokenSampler, temperature: "@temperature", top_k: "@top_k"}
