rockspec_format = "3.0"
package = "lockstep"
version = "scm-1"

-- `luarocks make` builds the checkout that it is run in. For `luarocks install`, name your clone here.
source = { url = "git+file:///usr/src/lockstep" }

description = {
  summary = "Trains models on several ranks from Lua scripts",
  detailed = "N ranks compute what one process would, or stop at once and name the rank, the line and the cause.",
}

supported_platforms = { "linux" }

-- argparse comes from the system, with the C libraries (docs/install.md), so installing needs no rock server.
dependencies = { "lua ~> 5.4" }

-- The "cmake" type would compile on one core, and take no options from the user.
build = {
  type = "command",
  build_command = "cmake -S . -B build.luarocks -DLOCKSTEP_ROCK=ON $CMAKE_ARGS"
    .. " && cmake --build build.luarocks --parallel ${CMAKE_BUILD_PARALLEL_LEVEL:-`nproc`}",
  install_command = 'cmake --install build.luarocks --prefix "$(PREFIX)"',
}
