# Trains a ControlNet that makes the frozen U-Net in OUTPUT_DIR/model, or in base_model, follow a mask.
# From top to bottom: settings, data, recipe, inferer, encoding, scheduler, networks, handlers and the trainer.
data: null
output_dir: output
preset: auto
base_model: null
max_steps: null
roi_labels: []

stages: [controlnet]
#: use parts/data.yaml
#: use parts/controlnet.yaml controlnet_scheduler=scheduler
#: use parts/end_of_training.yaml
