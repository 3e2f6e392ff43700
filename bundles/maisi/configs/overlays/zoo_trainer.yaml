# Goes over train.json of the model zoo's maisi_ct_generative 0.4.5. See docs/maisi.md.
train::trainer::_target_: monai_gen.engines.MAISIControlNetTrainer

# The zoo's own strict loading stops at attention projections that its files hold and its networks never apply.
load_diffusion:
  _target_: monai_gen.weights.maisi.state.load_published_state
  network: "@diffusion_unet"
  state: $@checkpoint_diffusion_unet['unet_state_dict']

load_controlnet:
  _target_: monai_gen.weights.maisi.state.load_published_state
  _requires_: ["@load_diffusion", "@copy_controlnet_state"]
  network: "@controlnet"
  state: $@checkpoint_controlnet['controlnet_state_dict']
