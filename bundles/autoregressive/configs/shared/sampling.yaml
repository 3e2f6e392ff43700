# How tokens are drawn, in previews and in generation.
temperature: 1            # lower is more typical and less varied
top_k: null               # draw among this many likeliest codes only

inferer:
  _target_: monai_gen.inferers.TokenSampler
  temperature: "@temperature"
  top_k: "@top_k"
