#!/usr/bin/env bash
# Shows that the CUDA simulator can fail. In a copy of the sources it removes one safeguard at a time, and a spec
# that passed must then go red.
#
#   scripts/gpu-mutants.sh [MUTANT]...   the named ones, or all; docs/development.md lists them
source "$(dirname "$0")/lib/common.sh"

copy=$scratch/source
log=$scratch/log
folder=build # in the copy

# quietly WHAT COMMAND...: shows the output only if the command fails, which is fatal.
quietly() {
  "${@:2}" &>"$log" && return
  tail -n 40 "$log" >&2
  die "$1"
}

rebuild() { quietly "the copy does not build" cmake --build "$copy/$folder" --parallel "$parallel"; }

# run_spec FILE PATTERN
run_spec() {
  (cd "$copy" && LOCKSTEP_TEST_DEVICE=cuda LOCKSTEP_CUDA_PLUGIN=$copy/$folder/lib/liblockstep-cuda-sim.so \
    "$folder/bin/lockstep" tests/run.lua --filter "$2" "tests/backends/$1")
}

# mutate SOURCE ORIGINAL REPLACEMENT SPEC-FILE PATTERN
mutate() {
  local text
  text=$(<"$root/$1")
  [[ $(grep -cF -- "$2" <<<"$text") == 1 ]] || die "$1 no longer has exactly one line with: $2"
  rebuild
  quietly "the spec fails even with no mutation" run_spec "$4" "$5"

  # shellcheck disable=SC2064 # expanded now, since the arguments are gone when this check's subshell ends
  trap "cp $(printf '%q ' "$root/$1" "$copy/$1")" EXIT
  printf '%s\n' "${text/"$2"/"$3"}" >"$copy/$1"
  rebuild
  if run_spec "$4" "$5" &>"$log"; then die "the mutant of $1 survived $4"; fi
  say "Caught by $4: $(grep -m 1 -oE '(AddressSanitizer: [a-z-]+|simulator: [a-z]+ [a-z]+ [a-z]+|the value|an NCCL).*' "$log" || tail -n 1 "$log")"
}

# Takes the same arguments, for a fault that leaves the results right, and that AddressSanitizer must report.
mutate_sanitized() {
  folder="build-asan"
  export ASAN_OPTIONS=intercept_tls_get_addr=0 # see run_spec_file
  quietly "the copy does not configure" cmake -S "$copy" -B "$copy/$folder" --preset asan -DLOCKSTEP_WERROR=OFF
  mutate "$@"
  grep -q 'ERROR: AddressSanitizer: use-after-poison' "$log" || die "AddressSanitizer did not report the mutant of $1"
}

check_wait_before() {
  mutate core/comm/prepare.c 'lk_stream_follow(device, work->communicator->stream, device, device->compute)' LK_OK \
    nccl_spec.lua 'reduces a bucket'
}

check_wait_after() {
  mutate core/comm/work.c 'device->table->stream_wait(device, device->compute, work->queued)' LK_OK \
    nccl_spec.lua 'reduces a bucket'
}

check_upload_guard() {
  mutate core/backends/cuda/staging.c 'if (vacant)' 'if (true)' device_spec.lua 'keeps each upload'
}

check_upload_wait() {
  mutate core/backends/cuda/staging.c 'lk_stream_follow(device, device->compute, device, stream)' LK_OK \
    device_spec.lua 'lets no large upload'
}

check_graph_pool() {
  mutate core/capture/capture.c 'lk_block_pool_open(device, capture->pool);' '' capture_spec.lua 'keeps a graph'
}

check_graph_random() {
  mutate core/capture/values.c '*hook->bases[i].host = lk_generator_stream' 'lk_generator_stream' \
    capture_spec.lua 'repeats the dropout'
}

check_graph_board() {
  mutate core/ddp/capture.c 'lk_captured_call_rename(reducer->options.group, entry->purpose.text, purpose.text);' '(void)purpose;' \
    capture_ranks_spec.lua 'steps with no backward'
}

