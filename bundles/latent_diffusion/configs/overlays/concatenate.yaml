# The U-Net reads the mask as more input channels, in place of a ControlNet. A base_model's U-Net is widened for them.
volume_conditioners:
  - {_target_: monai_gen.networks.conditioners.masks.LabelConditioner, labels: $@dataset.labels, factor: $@model.factor()}
default_guidance: {mask: 1.5}
early_share: 0
