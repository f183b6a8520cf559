cmake_minimum_required(VERSION 3.22)
project(lockstep VERSION 0.1.0 LANGUAGES C DESCRIPTION "Trains models on several ranks from Lua scripts")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
option(LOCKSTEP_CUDA "Build the CUDA plug-in if the toolkit is found" ON)
option(LOCKSTEP_GLOO "Build the plug-in for jobs on several hosts if Gloo is found" ON)
option(LOCKSTEP_SIMULATOR "Build the CUDA simulator that the specs can run on" OFF)
option(LOCKSTEP_WERROR "Make compiler warnings errors" OFF)
option(LOCKSTEP_ROCK "Install as LuaRocks expects; the rockspec sets this" OFF)
set(LOCKSTEP_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

set(CMAKE_C_STANDARD 11)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
# The build tree is laid out as an installation is, and each part finds the others from its own path.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

add_compile_definitions(_GNU_SOURCE)
set(LOCKSTEP_WARNINGS -Wall -Wextra -Wshadow -Wno-missing-field-initializers $<$<BOOL:${LOCKSTEP_WERROR}>:-Werror>)
add_compile_options("$<$<COMPILE_LANGUAGE:C>:${LOCKSTEP_WARNINGS}>")
if(LOCKSTEP_SANITIZE)
  add_compile_options(
    "$<$<COMPILE_LANGUAGE:C>:-fsanitize=${LOCKSTEP_SANITIZE};-fno-sanitize-recover=all;-fno-omit-frame-pointer>")
  add_link_options(-fsanitize=${LOCKSTEP_SANITIZE})
endif()

find_package(PkgConfig REQUIRED)

add_subdirectory(core)
add_subdirectory(lua)
add_subdirectory(packaging)
add_subdirectory(scripts/bench)
enable_testing()
add_subdirectory(tests)
