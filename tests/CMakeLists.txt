if(LOCKSTEP_SIMULATOR)
  add_subdirectory(support/simulator)
endif()

set(simulator "")
if(TARGET lockstep-cuda-sim)
  set(simulator $<TARGET_FILE:lockstep-cuda-sim>)
endif()

# CTest finds the spec files each time it runs, so a new or changed one needs no new configuration.
file(GENERATE OUTPUT specs.cmake CONTENT "
set(root [==[${PROJECT_SOURCE_DIR}]==])
set(build [==[${PROJECT_BINARY_DIR}]==])
set(simulator [==[${simulator}]==])
include([==[${CMAKE_CURRENT_SOURCE_DIR}/support/add_specs.cmake]==])
")
set_property(DIRECTORY PROPERTY TEST_INCLUDE_FILES ${CMAKE_CURRENT_BINARY_DIR}/specs.cmake)
