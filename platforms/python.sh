#!/usr/bin/env bash
# python.sh VERSION [flags of smoke.py]: another Python, such as 3.12 or the free-threaded 3.14t.
# TORCH=2.11.0 picks another torch.
source "$(dirname "$0")/common.sh"
version=$1 place=$PLATFORMS/python-$1-torch-$TORCH
shift
python=$place/bin/python

if [ ! -e "$place/ready" ]; then
  abi=cp${version//./}
  [ "$version" != 3.12 ] || abi=cpython
  conda_create "$place" "python=${version%t}.*=*_$abi" pip
  if "$root/.venv/bin/pip" show torch 2>/dev/null | grep -x "Version: $TORCH" >/dev/null; then
    # Its CUDA libraries are the same for every Python, and take gigabytes.
    "$python" -m pip install "${pip_flags[@]}" --no-deps "torch==$TORCH"
    ln -sf "$root"/.venv/lib/python3*/site-packages/nvidia "$("$python" -c 'import site; print(site.getsitepackages()[0])')"
  else
    "$python" -m pip install "${pip_flags[@]}" "torch==$TORCH"
  fi
  "$python" -m pip install "${pip_flags[@]}" "${dependencies[@]}"
  touch "$place/ready"
fi

export PYTHONPATH=$root/src NUMBA_CACHE_DIR=$place/kernels
rm -rf "$NUMBA_CACHE_DIR"
"$python" "$here/smoke.py" "$@"
"$python" "$here/smoke.py" "$@" --warm
