# Stage 3: a diffusion U-Net on the cached latents. The data's settings are in shared/training.yaml.
output_dir: output
diffusion_steps: <preset>
diffusion_batch_size: <preset>
diffusion_learning_rate: <preset>
diffusion_loss: <preset>             # l1 or l2
diffusion_time_shift: <preset>       # above 1 trains more at high noise
flow_base_voxels: <preset>           # larger latents than this train and sample more at high noise
flow_sample_method: <preset>         # logit-normal, or uniform to train on nearly pure noise too
unet_channels: <preset>
unet_res_blocks: <preset>
unet_norm_groups: <preset>
unet_attention_levels: <preset>      # how many of the deepest levels have attention
resblock_updown: <preset>
condition_scale: <preset>            # multiplies spacing and regions; MAISI's is 100
hidden_weight: 1                     # of the loss over the region that inpainting hides
lora_rank: 0                         # above 0 adapts base_model's U-Net with LoRA, in place of training all of it
early_share: <preset>                # above 0 also stores the U-Net after this share of its steps, to guide sampling
default_early_guidance: 2
default_num_steps: null              # stored in the model, for generation; null keeps its own, at first 15

include: [shared/denoising.yaml, {file: shared/trainer.yaml, STAGE: diffusion}]
stages: [diffusion]
imports: []
initialize: [$import monai_gen, $monai_gen.runner.prepare()]

# It decides the target. overlays/ has DDPM and MAISI's own flow.
scheduler:
  _target_: monai.networks.schedulers.RFlowScheduler
  use_discrete_timesteps: false
  sample_method: "@flow_sample_method"
  scale: 1.2
  use_timestep_transform: $@flow_base_voxels is not None
  base_img_size_numel: "@flow_base_voxels"

unet_network:
  _target_: monai.apps.generation.maisi.networks.diffusion_model_unet_maisi.DiffusionModelUNetMaisi
  _mode_: callable
  spatial_dims: $@dataset.spatial_dims
  in_channels: $@model.latent_channels()
  out_channels: $@model.latent_channels()
  num_channels: "@unet_channels"
  num_res_blocks: "@unet_res_blocks"
  norm_num_groups: "@unet_norm_groups"
  attention_levels: $[level <= @unet_attention_levels for level in range(len(@unet_channels), 0, -1)]
  num_head_channels: $min(32, @unet_channels[-1])
  resblock_updown: "@resblock_updown"
  include_fc: true
  num_class_embeds: $128 if 'modality' in @conditions else None
  include_spacing_input: $'spacing' in @conditions
  include_top_region_index_input: $'region' in @conditions
  include_bottom_region_index_input: $'region' in @conditions

# The U-Net gets input channels or cross-attention for these. overlays/ and the other bundles declare some.
volume_conditioners: $[]
unet_conditioners: []                # your own
default_guidance: $dict()            # stored in the model, by conditioner
stack_conditioners: $monai_gen.networks.conditioners_for_stacks(@dataset)
position_conditioners: $[monai_gen.networks.PositionConditioner(@dataset.spatial_dims)] if 'position' in @conditions else []
extra_conditioners: $[*@position_conditioners, *@stack_conditioners, *@volume_conditioners, *@field_conditioners, *@unet_conditioners]

unet: $@model.start_unet(@unet_network, @extra_conditioners, lora_rank=@lora_rank)

diffusion_denoiser:
  _target_: monai_gen.networks.Denoiser
  unet: "@unet"
  scheduler: $@model.start_process(@scheduler)
  conditioners: $@model.start_conditioners(@unet, @condition_scale, @extra_conditioners, **@connections)
  activation_checkpointing: "@activation_checkpointing"
  unet_reads_augmentation: $bool(@latent_cache.copies and @augmented_share)

diffusion_patches:
  _target_: monai_gen.data.LatentPatches
  cache: "@latent_cache"
  cases: $@dataset.train
  patch_size: "@latent_patch_size"
  stride: $@diffusion_denoiser.stride
  labelled: $'mask' in @diffusion_denoiser.conditioners
  extras: "@patch_extras"
  reader: "@diffusion_denoiser"
  augmented_share: "@augmented_share"
  small_size: "@small_patch_size"
  small_share: "@small_patch_share"
  seed: "@seed"

diffusion_validation_patches:
  _target_: monai_gen.data.LatentPatches
  cache: "@latent_cache"
  cases: $@dataset.validation
  patch_size: "@latent_patch_size"
  stride: $@diffusion_denoiser.stride
  labelled: $'mask' in @diffusion_denoiser.conditioners
  extras: "@patch_extras"
  reader: "@diffusion_denoiser"
  seed: "@seed"

diffusion_evaluator:
  _target_: monai_gen.engines.DiffusionEvaluator
  denoiser: "@diffusion_denoiser"
  codec: $@model.latent_scaling()
  loss_function: "@diffusion_loss"
  val_data_loader: $monai_gen.data.validation_loader(@diffusion_validation_patches, max_cases=@max_validation_cases)
  weights: "@diffusion_optimizer"
  device: "@device"
  precision: "@precision"
  seed: "@seed"

diffusion_preview:
  _target_: monai_gen.handlers.SamplePreview
  folder: $@output_dir / 'previews/diffusion'
  datasets: ["@diffusion_validation_patches", "@diffusion_patches"]
  inferer: "@inferer"
  codec: "@codec"
  scales: "@preview_guidance"
  interval: "@preview_interval"
  count: "@num_previews"

diffusion_snapshot:
  _target_: monai_gen.handlers.EarlyWeights
  _disabled_: $not @early_share
  share: "@early_share"
  guidance: "@default_early_guidance"

diffusion_export: $monai_gen.handlers.ModelExport(@model.save_unet, @diffusion_denoiser, @dataset, guidance=@default_guidance, **dict(early=@diffusion_snapshot) if @early_share else dict(), **dict(num_steps=@default_num_steps) if @default_num_steps else dict())

diffusion_trained: "@diffusion_denoiser"

diffusion_trainer:
  ...:
  _target_: monai_gen.engines.DiffusionTrainer
  denoiser: "@diffusion_denoiser"
  codec: $@model.latent_scaling()
  loss_function: "@diffusion_loss"
  roi: $monai_gen.losses.RoiWeights(@roi_ids, @roi_weight)
  hidden_weight: "@hidden_weight"
  image_loss: "@image_loss"
  dropout: "@dropout"
  time_shift: "@diffusion_time_shift"

# From the included files, for `name::argument` to reach. scripts/refresh.py writes these lines.
aliases: {...}
by_scan_size: {...}
by_slice_size: {...}
connections: {...}
data_list: {...}
dataset: {...}
decoder: {...}
diffusion_all_handlers: [{...}, {...}, {...}, {...}, {...}, {...}, {...}, {...}]
diffusion_best: {...}
diffusion_loader: {...}
diffusion_loss_terms: {...}
diffusion_optimizer: {...}
diffusion_validation: {...}
dropout: {...}
encoder: {...}
evaluator: {...}
inferer: {...}
latent_augmentation: {...}
latent_cache: {...}
latent_encoder: {...}
model: {...}
train: {..., trainer: {...}}
