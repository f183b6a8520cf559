# shellcheck shell=bash
# Runs specs, and keeps one tally for a script and the scripts that it calls.

# Each line of the tally is `PASSED FAILED SKIPPED`. The outermost script owns it, and alone prints the sum.
owns_tally=false
if [[ -z ${LOCKSTEP_TALLY:-} ]]; then
  owns_tally=true
  export LOCKSTEP_TALLY=$scratch/tally
  : >"$LOCKSTEP_TALLY"
fi

count() { echo "$1 $2 $3" >>"$LOCKSTEP_TALLY"; }

# Prints the sum of a tally's lines, and fails if anything failed or nothing passed.
sum_tally() {
  awk '{ passed += $1; failed += $2; skipped += $3 }
       END { printf "%d passed, %d failed, %d skipped\n", passed, failed, skipped; exit failed || !passed }' "$1"
}

finish_tally() {
  if $owns_tally; then sum_tally "$LOCKSTEP_TALLY"; fi
}

# A command to run the specs under, such as a time limit.
spec_wrapper=()

busted() { (cd "$root" && env -u LOCKSTEP_TALLY "${spec_wrapper[@]}" "$build/bin/lockstep" tests/run.lua "$@"); }

# Files run side by side, each in a process of its own. A file may ask otherwise in a line `-- schedule: WORD`:
#   alone   it fills the machine, so nothing runs beside it
#   timed   it asserts on wall-clock time. Such files mostly wait, so they share one worker, and the others yield to it
#   long    it starts first, so that the run does not end on it
# scheduled WORD: those of $files that say so.
scheduled() { (cd "$root" && grep -lx -e "-- schedule: $1" -- "${files[@]}") || true; }

# work LIST [BUSTED OPTION...]: runs each file of the list that no other worker has taken, then prints the folder
# under $run that holds its name, output and counts.
work() {
  local file folder passed failed skipped status
  trap - INT QUIT # Bash makes a background job ignore them, and the specs would inherit that
  while read -r file; do
    folder=$run/${file//\//%}
    mkdir "$folder" 2>/dev/null || continue # as for an empty line, which names $run itself
    passed=0 failed=0 skipped=0 status=0
    busted --helper support.one_file -Xhelper "$file" --output support.report -Xoutput "$folder/counts" "${@:2}" \
      </dev/null &>"$folder/output" || status=$?
    [[ ! -s $folder/counts ]] || read -r passed failed skipped <"$folder/counts"
    # A crash leaves no counts, and a sanitizer reports leaks after they are written.
    if ((failed == 0)) && [[ $status != 0 || ! -s $folder/counts ]]; then
      echo "FAIL $file did not end properly (status $status)" >>"$folder/output"
      failed=1
    fi
    echo "$passed $failed $skipped $file" >"$folder/result"
    echo "$folder"
  done <<<"$1"
}

# share_out [BUSTED OPTION...]: works through $files.
share_out() {
  local timed queue worker
  work "$(scheduled alone)" "$@"
  timed=$(scheduled timed)
  queue=$(scheduled long && printf '%s\n' "${files[@]}" | grep -vxF "$timed") || true
  # OpenMP's idle threads would otherwise spin on cores that other files need.
  ((${#files[@]} == 1)) || export OMP_WAIT_POLICY=passive
  if [[ -n $timed ]]; then
    work "$timed"$'\n'"$queue" "$@" &
    spec_wrapper=(nice -n 5 "${spec_wrapper[@]}")
  fi
  for ((worker = 0; worker < parallel; worker++)); do work "$queue" "$@" & done
  wait
}

# run_specs TITLE [BUSTED OPTION...]: adds to the tally. A failure is counted there, and does not end the script.
run_specs() {
  local run files folder passed failed skipped
  say "Specs: $1"
  run=$(mktemp -dp "$scratch")
  if ! (spec_wrapper=() && busted --helper support.one_file --output support.report "${@:2}") &>"$run/files"; then
    grep -v '^file ' "$run/files" || true
    count 0 1 0
    return
  fi
  mapfile -t files < <(sed -n 's/^file //p' "$run/files" | sort -u)
  ((${#files[@]} > 0)) || die "there is no spec file in: ${*:2}"
  share_out "${@:2}" | while read -r folder; do
    cat "$folder/output"
    cat "$folder/result" >>"$run/results"
  done
  sed -En 's/^[0-9]+ [1-9][0-9]* [0-9]+ /failed in: /p' "$run/results"
  # A file with no result has lost its worker.
  read -r passed failed skipped < <(awk -v files=${#files[@]} '{ passed += $1; failed += $2; skipped += $3 }
    END { print passed, failed + files - NR, skipped }' "$run/results")
  echo "passed $passed, failed $failed, skipped $skipped" # worded unlike the closing line, which must be unique
  count "$passed" "$failed" "$skipped"
}

# run_sanitized_specs TITLE [BUSTED OPTION...]: reports go to files, because one from a job that a spec expects to
# fail would pass unseen. Specs also ask for absurd sizes, and expect an error rather than the end of the process.
run_sanitized_specs() {
  local reports options report
  reports=$(mktemp -dp "$scratch")
  options=log_path=$reports/report:allocator_may_return_null=1
  # GCC 12's leak checker misreads the thread-local storage of a library loaded by dlopen, and crashes on it.
  ASAN_OPTIONS=$options:intercept_tls_get_addr=0 \
    TSAN_OPTIONS="$options:atexit_sleep_ms=0:suppressions='$root/tests/support/tsan.supp'" \
    UBSAN_OPTIONS=$options:print_stacktrace=1:print_summary=1 run_specs "$@"
  while read -r report; do
    cat "$report"
    count 0 1 0
  done < <(grep -rlE 'SUMMARY: |runtime error: |fatal error' "$reports")
}

simulator() { echo "$build/lib/liblockstep-cuda-sim.so"; }

# run_simulated_specs TITLE [BUSTED OPTION...]: the #device specs, on simulated CUDA.
run_simulated_specs() {
  LOCKSTEP_TEST_DEVICE=cuda LOCKSTEP_CUDA_PLUGIN=$(simulator) run_specs "$1" --tags device "${@:2}"
}

# skip_simulated_specs REASON [BUSTED OPTION...]
skip_simulated_specs() {
  local specs
  specs=$(busted --list --tags device "${@:2}" | wc -l)
  say "Skipping $specs specs on simulated CUDA: $1"
  count 0 0 "$specs"
}
