# Adapts base_model's U-Net, and also writes OUTPUT_DIR/adapter.safetensors. It combines with concatenate.yaml.
lora_rank: 8
stages: [diffusion, generate]
