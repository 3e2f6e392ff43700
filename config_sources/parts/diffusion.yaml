# The diffusion stage.

#: use parts/conditioning.yaml
recipe::lora_rank: "@lora_rank"
recipe::backbone: "@backbone"

# === The diffusion stage
# The scheduler sets what the U-Net predicts: velocity, noise or the clean latent. overlays/ has DDPM and MAISI's flow.
scheduler:
  _target_: monai.networks.schedulers.RFlowScheduler
  use_discrete_timesteps: false
  sample_method: $@recipe.flow_sample_method
  scale: 1.2
  use_timestep_transform: $@recipe.flow_base_voxels is not None
  base_img_size_numel: $@recipe.flow_base_voxels

# Any backbone gets those of these arguments that its constructor names, and num_channels also as `channels`.
unet_network:
  _target_: $monai_gen.networks.backbones.backbone_class(@recipe.backbone)
  _mode_: callable
  spatial_dims: $@dataset.spatial_dims
  in_channels: $@model.latent_channels()
  out_channels: $@model.latent_channels()
  num_channels: $@recipe.unet_channels
  num_res_blocks: $@recipe.unet_res_blocks
  level_strides: $@recipe.unet_strides
  norm_num_groups: $@recipe.unet_norm_groups
  attention_levels: $[depth <= @recipe.unet_attention_levels for depth in range(len(@recipe.unet_channels), 0, -1)]
  num_head_channels: $min(32, @recipe.unet_channels[-1])
  resblock_updown: $@recipe.resblock_updown
  include_fc: true
  num_class_embeds: $128 if 'modality' in @recipe.conditions else None
  include_spacing_input: $'spacing' in @recipe.conditions
  include_top_region_index_input: $'region' in @recipe.conditions
  include_bottom_region_index_input: $'region' in @recipe.conditions

# The U-Net gets input channels or cross-attention for each of these conditioners.
position_conditioners: $[PositionConditioner(@dataset.spatial_dims)] * ('position' in @recipe.conditions)
stack_conditioners: $conditioners_for_stacks(@dataset)
volume_conditioners: []   # such as another scan; the other bundles declare some
concatenated_mask: []
augmentation_code: $@model.start_augmentation_code(@unet_network, bool(@latent_cache.copies))
extra_conditioners: $[*@augmentation_code, *@position_conditioners, *@stack_conditioners, *@concatenated_mask, *@volume_conditioners, *@field_conditioners, *@unet_conditioners]
default_guidance: {}   # the scales to store in the model, by conditioner

unet: $@model.start_unet(@unet_network, @extra_conditioners, lora_rank=@lora_rank, pretrained=@pretrained_backbone)
# A backbone that does not accept one of these is refused. It does without the recipe's other conditions.
required_conditions: $@conditions or ['modality'] * ('modality' in @recipe.conditions and len(@dataset.modalities) > 1)

diffusion_denoiser:
  _target_: monai_gen.networks.Denoiser
  unet: "@unet"
  scheduler: $@model.start_process(@scheduler)
  conditioners: $@model.start_conditioners(@unet, @recipe.condition_scale, @extra_conditioners, wanted=@recipe.conditions, required=@required_conditions, **@connections)
  activation_checkpointing: "@activation_checkpointing"
  unet_reads_augmentation: $bool(@latent_cache.copies)

#: use parts/latent_patches.yaml STAGE=diffusion
diffusion_optimizer::optimizer: $monai_gen.engines.make_optimizer(@recipe.optimizer, @diffusion_denoiser.parameters(), @learning_rate or @recipe.diffusion_learning_rate, @recipe.diffusion_weight_decay)
diffusion_patches::labelled: $'mask' in @diffusion_denoiser.conditioners
diffusion_validation_patches::labelled: $'mask' in @diffusion_denoiser.conditioners
diffusion_patches::labelled_repeats: 3   # where only some cases have labels
diffusion_patches::body_dropout: 0.75   # the share of masks that are shown without an added body label
diffusion_validation_patches::body_dropout: 0

# Keeps the U-Net as it was early in training. Sampling then steers away from that one's mistakes.
diffusion_snapshot:
  _target_: monai_gen.handlers.early.EarlyWeights
  _disabled_: $not @recipe.early_share
  share: $@recipe.early_share
  guidance: $@recipe.default_early_guidance

diffusion_export:
  _target_: monai_gen.handlers.ModelExport
  save: $@model.save_unet
  network: "@diffusion_denoiser"
  data: "@dataset"
  guidance: "@default_guidance"
  early: "@diffusion_snapshot"
  num_steps: $@recipe.num_steps_for(@scheduler)

diffusion_trainer:
  _target_: monai_gen.engines.DiffusionTrainer
  denoiser: "@diffusion_denoiser"
  codec: $@model.latent_scaling()
  loss_function: $@recipe.diffusion_loss
  roi: {_target_: monai_gen.losses.RoiWeights, labels: "@roi_ids", weight: 10}
  image_loss: "@image_loss"
  dropout: "@dropout"
  time_shift: $@recipe.diffusion_time_shift
#: use parts/trainer.yaml STAGE=diffusion OWN="@diffusion_snapshot","@diffusion_preview",
