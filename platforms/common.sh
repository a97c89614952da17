# Sourced by each platform's script. They install into $PLATFORMS, and need micromamba on an x86 Debian or Ubuntu.
set -euo pipefail
here=$(dirname "$(realpath "${BASH_SOURCE[0]}")")
root=$(dirname "$here")
PLATFORMS=${PLATFORMS:-${XDG_CACHE_HOME:-$HOME/.cache}/normkit-platforms}
TORCH=${TORCH:-2.14.1}

# torch's own are named, because pip would otherwise fetch the CUDA libraries for it too.
dependencies=(numba platformdirs rich filelock typing_extensions sympy networkx jinja2 fsspec setuptools)
pip_flags=(--quiet --no-cache-dir --no-compile --only-binary=:all: --no-warn-conflicts)
unset PYTHONDONTWRITEBYTECODE

conda_create() {
  command -v micromamba >/dev/null || { echo "$0 needs micromamba, to install another Python" >&2; exit 1; }
  micromamba create --quiet --yes --root-prefix "$PLATFORMS/mamba" --channel conda-forge --prefix "$@"
}
