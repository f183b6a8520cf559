# shellcheck shell=bash
# Uses each kind of installation as its user would, with the checkout and the build out of reach.

demo_data=/usr/share/datasets/fashion-mnist

# For any sh, with `lockstep` on the path. The doctor also loads the line editor and the Gloo plug-in.
# shellcheck disable=SC2016 # that shell expands these
try_installation='
  lockstep doctor >doctor.txt || { cat doctor.txt; exit 1; }
  cat doctor.txt
  scripts=$(sed -n "s/^ *ok *scripts *//p" doctor.txt)
  lockstep run -n 2 --device cpu "$scripts/train/fashion_mnist.lua" --epochs 1 >demo.txt
  grep -E "^\[0\] test accuracy 0\.[89]" demo.txt
  echo "dist.all_reduce(lk.tensor(rank + 1)):item()" | lockstep shell -n 2 --device cpu | grep -Fx "[0-1] 3.0"
  lockstep repro | grep "^f1-gradient-count "
'

# For one in which lua5.4 finds the library, and busted.
# shellcheck disable=SC2016
try_stock_lua='
  cat >sum_spec.lua <<END
it("sums", function()
  local lk = require "lockstep"
  assert.same({ 1, 1 }, require("lockstep.testing").run(2, function(rank)
    return lk.dist.all_reduce(lk.tensor(rank)):item()
  end))
end)
END
  lua5.4 "$(command -v busted)" sum_spec.lua
'

# For one that pkg-config finds. That escapes any spaces, for `eval` to read.
# shellcheck disable=SC2016
try_c_example='
  cp "$scripts/../examples/train.c" .
  eval cc train.c -o train "$(pkg-config --cflags --libs lockstep)"
  ./train 2 | grep -E "^\[1\] y = (1\.99|2\.00)"
'

# without_checkout SHELL-COMMAND: runs it in an empty folder, with empty ones mounted over the checkout and the build.
without_checkout() {
  # shellcheck disable=SC2016 # the inner shell expands these
  (cd "$(mktemp -dp "$scratch")" && unshare --map-root-user --mount sh -ec '
    mount -t tmpfs none "$1"
    mount -t tmpfs none "$2"
    exec sh -ec "$3"' - "$build" "$root" "$1")
}

# Prints the folder of a minimal Debian 12, which is made on first use.
debian_root() {
  local folder=$cache/debian-12
  if [[ ! -e $folder/.complete ]]; then
    say "Installing a minimal Debian 12 in $folder"
    mkdir -p "$cache"
    rm -rf --one-file-system "$folder"
    unshare --mount debootstrap --variant=minbase bookworm "$folder" >"$scratch/debootstrap.log" ||
      die "debootstrap failed: $(tail "$scratch/debootstrap.log")"
    touch "$folder/.complete"
  fi
  echo "$folder"
}

# in_debian_root FOLDER SHELL-COMMAND
in_debian_root() {
  # shellcheck disable=SC2016 # the inner shell expands these
  unshare --mount sh -ec '
    mount --rbind /proc "$1/proc"
    mount --rbind /dev "$1/dev"
    cp /etc/resolv.conf "$1/etc"
    exec chroot "$1" env -i PATH=/usr/sbin:/usr/bin:/sbin:/bin DEBIAN_FRONTEND=noninteractive \
      http_proxy="${http_proxy:-}" sh -ec "cd /tmp; $2"' - "$@"
}

# copy_demo_data ROOT
copy_demo_data() { cp --recursive --parents "$demo_data" "$1"; }

check_prefix() {
  local prefix="$scratch/moved prefix"
  need_packages dataset
  configure
  compile
  DESTDIR=$scratch/stage cmake --install "$build" --prefix "/any prefix" >/dev/null
  mv "$scratch/stage/any prefix" "$prefix"
  PATH=$prefix/bin:$PATH PKG_CONFIG_PATH=$prefix/lib/pkgconfig \
    LUA_PATH_5_4="$prefix/share/lua/5.4/?.lua;$prefix/share/lua/5.4/?/init.lua;${LUA_PATH_5_4:-;}" \
    LUA_CPATH_5_4="$prefix/lib/lua/5.4/?.so;;" \
    without_checkout "$try_installation $try_stock_lua $try_c_example"
}

# Lockstep goes in first and alone, so that nothing but its own dependencies can make it work.
check_deb() {
  local system=$scratch/debian base
  ((EUID == 0)) || die "this check needs root"
  need_packages dataset deb
  configure
  compile
  cpack --config "$build/CPackConfig.cmake" -B "$scratch/package"
  base=$(debian_root)
  cp --archive "$base" "$system"
  cp "$scratch"/package/lockstep_*.deb "$system/tmp"
  copy_demo_data "$system"
  in_debian_root "$system" "
    install() { apt-get install -y -qq --no-install-recommends -o Dpkg::Options::=--force-unsafe-io \"\$@\" >/dev/null; }
    apt-get update -qq
    install ./lockstep_*.deb
    $try_installation
    install lua5.4 lua-busted
    $try_stock_lua
    dpkg --purge lockstep
    test -z \"\$(find /usr -iname '*lockstep*')\""
}

# The rock is built from a commit of the working tree, so that it has the changes that are not yet committed.
check_rock() {
  local clone=$scratch/repository/lockstep tree=$scratch/rocks rockspec=lockstep-scm-1.rockspec
  local luarocks=(luarocks --lua-version=5.4 --tree "$tree")
  need_packages dataset rock
  mkdir -p "$clone"
  git -C "$root" ls-files -z --cached --others --exclude-standard |
    tar -C "$root" -c --null --ignore-failed-read -T - | tar -C "$clone" -x
  git -C "$clone" init --quiet
  git -C "$clone" add --all
  git -C "$clone" -c user.name=check -c user.email=check@localhost commit --quiet --message "The working tree"
  sed "s|git+file://[^\"]*|git+file://$clone|" "$root/$rockspec" >"$scratch/$rockspec"
  (cd "$scratch" && CMAKE_ARGS=-DLOCKSTEP_CUDA=OFF "${luarocks[@]}" install "$rockspec" >rock.log 2>&1) ||
    die "luarocks failed: $(tail -n 40 "$scratch/rock.log")"
  rm -rf "$clone"
  without_checkout "$("${luarocks[@]}" path)
    $try_installation $try_stock_lua"
  "${luarocks[@]}" remove lockstep
  [[ -z $(find "$tree" -type f -ipath '*lockstep*') ]] || die "removing the rock left files in $tree"
}
