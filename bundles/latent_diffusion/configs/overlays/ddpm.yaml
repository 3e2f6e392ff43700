# A DDPM process with MAISI's noise table. prediction_type may also be epsilon or sample.
scheduler:
  _target_: monai.networks.schedulers.DDPMScheduler
  schedule: scaled_linear_beta
  beta_start: 0.0015
  beta_end: 0.0195
  prediction_type: v_prediction
diffusion_time_shift: 1
controlnet_time_shift: 1
