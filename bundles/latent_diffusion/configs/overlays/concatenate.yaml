# The mask as input channels, with only its own labels and its own guidance. A base_model's U-Net is widened for them.
mask_input: concat
default_mask_guidance: 1.5
added_body_label: null
early_share: 0
