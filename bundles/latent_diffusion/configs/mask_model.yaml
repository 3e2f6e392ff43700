# Trains a model of label maps, and adds it to a copy of base_model. New pairs then need no real mask.
base_model: null          # the image model
size_labels: []           # the labels whose sizes can be asked for, by id or name; by default all

include: [autoencoder.yaml, diffusion.yaml]
stages: [autoencoder, encode, diffusion]
imports: [$import monai_gen]
initialize: [$monai_gen.runner.prepare()]
run: [$monai_gen.runner.run_stages(@stages)]
finalize: [$monai_gen.distributed.stop()]

conditions: []
latent_patch_size: null
adversarial_weight: 0
target_key: classes
augmentation: {transforms: []}
patch_transform: $@dataset.with_classes
autoencoder_network: {out_channels: $len(@dataset.labels)}
unet_network: {with_conditioning: true, cross_attention_dim: $len(@dataset.size_labels)}

model:
  _target_: monai_gen.weights.MaskModelInTraining
  output_dir: "@output_dir"
  image_model: "@base_model"
  seed: "@seed"

dataset:
  _target_: monai_gen.data.LabelData.of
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
    memory: $@output_dir / 'cache' / 'checked.json'
