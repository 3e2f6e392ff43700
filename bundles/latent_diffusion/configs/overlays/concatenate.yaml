# Widens a base_model's U-Net for the mask, and trains it on the labelled scans with their own labels only.
mask_input: concat
default_mask_guidance: 1.5
early_share: 0
label_weight: 1
added_body_label: null
diffusion_patches::with_unlabelled: false
