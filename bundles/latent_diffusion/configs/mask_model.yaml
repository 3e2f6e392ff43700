# Trains a model of label maps, and adds it to a copy of base_model. New pairs then need no real mask.
output_dir: output
base_model: null          # the image model
size_labels: []           # the labels whose sizes can be asked for, by id or name; by default all

include: [autoencoder.yaml, diffusion.yaml]
without: [augmented_copies, add_body, planned_recipe, compression, early_share, default_early_guidance, default_num_steps]
stages: [autoencoder, encode, diffusion]
imports: []
initialize: [$import monai_gen, $monai_gen.runner.prepare()]

conditions: []
diffusion_snapshot: $None
diffusion_export: $monai_gen.handlers.ModelExport(@model.save_unet, @diffusion_denoiser, @dataset, guidance=@default_guidance)
latent_augmentation: null
added_body_label: null
recipe_planner: null
autoencoder: $@model.start_autoencoder(@autoencoder_network, as_maisi=@maisi_autoencoder)
latent_patch_size: null
adversarial_weight: 0
target_key: classes
augmentation: {..., transforms: []}
patch_transform: $@dataset.with_classes
autoencoder_network: {..., out_channels: $len(@dataset.labels)}
unet_network: {..., with_conditioning: true, cross_attention_dim: $len(@dataset.size_labels)}

model:
  _target_: monai_gen.recipes.MaskModelInTraining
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

# From the included files, for `name::argument` to reach. scripts/refresh.py writes these lines.
aliases: {...}
autoencoder_all_handlers: [{...}, {...}, {...}, {...}, {...}, {...}, {...}, {...}]
autoencoder_best: {...}
autoencoder_evaluator: {...}
autoencoder_loader: {...}
autoencoder_loss_terms: {...}
autoencoder_optimizer: {...}
autoencoder_patches: {...}
autoencoder_preview: {...}
autoencoder_trainer: {...}
autoencoder_validation: {...}
autoencoder_validation_patches: {...}
by_scan_size: {...}
by_slice_size: {...}
connections: {...}
data_list: {...}
decoder: {...}
diffusion_all_handlers: [{...}, {...}, {...}, {...}, {...}, {...}, {...}, {...}]
diffusion_best: {...}
diffusion_denoiser: {...}
diffusion_evaluator: {...}
diffusion_loader: {...}
diffusion_loss_terms: {...}
diffusion_optimizer: {...}
diffusion_patches: {...}
diffusion_preview: {...}
diffusion_trainer: {...}
diffusion_validation: {...}
diffusion_validation_patches: {...}
discriminator_network: {...}
discriminator_optimizer: {...}
dropout: {...}
encoder: {...}
evaluator: {...}
inferer: {...}
latent_cache: {...}
latent_encoder: {...}
scheduler: {...}
train: {..., trainer: {...}}
