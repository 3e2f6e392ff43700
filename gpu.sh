#!/usr/bin/env bash
# The GPU tests, and this package beside stock MONAI, in ten minutes. Prints a table to paste. See ./gpu.sh --help
set -euo pipefail
source "$(dirname "$0")/scripts/environment.sh"
use_environment test
cd "$root"

exec python -m tests.benchmarks.gpu "$@"
