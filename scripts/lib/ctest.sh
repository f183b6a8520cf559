#!/usr/bin/env bash
# What CTest runs for tests/support/add_specs.cmake. LOCKSTEP_BUSTED_OPTIONS may hold options, quoted as for Bash.
#
#   ctest.sh BUILD list                       prints the spec files that the options choose
#   ctest.sh BUILD cpu|cuda FILE SIMULATOR    runs one. SIMULATOR is empty if the build has none
source "$(dirname "$0")/common.sh"
source "$root/scripts/lib/specs.sh"

build=$1 action=$2 file=${3:-} simulator=${4:-}
eval "set -- ${LOCKSTEP_BUSTED_OPTIONS:-}"
unset LOCKSTEP_BUSTED_OPTIONS

case $action in
  list)
    busted --helper support.one_file --output support.report "$@" &>"$scratch/files" ||
      die "$(grep -v '^file ' "$scratch/files")"
    sed -n 's/^file //p' "$scratch/files" | sort -u
    ;;
  cpu) LOCKSTEP_TEST_DEVICE=cpu run_spec_file "$file" "$@" ;;
  cuda)
    if [[ $simulator ]]; then
      LOCKSTEP_TEST_DEVICE=cuda LOCKSTEP_CUDA_PLUGIN=$simulator run_spec_file "$file" --tags device "$@"
    else
      specs=$(busted --helper support.one_file -Xhelper "$file" --list --tags device "$@" | wc -l)
      count 0 0 "$specs"
      echo "skipped: $specs specs on simulated CUDA, which this build lacks"
      exit "$SKIPPED"
    fi
    ;;
esac
