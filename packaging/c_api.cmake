# The public library, its header, a pkg-config file and the examples. The build tree has them too.
install_binary(lockstep_api lib RPATH $ORIGIN)
add_dependencies(lockstep_program lockstep_api)

configure_file(${PROJECT_SOURCE_DIR}/core/lockstep.h ${PROJECT_BINARY_DIR}/include/lockstep.h COPYONLY)
configure_file(lockstep.pc.in ${PROJECT_BINARY_DIR}/lib/pkgconfig/lockstep.pc @ONLY)
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/examples ${PROJECT_BINARY_DIR}/share/lockstep/examples SYMBOLIC)

install(FILES ${PROJECT_SOURCE_DIR}/core/lockstep.h DESTINATION include)
install(FILES ${PROJECT_BINARY_DIR}/lib/pkgconfig/lockstep.pc DESTINATION lib/pkgconfig)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/examples DESTINATION share/lockstep)