check_in_progress() {
  mutate core/backends/nccl/transport.c 'if (!in_progress) *result' '*result' nccl_spec.lua 'reduces a bucket'
}

check_abort_thread() {
  mutate core/backends/nccl/closing.c 'start(run_abort, comm);' 'ncclCommAbort(comm);' \
    nccl_closing_spec.lua 'while the peers are alive'
}

check_abort_together() {
  mutate core/comm/closing.c '!is_busy_on_gpu(other)' true nccl_closing_spec.lua 'aborts a busy group'
}

check_finalize_all() {
  mutate core/backends/nccl/closing.c 'finalizing[finalizing_count++] = comm;' \
    '{ while (lk_nccl_state(comm) == ncclInProgress) {} ncclCommDestroy(comm); }' \
    nccl_closing_spec.lua 'frees all of them'
}

check_close_deadline() {
  mutate core/backends/nccl/closing.c '> 0 && lk_clock_now() < deadline' '> 0' nccl_closing_spec.lua 'goes on alone'
}

check_nccl_version() {
  mutate core/backends/nccl/transport.c 'LK_TRY(check_version());' '' nccl_calls_spec.lua 'before version'
}

check_group_stream() {
  mutate core/comm/collective.c '&work->group->streams[device->index];' \
    'device->group_streams.count ? device->group_streams.items : &work->group->streams[device->index];' \
    nccl_calls_spec.lua 'behind those of another'
}

check_graph_order() {
  mutate core/capture/capture.c 'lk_stream_follow(device, device->compute, device, communicator->stream)' LK_OK \
    nccl_calls_spec.lua 'captured from two groups'
}

check_barrier() {
  mutate core/backends/cuda/kernels/team.cuh '__syncthreads(); /* all have read */' '' \
    kernels_spec.lua 'teams of every size'
}

check_bounds() {
  mutate core/backends/cuda/kernels/optimizer.cu 'LK_MIN(first + block_elements, update.count)' \
    'first + block_elements' kernels_spec.lua 'more parameters than one launch'
}

check_tile_wait() {
  mutate core/backends/cuda/kernels/attention.cuh 'finish_copies<stage_count - 2>();' '' attention_spec.lua \
    'edges of its tiles'
}

check_tile_barrier() {
  mutate core/backends/cuda/kernels/attention.cuh '__syncthreads(); /* this tile' '/* this tile' \
    attention_spec.lua 'edges of its tiles'
}

check_tile_random() {
  mutate core/backends/cuda/kernels/attention.cuh 'work.stream.resolve()' work.stream.own \
    attention_spec.lua 'new dropout'
}

check_pack_alignment() {
  mutate core/backends/cuda/kernels/pack.cuh ' && (uintptr_t)data_ % pack_alignment == 0' '' \
    kernels_spec.lua 'every length and alignment'
}

check_read_bounds() {
  mutate_sanitized core/backends/cuda/kernels/matmul_tiled.cu 'i < p.m && k + x < p.k' 'k + x < p.k' \
    kernels_spec.lua 'multiply views'
}

check_graph_constants() {
  mutate_sanitized core/capture/values.c 'page->host = NULL;' \
    'page->host = NULL; lk_block_release(device, page->block); page->block = NULL;' capture_spec.lua 'keeps constants'
}

offer_help "$@"
mkdir "$copy"
cp -R "$root"/{CMakeLists.txt,CMakePresets.json,.busted,README.md,core,docs,lua,packaging,scripts,tests} "$copy"
# A mutant may leave a variable unused.
quietly "the copy does not configure" cmake -S "$copy" -B "$copy/build" --preset simulator -DLOCKSTEP_WERROR=OFF
grep -q lockstep-cuda-sim "$copy/build/compile_commands.json" || die "the simulator needs the headers of CUDA and NCCL"
run_checks "wait-before wait-after upload-guard upload-wait graph-pool graph-random graph-board in-progress \
  abort-thread abort-together finalize-all close-deadline nccl-version group-stream graph-order barrier \
  bounds tile-wait tile-barrier tile-random pack-alignment read-bounds graph-constants" "$@"
