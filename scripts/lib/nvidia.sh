# shellcheck shell=bash
# Finds NVIDIA's driver, GPUs and libraries.

have_nvidia_driver() { [[ -e /dev/nvidiactl || -e /usr/lib/wsl/lib/libcuda.so.1 ]]; }

# evaluate EXPRESSION: prints the value of some Lua, in which `lk` is the library.
evaluate() {
  echo "local lk = require('lockstep') print($1)" >"$scratch/evaluate.lua"
  "$build/bin/lockstep" "$scratch/evaluate.lua"
}

# The GPUs that Lockstep can use, which may be fewer than the driver has.
count_gpus() { evaluate '(lk.device_count("cuda"))'; }

why_no_gpu() { evaluate 'select(2, lk.device_count("cuda"))'; }

# library_folders PYTHON: where NVIDIA's libraries may be. Python's come first, since PyTorch will see the same path.
library_folders() {
  local package
  while read -r package; do
    printf '%s\n' "$package"/*/lib
  done < <("$1" -c 'import nvidia; print(*nvidia.__path__, sep="\n")' 2>/dev/null)
  printf '%s\n' ${CUDA_HOME:+"$CUDA_HOME/lib64"} /usr/local/cuda*/lib64
}

# unreachable_cudnn PLUGIN: the name of its cuDNN, unless the loader can find that. ldd does not list it, because the
# first convolution loads it.
unreachable_cudnn() {
  local library
  library=$(grep -ao 'libcudnn\.so\.[0-9]\+' "$1" | sort -u) || true
  [[ -z $library || -z $(LD_PRELOAD=$library env true 2>&1) ]] || echo "$library"
}

# find_libraries_of PLUGIN PYTHON: extends LD_LIBRARY_PATH to reach what the plug-in needs and the loader cannot find.
find_libraries_of() {
  local folder library
  while read -r folder; do
    for library in $(ldd "$1" | awk '/=> not found/ { print $1 }') $(unreachable_cudnn "$1"); do
      [[ -e $folder/$library ]] || continue
      export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$folder
      break
    done
  done < <(library_folders "$2")
}
