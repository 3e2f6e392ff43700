# A VQ autoencoder, a transformer over its tokens, samples, and likelihood maps of held-out scans.
data: null                # null is phantoms
output_dir: output
preset: tiny
num_samples: 4
max_masks: <preset>       # held-out scans to map
stages: [autoencoder, encode, transformer, generate, likelihood]

# A transformer's work grows with the square of its tokens, so scans are compressed more than for diffusion.
presets:
  autoencoder_channels: {tiny: [1, 16, 32], small: [1, 32, 64], maisi: [1, 64, 128, 256, 256]}
  autoencoder_patch_size: {tiny: 32, small: 32, maisi: 128}
  autoencoder_steps: {tiny: 1500, small: 6000, maisi: 200000}
  adversarial_weight: {tiny: 0, small: 0, maisi: 0.02}
  latent_channels: {tiny: 8, small: 8, maisi: 16}
  preview_interval: {tiny: 600, small: 2000, maisi: 5000}

include:
  - transformer.yaml
  - latent_diffusion/configs/overlays/vq.yaml
  - latent_diffusion/configs/autoencoder.yaml
  - generate.yaml
  - likelihood.yaml
without: [model_dir, num_steps, solver]
imports: [$import monai_gen]
initialize: [$monai_gen.runner.prepare()]
run: [$monai_gen.runner.run_stages(@stages)]
finalize: [$monai_gen.distributed.stop()]

samples_dir: $@output_dir / 'samples'
held_out_cases: $(@dataset.validation or @dataset.train)[:@max_masks]
likelihood_mapper: {cases: "@held_out_cases"}
