# Trains a model of label maps, and adds it to a copy of base_model. New pairs then need no real mask.
data: null
output_dir: output
preset: auto
base_model: null
max_steps: null
size_labels: []

stages: [autoencoder, encode, diffusion]
#: use parts/data.yaml
#: use parts/autoencoder.yaml
#: use parts/diffusion.yaml
#: use parts/end_of_training.yaml

# The stages train in OUTPUT_DIR/mask_model. Their result then joins base_model in OUTPUT_DIR/model.
model: {_target_: monai_gen.weights.families.mask_model.MaskModelInTraining, output_dir: "@output_dir", image_model: "@base_model", seed: "@seed"}

# The checked cases, with each label map in the place of its scan.
dataset:
  _target_: monai_gen.data.training.label_data.LabelData.of
  size_labels: "@size_labels"
  data:
    _target_: monai_gen.data.check_data
    data_list: "@data_list"
    label_names: "@label_names"
    base_label_names: $@model.label_names
    label_bits: "@label_bits"
    val_fraction: "@val_fraction"
    fold: "@fold"
    group_by: "@group_by"
    seed: "@seed"
    run_dir: $Path(@output_dir)
    memory: $Path(@output_dir, 'cache/checked.json')

recipe::family: mask_model
target_key: classes
augmentation::transforms: []
patch_transform: $@dataset.with_classes
autoencoder_network::out_channels: $len(@dataset.labels)
latent_augmentation: null
added_body_label: null
unet_network::with_conditioning: true
unet_network::cross_attention_dim: $len(@dataset.size_labels)
required_conditions: [context]
diffusion_snapshot: null
