#!/usr/bin/env bash
# Checks the CUDA and NCCL path on this machine's GPUs, from a bundle or a build, with no network.
# It goes on past failures, keeps to its time, and ends with a table.
#
#   scripts/gpu-check.sh [--logs DIR] [--python PYTHON] [--minutes N]
#
#   --logs      where each step's output goes (default: a new temporary folder)
#   --python    a Python that has PyTorch, and perhaps NVIDIA's libraries (default: python3)
#   --minutes   the time allowed (default: 9)
#
# To rehearse with no GPU, set LOCKSTEP_CUDA_PLUGIN to the simulator.
source "$(dirname "$0")/lib/common.sh"
source "$root/scripts/lib/nvidia.sh"
source "$root/scripts/lib/specs.sh"

lockstep=$build/bin/lockstep
plugin=${LOCKSTEP_CUDA_PLUGIN:-$build/lib/liblockstep-cuda.so}

# A step's output is its log, and its status is its verdict. It may leave a few words for the table.
SKIPPED=77
note() { echo "$*" >"$scratch/note"; }

skip() {
  note "$*"
  exit "$SKIPPED"
}

fail() {
  note "$*"
  exit 1
}

# Prints the words that keep a command within the step's deadline.
time_limit() { printf '%s\n' timeout --foreground --kill-after=2 "$((deadline > SECONDS ? deadline - SECONDS : 1))"; }

limited() {
  local limit
  mapfile -t limit < <(time_limit)
  "${limit[@]}" "$@" </dev/null
}

