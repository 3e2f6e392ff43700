# From scans to synthetic image/label pairs and a report on them. Every setting of the included files works here too.
data: null                # a Decathlon or nnU-Net folder, a data list or a folder of volumes; null is phantoms
output_dir: output
preset: tiny              # tiny, small, medium or maisi
seed: 0
base_model: null          # a model folder to fine-tune
stages: [autoencoder, encode, diffusion, controlnet, generate, evaluate]
masks: "@held_out_cases"
mask_split: null          # the cases that give the masks: held_out, which null is, training or all
max_masks: <preset>
measures: [intensity, spectrum, variety, masks, copies, autoencoder]   # the quick ones; evaluate.yaml has two more
segmenter_steps: <preset>
segmenter_patch_size: <preset>

include: [autoencoder.yaml, diffusion.yaml, controlnet.yaml, generate.yaml, evaluate.yaml]
without: [model_dir, samples, train_data]
imports: []
initialize: [$import monai_gen, $monai_gen.runner.prepare()]
held_out_cases: $monai_gen.generation.cases_of_run(@dataset, @mask_split or 'held_out', limit=@max_masks)
samples_dir: $@output_dir / 'samples'
real_scans: {..., data: "@dataset", train_data: null, cache: $@output_dir / 'cache/report'}
study: {..., samples: "@samples_dir", strict: false}
segmenter_recipe: {..., steps: $@max_steps or @segmenter_steps}

# From the included files, for `name::argument` to reach. scripts/refresh.py writes these lines.
aliases: {...}
all_measures: {..., features: {...}, intensity: {...}, spectrum: {...}, variety: {...}, masks: {...}, copies: {...}, usefulness: {...}, autoencoder: {...}}
anatomy_sizes: {...}
augmentation: {..., transforms: [{...}, {...}]}
autoencoder_all_handlers: [{...}, {...}, {...}, {...}, {...}, {...}, {...}, {...}]
autoencoder_best: {...}
autoencoder_evaluator: {...}
autoencoder_loader: {...}
autoencoder_loss_terms: {...}
autoencoder_network: {...}
autoencoder_optimizer: {...}
autoencoder_patches: {...}
autoencoder_preview: {...}
autoencoder_trainer: {...}
autoencoder_validation: {...}
autoencoder_validation_patches: {...}
by_scan_size: {...}
by_slice_size: {...}
connections: {...}
controlnet_all_handlers: [{...}, {...}, {...}, {...}, {...}, {...}, {...}, {...}]
controlnet_best: {...}
controlnet_denoiser: {...}
controlnet_evaluator: {...}
controlnet_export: {...}
controlnet_loader: {...}
controlnet_loss_terms: {...}
controlnet_network: {...}
controlnet_optimizer: {...}
controlnet_patches: {...}
controlnet_preview: {...}
controlnet_trainer: {...}
controlnet_validation: {...}
controlnet_validation_patches: {...}
copy_guard: {...}
covariate_values: {...}
data_list: {...}
dataset: {...}
decoder: {...}
demographics: {...}
diffusion_all_handlers: [{...}, {...}, {...}, {...}, {...}, {...}, {...}, {...}]
diffusion_best: {...}
diffusion_denoiser: {...}
diffusion_evaluator: {...}
diffusion_loader: {...}
diffusion_loss_terms: {...}
diffusion_optimizer: {...}
diffusion_patches: {...}
diffusion_preview: {...}
diffusion_snapshot: {...}
diffusion_trainer: {...}
diffusion_validation: {...}
diffusion_validation_patches: {...}
discriminator_network: {...}
discriminator_optimizer: {...}
dropout: {...}
encoder: {...}
evaluator: {...}
guidance: {...}
inferer: {...}
latent_augmentation: {...}
latent_cache: {...}
latent_encoder: {...}
model: {...}
report: {...}
requests: {..., layout: {...}, edit_options: {...}}
sample_folder: {...}
sample_generator: {...}
scheduler: {...}
segmenter_augmentation: {..., transforms: [{...}, {...}, {...}, {...}]}
segmenter_network: {..., norm: [{...}, {...}]}
synthesizer: {...}
train: {..., trainer: {...}}
unet_network: {...}
