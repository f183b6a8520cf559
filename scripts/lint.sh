#!/usr/bin/env bash
# Runs the linters. Any warning is a failure.
#
#   scripts/lint.sh [format|tidy|luacheck|shellcheck|luals]...   the named ones, or all
#   scripts/lint.sh --fix [PATH...]                              formats the C and Lua files there, or all
source "$(dirname "$0")/lib/common.sh"
source "$root/scripts/lib/packages.sh"
source "$root/scripts/lib/build.sh"

luals="lua-language-server=3.17.1"
c_files='\.(c|h|cu|cuh|cpp|hpp)$'

# Lists the files that git tracks or would track, each ended by a NUL.
files() {
  local file
  git ls-files -z --cached --others --exclude-standard -- "$@" | while IFS= read -rd '' file; do
    [[ ! -f $file ]] || printf '%s\0' "$file"
  done
}

check_format() { files | grep -zE "$c_files" | xargs -0 clang-format --dry-run -Werror; }

# Shows a file's findings in one piece, without clang-tidy's count of those that it hid in system headers.
tidy_file() {
  local findings
  findings=$(clang-tidy -p "$1" --quiet "$2" 2>&1) && return
  grep -v ' generated\.$' <<<"$findings"
  return 1
}

check_tidy() {
  configure
  # A kernel's file is compiled once for each dtype, and one reading of it is enough.
  jq 'map(select(.file | endswith(".c"))) | unique_by(.file)' "$build/compile_commands.json" \
    >"$scratch/compile_commands.json"
  export -f tidy_file
  jq -r '.[].file' "$scratch/compile_commands.json" |
    xargs -d '\n' -n 1 -P "$parallel" bash -c 'tidy_file "$@"' tidy "$scratch"
}

check_luacheck() { files '*.lua' .busted .luacheckrc | xargs -0 luacheck --quiet --formatter plain --codes; }

# scripts/lib/ is checked as part of each script that sources it.
check_shellcheck() {
  files '*.sh' .ci/run ':!scripts/lib' | xargs -0 shellcheck --check-sourced scripts/lib/ctest.sh
}

# Checks types and format. .luarc.json, which editors read too, finds the C ops' annotations under build/.
check_luals() {
  local prefix
  prefix=$(conda_prefix "$luals")
  configure
  compile lockstep_annotations
  jq --arg annotations "$build/annotations" '."workspace.library" = [$annotations]' .luarc.json >"$scratch/luarc.json"
  "$prefix/bin/lua-language-server" --check "$root" --checklevel Information --check_format pretty \
    --configpath "$scratch/luarc.json" --logpath "$scratch/log" --metapath "$scratch/meta" |
    sed 's/.*\r//; s/\x1b\[[0-9;]*m//g; /^ *$/d' # it draws progress and colour even into a pipe
}

# Takes paths from the caller's folder.
fix() {
  local prefix file c=() lua=()
  prefix=$(conda_prefix "$luals")
  while IFS= read -rd '' file; do
    file=$(realpath --relative-to="$root" "$file")
    [[ $file != *.lua ]] || lua+=("$file")
    [[ ! $file =~ $c_files ]] || c+=("$root/$file")
  done < <(files "${@:-$root}")
  ((${#c[@]} + ${#lua[@]} > 0)) || die "there is no C or Lua file in: $*"
  ((${#c[@]} == 0)) || clang-format -i "${c[@]}"
  "$prefix/bin/lua-language-server" "$root/scripts/lib/format.lua" "$root" "${lua[@]}"
}

offer_help "$@"
need_packages build lint
if [[ ${1:-} == --fix ]]; then
  shift
  fix "$@"
else
  cd "$root"
  run_checks "format shellcheck luacheck luals tidy" "$@"
fi
