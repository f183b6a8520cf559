#!/usr/bin/env bash
# Compiles the CUDA kernels as the build does, for sm_80 and sm_90, and fails if ptxas spills a register or needs a
# stack. It needs nvcc, but no GPU.
#
#   scripts/gpu-spills.sh [KERNEL FILE...]   those in core/backends/cuda/kernels that are named, or all
source "$(dirname "$0")/lib/common.sh"
source "$root/scripts/lib/packages.sh"
source "$root/scripts/lib/build.sh"

# CUDA's own sin, cos and tan keep a small table on the stack, which only huge arguments touch.
allowed_stack=40

offer_help "$@"
need_packages build lint
build=$scratch/build
configure --preset spills
jq -j --arg names "$(IFS='|' && echo "${*:-.*}")" --arg logs "$scratch" '
  .[] | select(.file | test("/(\($names))$") and endswith(".cu"))
  | "cd \(.directory | @sh) && \(.command) &>\($logs + "/" + (.file | split("/") | last) + ".log" | @sh)\u0000"
' "$build/compile_commands.json" >"$scratch/commands"
[[ -s $scratch/commands ]] || die "there is no such kernel file, or no CUDA toolkit"
xargs -0 -n 1 -P "$parallel" bash -c <"$scratch/commands" || die "nvcc failed: $(grep -h error "$scratch"/*.cu.log)"

cat "$scratch"/*.cu.log | c++filt | awk -v allowed="$allowed_stack" '
  /Compiling entry function/ { architecture = $NF; kernels[architecture]++ }
  /Function properties for/ { sub(/.*properties for /, ""); name = $0 }
  /bytes stack frame/ && ($5 + $9 > 0 || $1 > allowed) { print architecture, name ":" $0; failed = 1; next }
  /bytes stack frame/ && $1 > 0 { stacks[architecture]++ }
  END {
    for (architecture in kernels)
      printf "%s: %d kernels, %d with a small stack\n", architecture, kernels[architecture], stacks[architecture]
    exit failed || length(kernels) != 2
  }' || die "a kernel spills or needs a stack, or ptxas did not report on both architectures"
