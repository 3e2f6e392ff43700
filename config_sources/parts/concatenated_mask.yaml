# For a pipeline whose samples follow masks.

# The mask as input channels, if mask_input or the backbone rules a ControlNet out.
concatenated_mask: $@model.start_concatenated_mask(@unet_network, @dataset, @mask_input, body_label=@added_body_label, beside=[*@volume_conditioners, *@unet_conditioners])
diffusion_export::mask_guidance: $@recipe.default_mask_guidance if @concatenated_mask and @dropout['mask'] else None
diffusion_export::body_label: "@added_body_label"
diffusion_patches::with_unlabelled: $bool(@dropout['mask']) and not @volume_conditioners   # as if their masks were dropped
diffusion_validation_patches::with_unlabelled: $bool(@dropout['mask']) and not @volume_conditioners
