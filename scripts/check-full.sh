#!/usr/bin/env bash
# The checks that are too slow for every commit. Those that build differently do so beside build/, as in build-tsan/.
#
#   scripts/check-full.sh [NAME...]    the named ones, or all
#
#   tsan        the specs of all that has threads under ThreadSanitizer, with the communication thread on
#   survive     the fuzzers and the sweep of allocation failures at length, under AddressSanitizer and UBSan. The
#               fuzzers begin no new round after LOCKSTEP_SURVIVE_SECONDS (120) in all
#   soak        100,000 steps on 2 ranks (or LOCKSTEP_SOAK_STEPS), with flat memory and file descriptors
#   clang       the specs, built with Clang and without Gloo
#   onednn3     the specs, built against oneDNN 3 and Lua 5.4.8 from conda-forge
#   schedules   the #device specs on the simulator, with streams run as late and as early as possible
#   mutants     scripts/gpu-mutants.sh
#   spills      scripts/gpu-spills.sh
#   hosts       jobs on two network namespaces (needs root), and under the real mpirun, srun and torchrun. The last
#               is skipped unless it is on PATH, or LOCKSTEP_TORCHRUN names it
#   spread      the specs of collectives and of the reducer, with a launcher for each rank, and so over Gloo
#   faults      200 jobs, each with a random fault
#   models      800 random models under DDP, against one process
#   gpt2        scripts/check-gpt2.sh, with the Python of LOCKSTEP_PYTHON, which must have PyTorch
#   walk        the walk through adding an op in docs/architecture.md, in a copy of the tree, with that Python too
#   readme      the README's two commands and its examples, in a throw-away Debian 12 (needs root)
#   cnn         scripts/train/cnn.lua on 2 ranks, which must reach 91% on Fashion-MNIST
#   prefix      the demo, the shell, busted and the C example, from `cmake --install` and with the checkout hidden
#   deb         the same but for the C example, from the Debian package in a throw-away Debian 12 (needs root)
#   rock        the same, from LuaRocks
#   bundle      the bundle, in a root file system that has only glibc, libstdc++, libgcc_s and BusyBox
#   gpu-check   the bundle's scripts/gpu-check.sh, rehearsed on the simulator
source "$(dirname "$0")/lib/common.sh"
source "$root/scripts/lib/packages.sh"
source "$root/scripts/lib/build.sh"
source "$root/scripts/lib/installations.sh"
source "$root/scripts/lib/minimal_root.sh"
source "$root/scripts/lib/specs.sh"

# build_variant NAME [CMAKE OPTION...]
build_variant() {
  build=$build-$1
  configure -DLOCKSTEP_WERROR=ON -DLOCKSTEP_CUDA=OFF "${@:2}"
  compile
}

build_simulator() {
  configure -DLOCKSTEP_SIMULATOR=ON
  builds lockstep-cuda-sim || die "the simulator needs the headers of CUDA, cuDNN and NCCL"
  compile
}

# Each check has a tally of its own, which gives its verdict.
start_tally() { : >"$LOCKSTEP_TALLY"; }

check_tsan() {
  build_variant tsan -DLOCKSTEP_SANITIZE=thread -DCMAKE_BUILD_TYPE=Debug -DCMAKE_C_FLAGS_DEBUG='-O1 -g1' \
    -DCMAKE_EXE_LINKER_FLAGS="'$root/tests/support/tsan_longjmp.c'"
  start_tally
  # ThreadSanitizer cannot see libgomp's barriers, so OpenMP gets one thread. 64 ranks that each have a
  # communication thread would take minutes.
  OMP_NUM_THREADS=1 OMP_THREAD_LIMIT=1 LOCKSTEP_COMM_THREAD=1 LOCKSTEP_TEST_FAULT_RUNS=${LOCKSTEP_TEST_FAULT_RUNS:-8} \
    run_sanitized_specs ThreadSanitizer --exclude-pattern many_ranks_spec \
    tests/{checkpoint,comm,ddp,hosts,launch,shell} tests/survive/soak_spec.lua
  finish_tally
}

check_survive() {
  build_variant asan -DLOCKSTEP_SANITIZE=address,undefined -DCMAKE_BUILD_TYPE=Debug -DCMAKE_C_FLAGS_DEBUG='-O1 -g1'
  start_tally
  LOCKSTEP_SURVIVE_SECONDS=${LOCKSTEP_SURVIVE_SECONDS:-120} \
    run_sanitized_specs "hostile input, and no memory" tests/survive/{api,memory,protocols}_spec.lua
  finish_tally
}

check_soak() {
  configure
  compile
  start_tally
  LOCKSTEP_SOAK_STEPS=${LOCKSTEP_SOAK_STEPS:-100000} run_specs "a long run" tests/survive/soak_spec.lua
  finish_tally
}

check_clang() {
  need_packages clang
  build_variant clang -DCMAKE_C_COMPILER=clang -DLOCKSTEP_GLOO=OFF
  start_tally
  run_specs Clang
  finish_tally
}

check_onednn3() {
  local onednn lua
  onednn=$(conda_prefix "onednn=3.*=omp*")
  lua=$(conda_prefix lua=5.4.8)
  PKG_CONFIG_PATH=$lua/lib/pkgconfig build_variant onednn3 -U '*LUA*' \
    -DDNNL_INCLUDE_DIR="$onednn/include" -DDNNL_LIBRARY="$onednn/lib/libdnnl.so"
  "$build/bin/lockstep" doctor | grep -F "Lua 5.4.8, oneDNN 3." || die "$build does not run on oneDNN 3 and Lua 5.4.8"
  start_tally
  # That Lua looks for busted in its own folders.
  LUA_PATH_5_4=$(lua5.4 -e 'print(package.path)') LUA_CPATH_5_4=$(lua5.4 -e 'print(package.cpath)') \
    run_specs "oneDNN 3 and Lua 5.4.8"
  finish_tally
}

