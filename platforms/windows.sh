#!/usr/bin/env bash
# windows.sh [flags of smoke.py]: Windows on x64, under wine. If wine is missing, it is installed with apt.
source "$(dirname "$0")/common.sh"
place=$PLATFORMS/windows-torch-$TORCH

export WINEPREFIX=$place/prefix WINEDEBUG=-all,err+module
export WINEDLLOVERRIDES="mscoree,mshtml,winedbg.exe=;ucrtbase,msvcp140,msvcp140_atomic_wait,vcruntime140,vcruntime140_1,vcomp140=n,b"
export KMP_AFFINITY=disabled  # Intel's OpenMP would ask about NUMA, on which wine 8 aborts

if ! command -v wine >/dev/null; then
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -qqy --no-install-recommends wine wine64 >/dev/null
fi
if [ ! -e "$place/ready" ]; then
  rm -rf "$place"
  conda_create "$place/python" --platform win-64 --no-pyc python=3.12
  for_windows=("${pip_flags[@]}" --python-version 3.12 --platform win_amd64 --target "$place/site")
  python3 -m pip install "${for_windows[@]}" --no-deps "torch==$TORCH"
  python3 -m pip install "${for_windows[@]}" "${dependencies[@]}"
  rm "$place/python/DLLs/_wmi.pyd"  # `platform.machine()` would ask WMI, on which wine 8 aborts too
  wine wineboot --init
  wine winecfg -v win10
  touch "$place/ready"
fi

export PYTHONPATH="Z:$root/src;Z:$place/site" WINEPATH="Z:$place/python;Z:$place/python/Library/bin"
export NUMBA_CACHE_DIR=Z:$place/kernels
rm -rf "$place/kernels"
trap 'wineserver --wait' EXIT
smoke() { wine "$place/python/python.exe" "$here/smoke.py" "$@" </dev/null 2>&1 | cat; }  # wine needs real pipes
smoke "$@"
smoke "$@" --warm
