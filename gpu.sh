#!/usr/bin/env bash
# Checks, trains and times this package on a GPU, in under ten minutes, and writes a table to paste. See ./gpu.sh --help
# It runs from this checkout on a Python that has PyTorch and MONAI, with no network. Only if there is none does it install.
set -euo pipefail
source "$(dirname "$0")/scripts/environment.sh"

has_dependencies() {
  "$1" -c 'from importlib.util import find_spec; raise SystemExit(not all(map(find_spec, ("torch", "monai"))))' 2>/dev/null
}

if [ -n "${PYTHON:-}${MONAI_GEN_VENV:-}" ]; then
  candidates=("${PYTHON:-$(venv_programs)/python}")
else
  candidates=(python python3 "$(venv_programs)/python")
fi
python=
for candidate in "${candidates[@]}"; do
  if [ -z "$python" ] && has_dependencies "$candidate"; then python=$candidate; fi
done
if [ -z "$python" ]; then
  echo "No Python here has both PyTorch and MONAI. To use one that has, name it: PYTHON=/path/to/python ./gpu.sh" >&2
  use_environment test
  python=python
fi

# The working directory stays, so that relative paths mean what the user typed. -P keeps its modules out.
PYTHONPATH="$root${PYTHONPATH:+:$PYTHONPATH}" exec "$python" -P -m tests.benchmarks.gpu "$@"
