#!/usr/bin/env bash
# arm.sh linux|apple [flags of smoke.py]: aarch64 under qemu. "apple" compiles for an M1, into Apple's object format.
source "$(dirname "$0")/common.sh"
target=$1 place=$PLATFORMS/arm-torch-$TORCH
shift
system=$place/debian/usr/aarch64-linux-gnu

if [ ! -e "$place/ready" ]; then
  rm -rf "$place"
  mkdir -p "$place/packages"
  (cd "$place/packages" && apt-get download -qq qemu-user-static lib{c6,stdc++6,gcc-s1}-arm64-cross)
  for package in "$place"/packages/*.deb; do dpkg --extract "$package" "$place/debian"; done
  CONDA_OVERRIDE_GLIBC=2.36 conda_create "$place/python" --platform linux-aarch64 --no-pyc python=3.14
  python3 -m pip install "${pip_flags[@]}" --python-version 3.14 --target "$place/site" \
    --platform=manylinux{2014,_2_{17,18,24,25,26,27,28,34}}_aarch64 "torch==$TORCH" "${dependencies[@]}"
  touch "$place/ready"
fi

# qemu would show the host's processor, on which `import torch` crashes. Files under its -L win: describe a Graviton 2.
mkdir -p "$system/proc"
for ((number = 0; number < $(nproc --all); number++)); do
  cpu=$system/sys/devices/system/cpu/cpu$number
  mkdir -p "$cpu/regs/identification" "$cpu/cache/index2"
  echo 0x00000000413fd0c1 >"$cpu/regs/identification/midr_el1"
  echo 0K >"$cpu/cache/index2/size"
  printf '%s\t: %s\n' processor $number \
    Features "fp asimd evtstrm aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm lrcpc dcpop asimddp ssbs" \
    "CPU implementer" 0x41 "CPU architecture" 8 "CPU variant" 0x3 "CPU part" 0xd0c "CPU revision" 1
  echo
done >"$system/proc/cpuinfo"

processor=neoverse-n1 script=smoke.py
[ "$target" != apple ] || processor=max,pauth=off,sve=off script=as_apple.py
export PYTHONPATH=$root/src:$place/site NUMBA_CACHE_DIR=$place/kernels-$target
rm -rf "$NUMBA_CACHE_DIR"
smoke() { "$place/debian/usr/bin/qemu-aarch64-static" -cpu $processor -L "$system" "$place/python/bin/python3.14" "$here/$script" "$@"; }
smoke "$@"
smoke "$@" --warm
