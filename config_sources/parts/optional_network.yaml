# Learnt lesions are inserted without a network, so the model need not have one.

codec: $@model.codec(@device, encoder=@encoder, decoder=@decoder) if @model.has('autoencoder') else None
sampling_denoiser: $@model.denoiser(@device, control=@use_controlnet, codec=@codec, text_encoder=@sentence_encoder) if @model.has('unet') else None
synthesizer::guidance: $@sampling_denoiser and @model.manifest.sampling.guidance_for(@sampling_denoiser.conditioners, @guidance)
synthesizer::_disabled_: $@sampling_denoiser is None
