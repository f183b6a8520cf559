#!/usr/bin/env bash
# Installs what is missing, builds, and trains a classifier on Fashion-MNIST: on every GPU, or else on 2 CPU ranks.
#
#   scripts/demo.sh [--data DIR] [OPTION...]    other options go to scripts/train/fashion_mnist.lua
#
# Without --data it uses the dataset-fashion-mnist package, or downloads the files where there is no such package.
source "$(dirname "$0")/lib/common.sh"
source "$root/scripts/lib/packages.sh"
source "$root/scripts/lib/build.sh"
source "$root/scripts/lib/fashion_mnist.sh"
source "$root/scripts/lib/nvidia.sh"

offer_help "$@"
data=
options=()
while (($# > 0)); do
  case $1 in
    --data)
      (($# > 1)) || bad_usage "--data needs a folder"
      data=$2
      shift
      ;;
    --data=*) data=${1#*=} ;;
    *) options+=("$1") ;;
  esac
  shift
done
[[ -z $data || -d $data ]] || die "there is no folder $data"

need_packages build
[[ $data ]] || find_fashion_mnist

configure
if have_nvidia_driver; then
  compile
else
  ! builds lockstep-cuda ||
    say "There is no NVIDIA driver, so the CUDA plug-in is left for a later \`cmake --build $build\`"
  compile lockstep_cpu
fi

gpus=$(count_gpus)
if ((gpus > 0)); then
  say "Training on $gpus GPU(s)"
  ranks=(-n "$gpus" --device cuda)
else
  ! have_nvidia_driver || say "There is an NVIDIA driver, but $(why_no_gpu)"
  say "Training on 2 CPU ranks"
  ranks=(-n 2 --device cpu)
fi
"$build/bin/lockstep" run "${ranks[@]}" "$root/scripts/train/fashion_mnist.lua" --data "$data" "${options[@]}"
