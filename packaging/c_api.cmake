# lockstep.h with the headers that it reaches, a pkg-config file and an example.
set(core ${PROJECT_SOURCE_DIR}/core)
file(GLOB_RECURSE headers ${core}/*.h ${core}/*.def)
list(FILTER headers EXCLUDE REGEX /core/backends/)
add_custom_command(OUTPUT ${PROJECT_BINARY_DIR}/include/lockstep.h
  COMMAND ${CMAKE_COMMAND} -DFROM=${core} -DTO=${PROJECT_BINARY_DIR}/include
          -P ${CMAKE_CURRENT_LIST_DIR}/copy_headers.cmake
  DEPENDS ${headers} copy_headers.cmake VERBATIM)
add_custom_target(lockstep_headers ALL DEPENDS ${PROJECT_BINARY_DIR}/include/lockstep.h)
add_dependencies(lockstep_cpu lockstep_headers)

configure_file(lockstep.pc.in ${PROJECT_BINARY_DIR}/lib/pkgconfig/lockstep.pc @ONLY)

install(DIRECTORY ${PROJECT_BINARY_DIR}/include/ DESTINATION include)
install(FILES ${PROJECT_BINARY_DIR}/lib/pkgconfig/lockstep.pc DESTINATION lib/pkgconfig)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/examples DESTINATION share/lockstep)
