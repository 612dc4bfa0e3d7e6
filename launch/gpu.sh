#!/usr/bin/env bash
# Trains on every GPU of this host:
#   launch/gpu.sh --config=configs/tis.py:large,wikitext103 --workdir=runs/large
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)

make -s -C "$root" install
"$root/.venv/bin/python" -m pip install -q -c "$root/requirements.txt" "jax[cuda12]"

# Naming the platform makes a missing driver an error, not a slow run on the CPU.
export JAX_PLATFORMS=cuda,cpu XLA_PYTHON_CLIENT_MEM_FRACTION=0.9
"$root/.venv/bin/python" "$root/main.py" doctor --expect=gpu --only=devices >&2
exec "$root/.venv/bin/python" "$root/main.py" "$@"
