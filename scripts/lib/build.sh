# shellcheck shell=bash
# Configures and builds the tree in $build.

# configure [--preset NAME] [CMAKE OPTION...]: CMake remembers options, so later calls need not repeat them.
configure() { cmake -S "$root" -B "$build" "$@" >&2; }

# compile [TARGET...]
compile() {
  say "Building in $build"
  cmake --build "$build" --parallel "$parallel" --target "${@:-all}" >&2
}

# build_preset NAME [CMAKE OPTION...]: builds beside the usual folder, as in build-asan/, and makes that $build.
build_preset() {
  build=$build-$1
  configure --preset "$@"
  compile
}

# Whether the tree, as configured, has a target. A file left by an earlier build would not tell.
builds() { grep -qF "CMakeFiles/$1.dir/" "$build/compile_commands.json"; }

need_simulator() { builds lockstep-cuda-sim || die "the simulator needs the headers of CUDA, cuBLASLt, cuDNN and NCCL"; }