check_schedules() {
  local schedule
  build_simulator
  start_tally
  for schedule in lazy eager; do
    LOCKSTEP_SIM_SCHEDULE=$schedule run_simulated_specs "simulated CUDA, $schedule"
  done
  finish_tally
}

check_mutants() { "$root/scripts/gpu-mutants.sh"; }

check_spills() { "$root/scripts/gpu-spills.sh"; }

check_hosts() {
  need_packages dataset hosts
  configure
  compile
  start_tally
  run_specs "two hosts, and other launchers" --pattern '_check%.lua$' tests/hosts
  finish_tally
}

check_spread() {
  configure
  compile
  start_tally
  LOCKSTEP_TEST_SPREAD=1 run_specs "a host for each rank" tests/comm/{collectives,gather_gradient,interleaving}_spec.lua tests/ddp
  finish_tally
}

check_faults() {
  configure
  compile
  start_tally
  LOCKSTEP_TEST_FAULT_RUNS=200 run_specs "200 random faults" tests/comm/faults_spec.lua
  finish_tally
}

check_models() {
  configure
  compile
  start_tally
  LOCKSTEP_PROPERTY_SEEDS=200 run_specs "800 random models" tests/ddp/property_spec.lua
  finish_tally
}

check_gpt2() {
  configure
  compile
  "$root/scripts/check-gpt2.sh" "${LOCKSTEP_PYTHON:-python3}"
}

# copy_sources FOLDER
copy_sources() {
  mkdir -p "$1"
  git -C "$root" ls-files -z | tar -C "$root" --null -T - -c | tar -C "$1" -x
}

check_walk() {
  copy_sources "$scratch/walk"
  cd "$scratch/walk"
  # A block's first line names its file, unless it holds commands.
  awk '/^   ```[a-z]/ { file = "walk.sh"; if (!/sh$/) { getline; file = $2 }; next }
       /^   ```$/ { file = "" }
       file { print substr($0, 4) >>file }' docs/architecture.md
  cmake -S . -B build -DLOCKSTEP_WERROR=ON -DLOCKSTEP_CUDA=OFF -DLOCKSTEP_GLOO=OFF
  CMAKE_BUILD_PARALLEL_LEVEL=$parallel PYTHON=${LOCKSTEP_PYTHON:-python3} bash -ex walk.sh
  grep -q 'lk\.softsign(a)' docs/reference.md || die "the walk did not add its op"
}

check_readme() {
  local system=$scratch/newcomer base
  ((EUID == 0)) || die "this check needs root"
  need_packages deb
  base=$(debian_root)
  cp --archive "$base" "$system"
  copy_sources "$system/tmp/lockstep"
  in_debian_root "$system" "cd lockstep; scripts/demo.sh; scripts/test.sh --filter README tests/project"
}

check_cnn() {
  need_packages dataset
  configure
  compile
  "$build/bin/lockstep" run -n 2 --device cpu "$root/scripts/train/cnn.lua" | tee "$scratch/cnn"
  awk '/test accuracy/ { reached = $NF >= 0.91 } END { exit !reached }' "$scratch/cnn" || die "the accuracy is below 91%"
}

# unpack_bundle FOLDER: two checks use one archive.
unpack_bundle() {
  [[ -e $scratch/bundle.tar.xz ]] || "$root/scripts/bundle.sh" "$scratch/bundle.tar.xz"
  mkdir -p "$1"
  tar -C "$1" -xf "$scratch/bundle.tar.xz"
}

check_bundle() {
  need_packages dataset rootfs
  unpack_bundle "$scratch/root/any folder"
  [[ -z $(find "$scratch/root" -ipath '*simulator*' -not -name '*.lua' -o -name '*-sim.so') ]] ||
    die "the bundle holds the simulator"
  make_minimal_root "$scratch/root"
  copy_demo_data "$scratch/root"
  in_minimal_root "$scratch/root" "PATH=\"/any folder/lockstep/bin:\$PATH\"; cd /tmp; $try_installation"
  # The specs left out need what this root lacks on purpose: NVIDIA's libraries, script(1) to make a terminal,
  # prlimit, and the GNU forms of timeout, env and awk.
  in_minimal_root "$scratch/root" '
    "/any folder/lockstep/bin/lockstep" "/any folder/lockstep/scripts/bench/run.lua" --rounds 1 --seconds 0
    cd "/any folder/lockstep"
    bin/lockstep tests/run.lua --output support.report --exclude-pattern plugin_spec \
      --filter-out terminal --filter-out "disk is full" --filter-out "during start%-up" --filter-out "a slow reader"'
}

check_gpu_check() {
  build_simulator
  unpack_bundle "$scratch/rehearsal"
  env -u LOCKSTEP_BUILD_DIR -u LOCKSTEP_TALLY LOCKSTEP_CUDA_PLUGIN="$(simulator)" \
    "$scratch/rehearsal/lockstep/scripts/gpu-check.sh" --minutes 30
}

offer_help "$@"
need_packages build test
run_checks "tsan survive soak clang onednn3 schedules mutants spills hosts spread faults models \
  gpt2 walk readme cnn prefix deb rock bundle gpu-check" "$@"
