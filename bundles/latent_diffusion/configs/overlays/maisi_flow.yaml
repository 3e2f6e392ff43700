# MAISI's rectified flow: uniform times, shifted towards noise for latents larger than 32x32x32.
scheduler:
  _target_: monai.networks.schedulers.RFlowScheduler
  use_discrete_timesteps: false
  use_timestep_transform: true
