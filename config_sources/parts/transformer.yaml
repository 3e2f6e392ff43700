# The transformer stage.

num_phantoms: 240
#: use parts/conditioning.yaml
#: use parts/token_sampling.yaml
recipe::family: autoregressive
latent_augmentation: null
added_body_label: null

# === The transformer stage
# Its tokens, positions and cross-attention follow from the autoencoder and the data.
transformer_network:
  _target_: monai.networks.nets.DecoderOnlyTransformer
  _mode_: callable
  attn_layers_dim: $@recipe.transformer_width
  attn_layers_depth: $@recipe.transformer_depth
  attn_layers_heads: $@recipe.transformer_heads

transformer_weights: null   # a file with a state dictionary to start from
token_model: $@model.start_token_model(@transformer_network, @dataset, @field_conditioners, weights=@transformer_weights, **@connections)

transformer_patches:
  _target_: monai_gen.data.LatentPatches
  cache: "@latent_cache"
  cases: $@dataset.train
  patch_size: null
  stride: 1
  reader: "@token_model"
  max_repeats: 10   # of a case in an epoch, if its class of a covariate is rare
  seed: "@seed"

transformer_validation_patches:
  _target_: monai_gen.data.LatentPatches
  cache: "@latent_cache"
  cases: $@dataset.validation
  patch_size: null
  stride: 1
  reader: "@token_model"
  seed: "@seed"

#: use parts/optimizer.yaml STAGE=transformer RATES=transformer NETWORK=token_model

transformer_evaluator:
  _target_: monai_gen.engines.tokens.TokenEvaluator
  token_model: "@token_model"
  codec: $@model.latent_scaling()
  val_data_loader: $validation_loader(@transformer_validation_patches, max_cases=@recipe.max_validation_cases)
  weights: "@transformer_optimizer"
  device: "@device"
  precision: "@precision"

#: use parts/sample_preview.yaml STAGE=transformer

transformer_export: $monai_gen.handlers.ModelExport(@model.save_token_model, @token_model, @dataset)

transformer_trainer:
  _target_: monai_gen.engines.TokenTrainer
  token_model: "@token_model"
  codec: $@model.latent_scaling()
  dropout: "@dropout"
#: use parts/trainer.yaml STAGE=transformer OWN="@transformer_preview",
