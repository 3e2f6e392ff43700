# Adds an L1 loss on images, through the frozen decoder, for samples up to this noise level.
image_loss:
  _target_: monai_gen.losses.image_space.ImageSpaceLoss
  decode: $@model.whole_codec(@device).decode
  weight: 1
  max_level: 0.3
