# From scans to synthetic image/label pairs and a report on them. Every setting of the included files works here too.
data: null                # a Decathlon or nnU-Net folder, a data list or a folder of volumes; null is phantoms
output_dir: output
preset: tiny              # tiny, small or maisi
seed: 0
base_model: null          # a model folder to fine-tune
stages: [autoencoder, encode, diffusion, controlnet, generate, evaluate]
masks: "@held_out_cases"
max_masks: <preset>
measures: [intensity, spectrum, variety, masks, copies, autoencoder]   # the quick ones; evaluate.yaml has two more
segmenter_steps: <preset>
segmenter_patch_size: <preset>

include: [autoencoder.yaml, diffusion.yaml, controlnet.yaml, generate.yaml, evaluate.yaml]
without: [model_dir, samples, train_data]
imports: [$import monai_gen]
initialize: [$monai_gen.runner.prepare()]
run: [$monai_gen.runner.run_stages(@stages)]
finalize: [$monai_gen.distributed.stop()]
held_out_cases: $(@dataset.validation or @dataset.train)[:@max_masks]
samples_dir: $@output_dir / 'samples'
real_scans: {data: "@dataset", train_data: null, cache: $@output_dir / 'cache/report'}
study: {samples: "@samples_dir", strict: false}
segmenter_recipe: {steps: $@max_steps or @segmenter_steps}

# The included files declare these. They are named here so that `name::argument` in a flag or overlay can reach them.
dataset: {}
augmentation: {}
autoencoder_network: {}
discriminator_network: {}
autoencoder_optimizer: {}
discriminator_optimizer: {}
autoencoder_preview: {}
autoencoder_trainer: {}
scheduler: {}
unet_network: {}
diffusion_optimizer: {}
diffusion_preview: {}
diffusion_trainer: {}
controlnet_network: {}
controlnet_optimizer: {}
controlnet_preview: {}
controlnet_trainer: {}
inferer: {}
sample_generator: {}
