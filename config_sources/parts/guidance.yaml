# The scales of guidance.

# The scale of guidance for each condition. Null is the model's own.
guidance:
  mask: "@mask_guidance"
  early: "@early_guidance"
  modality: "@modality_guidance"
  text: "@text_guidance"
  covariate: "@covariate_guidance"
  scan: null
