#!/usr/bin/env bash
# Installs what is missing, builds, and runs the specs: all on the CPU, and the #device ones on simulated CUDA too.
#
#   scripts/test.sh [BUSTED OPTION...] [SPEC...]    name specs from the repository's root
source "$(dirname "$0")/lib/common.sh"
source "$root/scripts/lib/packages.sh"
source "$root/scripts/lib/build.sh"
source "$root/scripts/lib/specs.sh"

offer_help "$@"
need_packages build test
configure -DLOCKSTEP_SIMULATOR=ON
compile

LOCKSTEP_TEST_DEVICE=cpu run_specs "CPU" "$@"
if builds lockstep-cuda-sim; then
  run_simulated_specs "simulated CUDA" "$@"
else
  skip_simulated_specs "this build lacks the CUDA toolkit, cuDNN or NCCL" "$@"
fi
finish_tally
