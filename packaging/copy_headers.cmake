# cmake -DFROM=core -DTO=include -P copy_headers.cmake
# Copies lockstep.h, and all that it includes. Those go under lockstep/, where a name such as base/status.h cannot be
# taken for one of the user's.
cmake_minimum_required(VERSION 3.22)

function(copy_header name destination)
  file(READ "${FROM}/${name}" text)
  string(REGEX MATCHALL "#include \"[^\"]+\"" lines "${text}")
  string(REPLACE "#include \"" "#include \"lockstep/" text "${text}")
  file(WRITE "${destination}" "${text}")
  foreach(line IN LISTS lines)
    string(REGEX REPLACE ".*\"(.+)\"" "\\1" included "${line}")
    if(NOT EXISTS "${TO}/lockstep/${included}")
      copy_header(${included} "${TO}/lockstep/${included}")
    endif()
  endforeach()
endfunction()

file(REMOVE_RECURSE "${TO}/lockstep")
copy_header(lockstep.h "${TO}/lockstep.h")
