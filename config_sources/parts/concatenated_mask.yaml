# For a pipeline whose samples follow masks.

recipe::mask_input: "@mask_input"

# The mask as input channels, unless a ControlNet is to read it.
concatenated_mask: $@model.start_concatenated_mask(@unet_network, @dataset, @recipe.mask_input, body_label=@added_body_label, lesions=@roi_ids, conditions=@recipe.conditions, beside=[*@volume_conditioners, *@unet_conditioners])
diffusion_export::mask_guidance: $@recipe.default_mask_guidance if @concatenated_mask and @dropout['mask'] else None
diffusion_trainer::roi:   # The loss weighs lesions more, or all labels if there are no roi_labels.
  _target_: monai_gen.losses.RoiWeights
  labels: $@roi_ids or [label for label in @dataset.labels if label and @recipe.label_weight != 1]
  weight: $10 if @roi_ids else @recipe.label_weight
diffusion_export::body_label: "@added_body_label"
diffusion_patches::with_unlabelled: $bool(@dropout['mask']) and not @volume_conditioners   # as if their masks were dropped
diffusion_validation_patches::with_unlabelled: $bool(@dropout['mask']) and not @volume_conditioners
