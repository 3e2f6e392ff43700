# Stage 1: an autoencoder, trained on random patches. The data's settings are in shared/training.yaml.
output_dir: output
autoencoder_steps: <preset>
autoencoder_batch_size: <preset>
autoencoder_learning_rate: <preset>
autoencoder_patch_size: <preset>
autoencoder_channels: <preset>       # each level after the first halves the size
compression: null                    # for each axis, such as [4, 4, 2] for thick slices; null is the same for all
autoencoder_res_blocks: <preset>
autoencoder_norm_groups: <preset>
autoencoder_norm_eps: <preset>       # a large one makes GroupNorm depend less on the patch that it sees
maisi_autoencoder: <preset>          # build the AutoencoderKL below as AutoencoderKlMaisi, which NVIDIA's configs load
latent_channels: <preset>
kl_weight: <preset>
spectral_weight: <preset>
adversarial_weight: <preset>         # 0 trains no discriminator
adversarial_start: <preset>
feature_matching_weight: 0           # of the discriminator's inner features
discriminator_channels: <preset>
discriminator_layers: <preset>
discriminator_learning_rate: <preset>
perceptual_network: null             # a Hugging Face ResNet, such as microsoft/resnet-50, turns the perceptual term on
perceptual_weight: 0.1
latent_dropout: 0                    # the share of latent elements that are zeroed in training
encoder_freeze_step: null            # from here only the decoder trains, and latents stay valid
input_key: image                     # of a patch, after its transforms
target_key: null                     # null is the input

include: [shared/training.yaml, {file: shared/trainer.yaml, STAGE: autoencoder}]
stages: [autoencoder]
imports: []
initialize: [$import monai_gen, $monai_gen.runner.prepare()]

# `_mode_: callable` leaves the class and its arguments unbuilt, so that the manifest can record them.
autoencoder_network:
  _target_: monai.networks.nets.AutoencoderKL
  _mode_: callable
  spatial_dims: $@dataset.spatial_dims
  in_channels: $@dataset.num_channels
  out_channels: $@dataset.num_channels
  latent_channels: "@latent_channels"
  channels: "@autoencoder_channels"
  num_res_blocks: "@autoencoder_res_blocks"
  norm_num_groups: "@autoencoder_norm_groups"
  norm_eps: "@autoencoder_norm_eps"
  attention_levels: $[False] * len(@autoencoder_channels)
  with_encoder_nonlocal_attn: false
  with_decoder_nonlocal_attn: false

discriminator_network:
  _target_: monai.networks.nets.PatchDiscriminator
  _mode_: callable
  spatial_dims: $@dataset.spatial_dims
  in_channels: $@dataset.num_channels
  channels: "@discriminator_channels"
  num_layers_d: "@discriminator_layers"
  kernel_size: 3
  norm: instance

autoencoder: $@model.start_autoencoder(@autoencoder_network, as_maisi=@maisi_autoencoder, compression=@compression)
discriminator: $monai_gen.networks.Architecture.of(@discriminator_network).build(@seed, 'discriminator')

scan_cache: $monai_gen.data.ScanCache(@output_dir / 'cache/scans', @dataset)

augmentation:
  _target_: monai.transforms.Compose
  transforms:
    - {_target_: monai.transforms.RandFlipd, keys: [image, valid], spatial_axis: 0, prob: 0.5}
    - {_target_: monai.transforms.RandScaleIntensityd, keys: image, factors: 0.1, prob: 0.3}

patch_transform: $None               # for training and validation; it may add input_key or target_key

autoencoder_patches:
  _target_: monai_gen.data.ScanPatches
  cache: "@scan_cache"
  cases: $@dataset.train
  patch_size: "@autoencoder_patch_size"
  multiple: $@autoencoder.architecture.stride
  transform: $monai.transforms.Compose([@augmentation, @patch_transform]) if @patch_transform else @augmentation
  seed: "@seed"

# Twice the training size, which also shows how the network carries over to larger volumes.
autoencoder_validation_patches:
  _target_: monai_gen.data.ScanPatches
  cache: "@scan_cache"
  cases: $@dataset.validation
  patch_size: $@autoencoder_patch_size and [2 * size for size in @autoencoder_patch_size]
  transform: "@patch_transform"
  multiple: $@autoencoder.architecture.stride
  seed: "@seed"

discriminator_optimizer:
  _target_: monai_gen.engines.OptimizerStep
  optimizer: $monai_gen.engines.make_optimizer('adamw', @discriminator.parameters(), @discriminator_learning_rate)
  max_grad_norm: "@max_grad_norm"

autoencoder_evaluator:
  _target_: monai_gen.engines.AutoencoderEvaluator
  network: "@autoencoder"
  input_key: "@input_key"
  target_key: "@target_key"
  val_data_loader: $monai_gen.data.validation_loader(@autoencoder_validation_patches, max_cases=@max_validation_cases)
  weights: "@autoencoder_optimizer"
  device: "@device"
  precision: "@precision"

autoencoder_preview:
  _target_: monai_gen.handlers.ReconstructionPreview
  folder: $@output_dir / 'previews/autoencoder'
  datasets: ["@autoencoder_validation_patches", "@autoencoder_patches"]
  interval: "@preview_interval"
  count: "@num_previews"

autoencoder_export: $monai_gen.handlers.ModelExport(@model.save_autoencoder, @autoencoder, @dataset)

autoencoder_trained: "@autoencoder"

autoencoder_trainer:
  ...:
  _target_: monai_gen.engines.AutoencoderTrainer
  autoencoder: "@autoencoder"
  input_key: "@input_key"
  target_key: "@target_key"
  latent_dropout: "@latent_dropout"
  encoder_freeze_step: "@encoder_freeze_step"
  feature_matching_weight: "@feature_matching_weight"
  kl_weight: "@kl_weight"
  spectral_weight: "@spectral_weight"
  discriminator: "@discriminator"
  discriminator_optimizer: "@discriminator_optimizer"
  adversarial_weight: "@adversarial_weight"
  adversarial_start: "@adversarial_start"
  perceptual_loss: $monai_gen.losses.SliceFeatureLoss(@perceptual_network) if @perceptual_network else None
  perceptual_weight: "@perceptual_weight"
  activation_checkpointing: "@activation_checkpointing"

# From the included files, for `name::argument` to reach. scripts/refresh.py writes these lines.
aliases: {...}
autoencoder_all_handlers: [{...}, {...}, {...}, {...}, {...}, {...}, {...}, {...}]
autoencoder_best: {...}
autoencoder_loader: {...}
autoencoder_loss_terms: {...}
autoencoder_optimizer: {...}
autoencoder_validation: {...}
by_scan_size: {...}
by_slice_size: {...}
data_list: {...}
dataset: {...}
decoder: {...}
encoder: {...}
evaluator: {...}
inferer: {...}
model: {...}
train: {..., trainer: {...}}
