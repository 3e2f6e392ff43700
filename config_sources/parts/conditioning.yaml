# What the stages that train on latents share.

#: use parts/encode.yaml

# === What the networks are conditioned on
# The share of samples that lack each condition, which guidance needs.
dropout: {modality: 0.1, mask: 0.1, scan: 0.1, text: 0.1, covariate: 0.1}
roi_ids: $@dataset.ids_of(@roi_labels)
field_conditioners: $conditioners_for_fields(@dataset, @sentence_encoder)
connections: {device: "@device", text_encoder: "@sentence_encoder", large_encoder: "@encoder"}
patch_extras: []   # each adds to a patch what a conditioner reads
image_loss: null   # a loss through the frozen decoder; see overlays/image_loss.yaml
