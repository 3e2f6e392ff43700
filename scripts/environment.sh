# Sourced by the scripts in the root. `use_environment [EXTRAS]` makes .venv if needed and puts it on the PATH.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv="${MONAI_GEN_VENV:-$root/.venv}"
tested_torch="torch==2.13.0"

venv_programs() {
  if [ -d "$venv/Scripts" ]; then echo "$venv/Scripts"; else echo "$venv/bin"; fi
}

# Windows has a python3 that only opens its store.
system_python() {
  if [ -n "${PYTHON:-}" ]; then echo "$PYTHON"; elif python3 -c "" 2>/dev/null; then echo python3; else echo python; fi
}

has_allowed_torch() {
  python - 2>/dev/null <<'PYTHON'
from importlib.metadata import version
raise SystemExit(not (2, 10) <= tuple(map(int, version("torch").split(".")[:2])) < (3, 0))
PYTHON
}

# PyPI's build has no CUDA on Windows, and on Linux it needs a new driver and has no kernels for a V100.
# The CUDA 12.6 build serves every GPU before Blackwell, whose compute capability is 10.
install_torch() {
  local capability build=cu126
  if capability=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null); then
    if grep -qE '^[0-9]{2,}\.' <<<"$capability"; then build=cu130; fi
    python -m pip install --quiet "$tested_torch" --index-url "https://download.pytorch.org/whl/$build" && return
    echo "PyTorch's $build build could not be installed, so pip's usual build is tried."
  fi
  # Where the tested PyTorch has no wheel, the next step takes another that setup.cfg allows.
  python -m pip install --quiet "$tested_torch" || true
}

use_environment() {
  local extras="${1:-}" stamp wanted
  wanted="$root $(cksum <"$root/setup.cfg")"
  [ -x "$(venv_programs)/python" ] || "$(system_python)" -m venv "$venv"
  venv=$(cd "$venv" && pwd)
  stamp="$venv/.installed$extras"
  PATH="$(venv_programs):$PATH"
  if [ "$(cat "$stamp" 2>/dev/null)" != "$wanted" ]; then
    echo "Installing into $venv"
    has_allowed_torch || install_torch
    (cd "$root" && python -m pip install --quiet --editable ".${extras:+[$extras]}")
    if [ "$extras" = test ]; then
      # The tests run only nnU-Net's check of a data set, which needs none of what it trains with.
      python -m pip install --quiet --no-deps nnunetv2==2.8.1 acvl-utils batchgenerators
    fi
    echo "$wanted" >"$stamp"
  fi
}
