# What the stages that train on latents share.
include: [../encode.yaml]

latent_patch_size: <preset>          # in latent voxels; null trains on whole volumes
small_patch_size: <preset>           # if set, small_patch_share of the samples have this size instead
small_patch_share: 0.9
augmented_share: 0.75                # the share of samples that are augmented_copies
modality_dropout: 0.1                # the share of samples without their modality, which guidance needs
mask_dropout: 0.1                    # the same for the mask,
condition_dropout: 0.1               # and for a given scan, the text and each covariate
roi_weight: 10                       # of the loss over roi_labels, where a network reads the mask
image_loss_weight: 0                 # of an L1 loss through the frozen decoder,
image_loss_level: 0.3                # for samples up to this noise level

patch_extras: $[]                    # each adds to a patch what a conditioner reads
roi_ids: $@dataset.ids_of(@roi_labels)
field_conditioners: $monai_gen.networks.conditioners_for_fields(@dataset, @sentence_encoder)
connections: {device: "@device", text_encoder: "@sentence_encoder", large_encoder: "@encoder"}
image_loss: $monai_gen.losses.ImageSpaceLoss(@model.whole_codec(@device).decode, @image_loss_weight, @image_loss_level) if @image_loss_weight else None

dropout:
  modality: "@modality_dropout"
  mask: "@mask_dropout"
  scan: "@condition_dropout"
  text: "@condition_dropout"
  covariate: "@condition_dropout"
