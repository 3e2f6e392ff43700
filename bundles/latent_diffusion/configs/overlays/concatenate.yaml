# The U-Net reads the mask as more input channels, in place of a ControlNet. A base_model's U-Net is widened for them.
volume_conditioners: ["$monai_gen.networks.LabelConditioner(@dataset.labels, @model.factor())"]
default_guidance: {mask: 1.5}
early_share: 0
