#!/usr/bin/env bash
# ruff, mypy, then pytest. Arguments go on to pytest; --slow adds the tests that take longest.
set -euo pipefail
source "$(dirname "$0")/scripts/environment.sh"
use_environment test
cd "$root"

ruff check .
ruff format --check .
mypy
# Each worker takes one thread, which is faster for the tests' small networks.
# Sorted by their number of tests, files of a few long ones would come last and leave a worker idle.
OMP_NUM_THREADS=1 pytest -n 2 --dist loadfile --no-loadscope-reorder "$@"
