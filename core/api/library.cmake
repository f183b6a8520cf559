# The two libraries. `lockstep` is the runtime, whose symbols are for Lockstep's own Lua module and back ends.
# `lockstep_api` is the one that programs link, and has only what lockstep.h declares. See api.h.
set(public_header ${PROJECT_SOURCE_DIR}/core/lockstep.h)
set(generated ${PROJECT_BINARY_DIR}/generated)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${public_header})
file(READ ${public_header} declarations)
string(REGEX MATCH "LK_ABI_VERSION ([0-9]+)" _ "${declarations}")
set(abi_version ${CMAKE_MATCH_1})

# The header with lk_api_ in place of lk_, so that one file can see both it and the internal headers.
string(REGEX REPLACE "([^A-Za-z0-9_])lk_" "\\1lk_api_" renamed "${declarations}")
string(REGEX REPLACE "([^A-Za-z0-9_])LK_" "\\1LK_API_" renamed "${renamed}")
string(REGEX REPLACE "lk_api_(device|group|tensor|work)([^a-z_(])" "lk_\\1\\2" renamed "${renamed}")
file(CONFIGURE OUTPUT ${generated}/lockstep_renamed.h CONTENT "@renamed@" @ONLY)

string(REGEX MATCHALL "\nLK_EXTERN [^(]+" functions "${declarations}")
list(TRANSFORM functions REPLACE ".*[ *]lk_([a-z_]+)$" "FORWARD(\\1)\n")
list(JOIN functions "" functions)
file(CONFIGURE OUTPUT ${generated}/lockstep_functions.def CONTENT "@functions@" @ONLY)

# Many names are in both libraries. The version that each symbol carries tells the loader which one is meant.
function(export_symbols target version)
  file(CONFIGURE OUTPUT ${generated}/${target}.map CONTENT "@version@ { global: lk_*; local: *; };\n" @ONLY)
  target_link_options(${target} PRIVATE LINKER:--version-script=${generated}/${target}.map)
  set_property(TARGET ${target} APPEND PROPERTY LINK_DEPENDS ${generated}/${target}.map)
  target_include_directories(${target} PRIVATE ${generated})
endfunction()

set_target_properties(lockstep PROPERTIES OUTPUT_NAME lockstep-runtime)
export_symbols(lockstep LOCKSTEP_PRIVATE_${PROJECT_VERSION})

add_library(lockstep_api SHARED ${CMAKE_CURRENT_LIST_DIR}/public/exports.c)
set_target_properties(lockstep_api PROPERTIES OUTPUT_NAME lockstep SOVERSION ${abi_version})
target_link_libraries(lockstep_api PRIVATE lockstep)
export_symbols(lockstep_api LOCKSTEP_${abi_version})
