#!/usr/bin/env bash
# Builds, and packs an archive that runs from any folder on a Linux host with glibc 2.35 or later, and no Lua.
# The host provides glibc, libstdc++, libgcc_s and NVIDIA's libraries; every other library travels with it.
#
#   scripts/bundle.sh [ARCHIVE]    default: build/lockstep.tar.xz. It unpacks to lockstep/
source "$(dirname "$0")/lib/common.sh"
source "$root/scripts/lib/packages.sh"
source "$root/scripts/lib/build.sh"
source "$root/scripts/lib/nvidia.sh"

limit_mib=40
# The newest symbols that the bundle may ask of its host: those of Ubuntu 22.04.
newest_symbols=(GLIBC_2.35 GLIBCXX_3.4.30 CXXABI_1.3.13)
host_libraries='^(ld-linux.*|lib(c|m|mvec|dl|rt|util|pthread|stdc\+\+|gcc_s|cuda.*|cublas.*|cudnn.*|nccl|nv.*))\.so'
# argparse, and busted with all that it loads.
lua_modules=(argparse busted cliargs dkjson lfs luassert mediator pl say system term)

bundle=$scratch/lockstep

# Keeps the notice of the Debian package that a file came from.
add_licence() {
  local package
  package=$(dpkg-query --search "$(realpath "$1" | sed 's|^/usr/|*/|')" 2>/dev/null | sed -n '1s/[:,].*//p') || true
  if [[ -f /usr/share/doc/$package/copyright ]]; then
    install -Dm 644 "/usr/share/doc/$package/copyright" "$bundle/share/licences/$package"
  else
    say "Found no licence for $1; add one before you pass the bundle on"
  fi
}

add_installation() {
  builds lockstep-cuda || say "This build has no CUDA plug-in, so the bundle will run on CPUs only"
  DESTDIR='' cmake --install "$build" --prefix "$bundle" >/dev/null
  # The specs look for these where a checkout has them.
  mv "$bundle/share/lockstep/scripts" "$bundle/share/doc/lockstep/docs" "$bundle"
  ln -s ../../scripts "$bundle/share/lockstep/scripts"
  ln -s ../../../docs "$bundle/share/doc/lockstep/docs"
}

# Leaves out what works only in a checkout: the simulator, the specs of the source tree, and most shell scripts.
add_scripts_and_specs() {
  tar -C "$root" -c --exclude=tests/support/simulator --exclude=tests/project --exclude=__pycache__ \
    .busted tests scripts/{bench,gpu-check.sh,reference.lua,reference_subjects.lua} \
    scripts/lib/{common.sh,nvidia.sh,specs.sh,killed_rank.lua} | tar -C "$bundle" -x
}

# add_lua_module NAME: the file and the folder of that name, in Lua or in C, wherever the program finds them.
add_lua_module() {
  local folder source destination found=
  while read -r destination folder; do
    for source in "$folder/$1"{,.lua,.so}; do
      [[ -e $source && ! -e $bundle/$destination/${source##*/} ]] || continue
      cp --recursive --dereference "$source" "$bundle/$destination"
      found=$(find -L "$source" -type f -print -quit)
    done
  done <"$scratch/module-folders"
  [[ $found ]] || die "cannot find the Lua module $1"
  add_licence "$found"
}

add_lua_modules() {
  local module
  {
    evaluate package.path | tr ';' '\n' | sed -n 's|^\(/.*\)/?\.lua$|share/lua/5.4 \1|p'
    evaluate package.cpath | tr ';' '\n' | sed -n 's|^\(/.*\)/?\.so$|lib/lua/5.4 \1|p'
  } >"$scratch/module-folders"
  for module in "${lua_modules[@]}"; do add_lua_module "$module"; done
}

binaries() { find "$bundle/bin" "$bundle/lib" -type f -not -name '*.pc'; }

# add_libraries_of BINARY: its direct needs, and theirs in turn, stopping at what the host provides.
add_libraries_of() {
  local name path
  for name in $(patchelf --print-needed "$1"); do
    [[ ! $name =~ $host_libraries && ! -e $bundle/lib/$name ]] || continue
    path=$(ldd "$1" | sed -n "s|^\t$name => \(/.*\) (0x.*|\1|p")
    [[ $path ]] || die "cannot find $name, which $1 needs"
    cp --dereference "$path" "$bundle/lib/$name"
    add_licence "$path"
    add_libraries_of "$path"
  done
}

add_libraries() {
  local binary
  binaries >"$scratch/binaries"
  while read -r binary; do add_libraries_of "$binary"; done <"$scratch/binaries"
  binaries | while read -r binary; do
    patchelf --set-rpath "\$ORIGIN/$(realpath --relative-to="${binary%/*}" "$bundle/lib")" "$binary"
  done
}

# GLIBC_ABI_DT_RELR and its like sort after every number, and so are refused too.
check_symbols() {
  local binary allowed needed
  binaries | while read -r binary; do
    objdump --private-headers "$binary" | sed -n '/^Version References/,$p' >"$scratch/references"
    for allowed in "${newest_symbols[@]}"; do
      needed=$(grep -o "\b${allowed%_*}_[0-9A-Z_.]*" "$scratch/references" | sort -V - <(echo "$allowed") | tail -n 1) ||
        true
      [[ $needed == "$allowed" ]] ||
        die "${binary#"$bundle/"} needs $needed, which is newer than $allowed; build on Debian 12 or Ubuntu 22.04"
    done
  done
}

offer_help "$@"
(($# <= 1)) || bad_usage "expected at most one archive"
archive=${1:-$build/lockstep.tar.xz}
[[ -d $(dirname "$archive") || -z ${1:-} ]] || die "there is no folder $(dirname "$archive")"

need_packages build test bundle
configure
! grep -q '^LOCKSTEP_SANITIZE:STRING=.' "$build/CMakeCache.txt" || die "$build is a sanitized build"
compile lockstep_cpu
! builds lockstep-cuda || compile lockstep-cuda

say "Packing"
add_installation
add_scripts_and_specs
add_lua_modules
add_libraries
check_symbols
tar -C "$scratch" -c --sort=name --owner=0 --group=0 lockstep | xz --threads="$parallel" >"$scratch/archive"

bytes=$(stat --format=%s "$scratch/archive")
((bytes < limit_mib << 20)) || die "the archive takes $((bytes >> 20)) MiB, and must stay under $limit_mib"
mv "$scratch/archive" "$archive"
say "Wrote $archive ($(numfmt --to=iec-i --suffix=B "$bytes"))"
