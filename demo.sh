#!/usr/bin/env bash
# Trains every stage and writes image/label pairs. Flags go on to the pipeline: ./demo.sh --data DIR --preset small
set -euo pipefail
source "$(dirname "$0")/scripts/environment.sh"
use_environment

command=(python -m monai.bundle run --config_file "$root/bundles/latent_diffusion/configs/pipeline.yaml" "$@")
printf '%q ' "${command[@]}"
echo
exec "${command[@]}"
