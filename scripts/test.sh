#!/usr/bin/env bash
# Installs what is missing, builds, and runs the specs: all on the CPU, and the #device ones on simulated CUDA too.
# A run of all of them also fails if some CUDA kernel was never launched.
#
#   scripts/test.sh [BUSTED OPTION...] [SPEC...]    name specs from the repository's root
source "$(dirname "$0")/lib/common.sh"
source "$root/scripts/lib/packages.sh"
source "$root/scripts/lib/build.sh"
source "$root/scripts/lib/specs.sh"

offer_help "$@"
need_packages build test
configure --preset test
compile
mkdir "$scratch/kernels"
LOCKSTEP_SIM_COVERAGE=$scratch/kernels run_specs "CPU and simulated CUDA" 'cpu|cuda' "$@"
if (($# == 0)) && builds lockstep-cuda-sim; then require_every_kernel "$scratch/kernels"; fi
finish_tally
