# CPack runs this on the staged files, to add the packages of the libraries that they link. Its own search would take
# in the CUDA plug-in too, and so make every host install NVIDIA's libraries.
if(NOT CPACK_GENERATOR STREQUAL "DEB")
  return()
endif()

find_program(shlibdeps dpkg-shlibdeps)
if(NOT shlibdeps)
  message(FATAL_ERROR "A Debian package needs dpkg-shlibdeps; install dpkg-dev")
endif()

set(stage "${CPACK_TEMPORARY_DIRECTORY}")
set(prefix "${stage}${CPACK_PACKAGING_INSTALL_PREFIX}")
file(GLOB_RECURSE binaries "${prefix}/bin/*" "${prefix}/lib/*.so")
list(FILTER binaries EXCLUDE REGEX "liblockstep-cuda\\.so$")

# It wants a source package around it, and knows the root of a binary one by its DEBIAN folder.
file(WRITE "${CPACK_TOPLEVEL_DIRECTORY}/debian/control" "")
file(MAKE_DIRECTORY "${stage}/DEBIAN")
execute_process(COMMAND "${shlibdeps}" -O --warnings=0 ${binaries} WORKING_DIRECTORY "${CPACK_TOPLEVEL_DIRECTORY}"
                OUTPUT_VARIABLE found COMMAND_ERROR_IS_FATAL ANY)
file(REMOVE_RECURSE "${stage}/DEBIAN")

string(REGEX MATCH "shlibs:Depends=([^\n]+)" found "${found}")
set(CPACK_DEBIAN_PACKAGE_DEPENDS "${CMAKE_MATCH_1}, ${CPACK_DEBIAN_PACKAGE_DEPENDS}")
