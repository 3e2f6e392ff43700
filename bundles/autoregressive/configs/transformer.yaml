# A transformer that predicts each token of a VQ autoencoder's latent from those before it.
output_dir: output
planned_recipe: false
transformer_steps: <preset>
transformer_batch_size: <preset>
transformer_learning_rate: <preset>
transformer_width: <preset>
transformer_depth: <preset>
transformer_heads: <preset>
transformer_weights: null            # a state dictionary to start from; base_model does the same for a model folder
num_phantoms: 240

presets:
  transformer_steps: {tiny: 1200, small: 6000, medium: 50000, maisi: 200000}
  transformer_batch_size: {tiny: 1, small: 2, medium: 2, maisi: 4}
  transformer_learning_rate: {tiny: 0.003, small: 0.002, medium: 1.0e-3, maisi: 3.0e-4}
  transformer_width: {tiny: 96, small: 128, medium: 256, maisi: 512}
  transformer_depth: {tiny: 3, small: 4, medium: 8, maisi: 16}
  transformer_heads: {tiny: 3, small: 4, medium: 8, maisi: 8}

include: [shared/sampling.yaml, latent_diffusion/configs/shared/denoising.yaml, {file: latent_diffusion/configs/shared/trainer.yaml, STAGE: transformer}]
without: [latent_patch_size, small_patch_size, small_patch_share, roi_weight, image_loss_weight, image_loss_level, num_steps, solver, augmented_copies, augmented_share, add_body]
stages: [transformer]
imports: []
initialize: [$import monai_gen, $monai_gen.runner.prepare()]

latent_augmentation: null
added_body_label: null

# Its tokens, positions and cross-attention follow from the autoencoder and the data.
transformer_network:
  _target_: monai.networks.nets.DecoderOnlyTransformer
  _mode_: callable
  attn_layers_dim: "@transformer_width"
  attn_layers_depth: "@transformer_depth"
  attn_layers_heads: "@transformer_heads"

token_model: $@model.start_token_model(@transformer_network, @dataset, @field_conditioners, weights=@transformer_weights, **@connections)

transformer_patches:
  _target_: monai_gen.data.LatentPatches
  cache: "@latent_cache"
  cases: $@dataset.train
  patch_size: null
  stride: 1
  reader: "@token_model"
  seed: "@seed"

transformer_validation_patches:
  _target_: monai_gen.data.LatentPatches
  cache: "@latent_cache"
  cases: $@dataset.validation
  patch_size: null
  stride: 1
  reader: "@token_model"
  seed: "@seed"

transformer_evaluator:
  _target_: monai_gen.engines.TokenEvaluator
  token_model: "@token_model"
  codec: $@model.latent_scaling()
  val_data_loader: $monai_gen.data.validation_loader(@transformer_validation_patches, max_cases=@max_validation_cases)
  weights: "@transformer_optimizer"
  device: "@device"
  precision: "@precision"

transformer_preview:
  _target_: monai_gen.handlers.SamplePreview
  folder: $@output_dir / 'previews/transformer'
  datasets: ["@transformer_validation_patches", "@transformer_patches"]
  inferer: "@inferer"
  codec: "@codec"
  scales: "@preview_guidance"
  interval: "@preview_interval"
  count: "@num_previews"

transformer_export: $monai_gen.handlers.ModelExport(@model.save_token_model, @token_model, @dataset)

transformer_trained: "@token_model"

transformer_trainer:
  ...:
  _target_: monai_gen.engines.TokenTrainer
  token_model: "@token_model"
  codec: $@model.latent_scaling()
  dropout: "@dropout"

# From the included files, for `name::argument` to reach. scripts/refresh.py writes these lines.
aliases: {...}
by_scan_size: {...}
by_slice_size: {...}
connections: {...}
data_list: {...}
dataset: {...}
decoder: {...}
dropout: {...}
encoder: {...}
evaluator: {...}
inferer: {...}
latent_cache: {...}
latent_encoder: {...}
model: {...}
train: {..., trainer: {...}}
transformer_all_handlers: [{...}, {...}, {...}, {...}, {...}, {...}, {...}, {...}]
transformer_best: {...}
transformer_loader: {...}
transformer_loss_terms: {...}
transformer_optimizer: {...}
transformer_validation: {...}
