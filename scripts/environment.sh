# Sourced by demo.sh and runtests.sh. `use_environment [EXTRAS]` makes .venv if needed and puts it on the PATH.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

use_environment() {
  local venv="${MONAI_GEN_VENV:-$root/.venv}" extras="${1:-}"
  local stamp="$venv/.installed$extras" wanted
  wanted="$root $(cksum <"$root/setup.cfg")"
  [ -x "$venv/bin/python" ] || "${PYTHON:-python3}" -m venv "$venv"
  if [ "$(cat "$stamp" 2>/dev/null)" != "$wanted" ]; then
    echo "Installing into $venv"
    # Where the tested PyTorch has no wheel, pip takes another that setup.cfg allows.
    "$venv/bin/python" -m pip install --quiet "torch==2.13.0" || true
    "$venv/bin/python" -m pip install --quiet --editable "$root${extras:+[$extras]}"
    echo "$wanted" >"$stamp"
  fi
  export PATH="$venv/bin:$PATH"
}
