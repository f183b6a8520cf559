# shellcheck shell=bash
# A root file system with what a bundle may expect of its host, and no more: glibc, libstdc++, libgcc_s and a shell.

# make_minimal_root FOLDER
make_minimal_root() {
  local busybox name
  busybox=$(command -v busybox)
  mkdir -p "$1"/{bin,dev,lib,proc,tmp}
  for name in libc.so.6 libm.so.6 libmvec.so.1 libdl.so.2 librt.so.1 libpthread.so.0 libresolv.so.2 \
    libstdc++.so.6 libgcc_s.so.1; do
    name=$(cc -print-file-name="$name")
    [[ $name != /* ]] || cp --dereference "$name" "$1/lib" # libmvec exists on some processors only
  done
  cp --dereference --parents "$(patchelf --print-interpreter "$build/bin/lockstep")" "$1"
  name=$(cc -print-file-name=gconv) # glibc's iconv loads these
  cp --recursive --parents "$(realpath "$name")" "$1"
  cp "$busybox" "$1/bin/busybox"
  for name in $("$busybox" --list | grep -vx busybox); do ln -s busybox "$1/bin/$name"; done
}

# in_minimal_root FOLDER SHELL-COMMAND: needs no privilege where user namespaces are allowed.
in_minimal_root() {
  # shellcheck disable=SC2016 # the inner shell expands these
  unshare --map-root-user --mount sh -ec '
    mount --rbind /proc "$1/proc"
    mount --rbind /dev "$1/dev"
    exec env -i PATH=/bin "$(PATH=$PATH:/usr/sbin command -v chroot)" "$1" /bin/sh -ec "$2"' - "$@"
}
