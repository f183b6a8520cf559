#!/usr/bin/env bash
# Checks the CUDA and NCCL path on this machine's GPUs, from a bundle or a build, with no network.
# It goes on past failures, keeps to its time, and prints each step's verdict as it comes.
#
#   scripts/gpu-check.sh [--logs DIR] [--archive FILE] [--python PYTHON] [--minutes N] [STEP...]
#
#   --logs      where each step's output goes (default: a new temporary folder)
#   --archive   also pack those logs into this new .tar.gz
#   --python    a Python that has PyTorch, and perhaps NVIDIA's libraries (default: python3)
#   --minutes   the time allowed, which the steps share (default: 9)
#
# The steps, of which all are run if none is named:
#   self-checks   the fast paths against the plain ones
#   benchmarks    beside eager PyTorch. It fails if a library declines a shape
#   compiled      GPT-2 beside torch.compile
#   ops           the #device specs that need one process
#   killed-rank   a job whose rank is killed while the others are in a collective
#   sanitizer     compute-sanitizer, on a training step and on the specs of the kernels
#   ranks         the #device specs that start jobs. ranks=2/3 runs the second third of them
#
# To rehearse with no GPU, set LOCKSTEP_CUDA_PLUGIN to the simulator.
source "$(dirname "$0")/lib/common.sh"
source "$root/scripts/lib/nvidia.sh"
source "$root/scripts/lib/specs.sh"

lockstep=$build/bin/lockstep
plugin=${LOCKSTEP_CUDA_PLUGIN:-$build/lib/liblockstep-cuda.so}

# A step's output is its log, and its status is its verdict, which may be $SKIPPED.
# It may leave a few words for the table.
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
  mapfile -t files < <(cd "$root" && find tests -name '*_spec.lua' "$@" -exec grep -l '#device' {} + | sort |
    awk -v part="${part%/*}" -v parts="${part#*/}" 'NR % parts == part % parts')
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
      output=$(run_spec_file "$file" --tags device --exclude-tags simulator "$file" 2>&1) || true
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
  device_specs \( -name attention_spec.lua -o -name kernels_spec.lua -o -name reference_spec.lua \)
}

# A fast path that disagrees with the plain one is replaced by it, so the specs alone might pass.
self_checks() {
  limited "$lockstep" "$root/tests/backends/fast_paths.lua" 2>&1 | tee "$scratch/fast_paths"
  ! grep -q 'failed its self-check' "$scratch/fast_paths" || fail "a fast path disagrees with the plain one"
  note "cuBLASLt, cuDNN and fused attention agree with the plain paths"
}

# benchmarks [OPTION...] [WORKLOAD...]
benchmarks() {
  limited "$lockstep" "$root/scripts/bench/gpu.lua" --python "$python" "${effort[@]}" "$@" 2>&1 |
    tee "$scratch/times" >(cat >&3)
  ! grep -q '^warning: .*\(declined\|self-check\)' "$scratch/times" || fail "a slow path was timed"
  note "$(sed -n 's/^\(Lockstep .*\)\. Device: .*/\1/p' "$scratch/times")"
}

compiled() { benchmarks gpt2-compiled gpt2-script; }

# The steps in their usual order, each with its share of the time.
declare -A shares=([versions]=2 [self-checks]=2 [benchmarks]=15 [compiled]=20 [ops]=10 [killed-rank]=5 [sanitizer]=10 [ranks]=36)
all_steps=(self-checks benchmarks compiled ops killed-rank sanitizer ranks)

# step NAME[=PART]: a step has its share of the time that is left. A twentieth is kept for stopping the last one.
step() {
  local name=${1%=*} started=$SECONDS verdict=ok log=$logs/${1//[=\/]/-}.log part=1/1
  [[ $1 != *=* ]] || part=${1#*=}
  deadline=$((SECONDS + (minutes * 57 - SECONDS) * shares[$name] / shares_left))
  shares_left=$((shares_left - shares[$name]))
  note ""
  isolated "${name//-/_}" 3>&1 &>"$log"
  if ((status == SKIPPED)); then
    verdict=skipped
  elif ((status != 0)); then
    verdict=FAILED
    ((SECONDS < deadline)) || note "out of time; $(<"$scratch/note")"
    tail -n 20 "$log"
  fi
  printf '%-12s %-8s %4d s   %s\n' "$1" "$verdict" $((SECONDS - started)) "$(<"$scratch/note")" | tee -a "$scratch/table"
}

offer_help "$@"
logs='' archive='' python=python3 minutes=9 steps=()
while (($# > 0)); do
  case $1 in
    --logs) logs=${2:-} ;;
    --archive) archive=${2:-} ;;
    --python) python=${2:-} ;;
    --minutes) minutes=${2:-} ;;
    -*) bad_usage "unknown option $1" ;;
    *)
      if [[ $1 =~ ^ranks=([1-9][0-9]?)/([1-9][0-9]?)$ ]]; then
        ((BASH_REMATCH[1] <= BASH_REMATCH[2])) || bad_usage "$1 names no part"
      elif [[ " ${all_steps[*]} " != *" $1 "* || $1 == *" "* ]]; then
        bad_usage "there is no step named '$1'"
      fi
      steps+=("$1")
      shift
      continue
      ;;
  esac
  shift 2 || bad_usage "$1 needs a value"
done
[[ $minutes =~ ^[1-9][0-9]*$ ]] || bad_usage "--minutes takes a whole number, not '$minutes'"
[[ ! -e $archive ]] || die "$archive already exists; give --archive a new name"
[[ -x $lockstep ]] || die "there is no $lockstep; build first"
logs=${logs:-$(mktemp -dt lockstep-gpu-check.XXXXXX)}
[[ ! -e $logs/versions.log ]] || die "$logs holds the logs of an earlier check; give --logs another folder"
mkdir -p "$logs" "$(dirname "${archive:-.}")"

export LOCKSTEP_TEST_DEVICE=cuda
[[ ! -f $plugin ]] || find_libraries_of "$plugin" "$python"
checker=() effort=(--rounds 2 --seconds 0.4) deadline=0 shares_left=0 title="GPU check"
if [[ ${LOCKSTEP_CUDA_PLUGIN:-} ]]; then
  effort=(--rounds 1 --seconds 0 --small) title="REHEARSAL with $plugin, which says nothing about a GPU"
fi

((${#steps[@]} > 0)) || steps=("${all_steps[@]}")
for name in versions "${steps[@]}"; do shares_left=$((shares_left + shares[${name%=*}])); done
for name in versions "${steps[@]}"; do step "$name"; done

{
  printf '\n%s\n\n' "$title"
  cat "$logs/versions.log"
  printf '\nEach step has a log in %s\n\n' "$logs"
  cat "$scratch/table"
} | tee "$logs/summary.txt"
[[ -z $archive ]] || tar -C "$logs" -czf - . >"$archive"
! grep -q ' FAILED ' "$scratch/table"