versions() {
  local gpus cards
  "$lockstep" --version
  uname -srm
  getconf GNU_LIBC_VERSION
  [[ -f $plugin ]] || fail "there is no CUDA plug-in at $plugin"
  ldd "$plugin" | awk '/libcu|libnccl|libnv|not found/' | while read -r name _ path _; do
    if [[ $path == /* ]]; then echo "$name: $(realpath "$path")"; else echo "$name: not found"; fi
  done
  # The files in Python's packages carry no full version in their names.
  limited "$python" -m pip list 2>/dev/null | grep -iE '^(nvidia|torch)' || true
  gpus=$(count_gpus)
  ((gpus > 0)) || fail "$(why_no_gpu)"
  cards=simulated
  if [[ -z ${LOCKSTEP_CUDA_PLUGIN:-} ]]; then
    cards=$(limited nvidia-smi --query-gpu=name,driver_version --format=csv,noheader | sort -u | sed 's/, /, driver /')
  fi
  note "$gpus × ${cards//$'\n'/; }"
}

# device_specs FIND-TEST...: the chosen files run side by side, since a job spends most of its time starting NCCL.
# The command in $checker, if any, runs them.
device_specs() {
  local files file lanes=$(((parallel + 1) / 2))
  mapfile -t files < <(cd "$root" && find tests -name '*_spec.lua' "$@" -exec grep -l '#device' {} + | sort)
  LOCKSTEP_TALLY=$(mktemp -p "$scratch")
  for file in "${files[@]}"; do
    while (($(jobs -rp | wc -l) >= lanes)); do wait -n || true; done
    if ((SECONDS >= deadline)); then
      echo "There was no time left for $file"
      count 0 1 0
      continue
    fi
    mapfile -t spec_wrapper < <(time_limit)
    spec_wrapper+=("${checker[@]}")
    (
      output=$(run_specs "$file" --tags device --exclude-tags simulator "$file" 2>&1 </dev/null)
      echo "$output"
    ) &
  done
  wait
  sum_tally "$LOCKSTEP_TALLY" >"$scratch/note"
}

starts_jobs=(-exec grep -q support.job {} ';')

ops() { device_specs -not "${starts_jobs[@]}"; }

ranks() { device_specs "${starts_jobs[@]}"; }

killed_rank() {
  local output=$scratch/killed status=0 pid
  limited "$lockstep" run -n 3 --device cuda --share-gpu "$root/scripts/lib/killed_rank.lua" &>"$output" || status=$?
  cat "$output"
  ((status == 1)) || fail "the job ended with status $status, not 1"
  grep -q 'rank 1 died: killed by signal 9' "$output" || fail "the report does not name the killed rank"
  while read -r pid; do
    [[ ! -e /proc/$pid ]] || fail "process $pid outlived its job"
  done < <(sed -n 's/^\[.\] process //p' "$output")
  (($(grep -c '^\[[02]\] gave up: ' "$output") == 2)) || fail "a peer did not leave its collective with an error"
  note "both peers raised an error and exited"
}

sanitizer() {
  local program
  program=$(PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin command -v compute-sanitizer) ||
    skip "compute-sanitizer is not installed"
  # Specs ask for too much memory on purpose, so an error from the API is no finding.
  checker=("$program" --error-exitcode 1 --report-api-errors no)
  limited "${checker[@]}" --tool racecheck "$lockstep" "$root/scripts/bench/lockstep_rank.lua" 0 perceptron 8 96 64 10 ||
    fail "racecheck failed on a training step"
  ops
}

# A fast path that disagrees with the plain one is replaced by it, so the specs alone might pass.
self_checks() {
  limited "$lockstep" "$root/tests/backends/fast_paths.lua" 2>&1 | tee "$scratch/fast_paths"
  ! grep -q 'failed its self-check' "$scratch/fast_paths" || fail "a fast path disagrees with the plain one"
  note "cuBLASLt, cuDNN and fused attention agree with the plain paths"
}

# benchmarks [OPTION...] [WORKLOAD...]
benchmarks() {
  limited "$lockstep" "$root/scripts/bench/gpu.lua" --python "$python" "${effort[@]}" "$@" | tee "$scratch/times"
  note "$(sed -n 's/^\(Lockstep .*\)\. Device: .*/\1/p' "$scratch/times")"
}

# This comes last, because torch.compile may take all the time that is left.
compiled() { benchmarks --rounds 1 gpt2-compiled; }

# step FUNCTION PERCENT: a step has that share of the time, and whatever the earlier ones left.
step() {
  local started=$SECONDS verdict=ok
  deadline=$((deadline + minutes * 60 * $2 / 100))
  say "$1"
  note ""
  isolated "$1" &>"$logs/$1.log"
  if ((status == SKIPPED)); then
    verdict=skipped
  elif ((status != 0)); then
    verdict=FAILED
    ((SECONDS < deadline)) || note "out of time; $(<"$scratch/note")"
    tail -n 20 "$logs/$1.log"
  fi
  printf '%-12s %-8s %4d s   %s\n' "$1" "$verdict" $((SECONDS - started)) "$(<"$scratch/note")" >>"$scratch/table"
}

offer_help "$@"
logs='' python=python3 minutes=9
while (($# > 0)); do
  case $1 in
    --logs) logs=${2:-} ;;
    --python) python=${2:-} ;;
    --minutes) minutes=${2:-} ;;
    *) bad_usage "unknown option $1" ;;
  esac
  shift 2 || bad_usage "$1 needs a value"
done
[[ $minutes =~ ^[1-9][0-9]*$ ]] || bad_usage "--minutes takes a whole number, not '$minutes'"
[[ -x $lockstep ]] || die "there is no $lockstep; build first"
logs=${logs:-$(mktemp -dt lockstep-gpu-check.XXXXXX)}
mkdir -p "$logs"

export LOCKSTEP_TEST_DEVICE=cuda
[[ ! -f $plugin ]] || find_libraries_of "$plugin" "$python"
checker=() effort=(--rounds 2 --seconds 0.4) deadline=0 title="GPU check"
if [[ ${LOCKSTEP_CUDA_PLUGIN:-} ]]; then
  effort=(--rounds 1 --seconds 0 --small) title="REHEARSAL with $plugin, which says nothing about a GPU"
fi

# The shares leave a margin for stopping the last step.
step versions 3
step self_checks 3
step ops 15
step ranks 27
step killed_rank 6
step sanitizer 14
step benchmarks 17
step compiled 12

{
  printf '\n%s\n\n' "$title"
  cat "$logs/versions.log"
  sed -n '/^| Workload/s/^/\n/; /|$/p' "$logs/benchmarks.log" "$logs/compiled.log"
  printf '\nEach step has a log in %s\n\n' "$logs"
  cat "$scratch/table"
} | tee "$logs/summary.txt"
! grep -q ' FAILED ' "$scratch/table"
