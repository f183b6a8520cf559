# CTest reads this as it starts. It adds a test named DEVICE:FILE, with the label DEVICE, for each spec file on the CPU,
# and for each one that holds the text #device on simulated CUDA. docs/development.md describes the schedules.
cmake_policy(VERSION 3.22)

set(runner "${root}/scripts/lib/ctest.sh" "${build}")
execute_process(COMMAND ${runner} list OUTPUT_VARIABLE files OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
string(REPLACE "\n" ";" files "${files}")

set(seconds 900)
if(DEFINED ENV{LOCKSTEP_SPEC_SECONDS})
  set(seconds "$ENV{LOCKSTEP_SPEC_SECONDS}")
endif()

# OpenMP's idle threads would otherwise spin on cores that other files need.
list(LENGTH files file_count)
if(file_count GREATER 1)
  set(sharing ENVIRONMENT OMP_WAIT_POLICY=passive)
endif()

foreach(file IN LISTS files)
  get_filename_component(path "${file}" ABSOLUTE BASE_DIR "${root}")
  file(STRINGS "${path}" schedule REGEX "^-- schedule: " LIMIT_COUNT 1)
  file(STRINGS "${path}" device_tag REGEX "#device[^a-z_]" LIMIT_COUNT 1)

  # The costliest tests start first. A test with no cost here has its time in earlier runs as its cost.
  set(priority nice -n 5)
  set(properties "")
  if(schedule STREQUAL "-- schedule: alone")
    set(priority "")
    set(properties COST 30000 RUN_SERIAL ON)
  elseif(schedule STREQUAL "-- schedule: timed")
    set(priority "")
    set(properties COST 20000 RESOURCE_LOCK clock)
  elseif(schedule STREQUAL "-- schedule: long")
    set(properties COST 10000)
  elseif(schedule)
    message(FATAL_ERROR "${file} has '${schedule}', but the schedules are alone, timed and long")
  endif()

  set(devices cpu)
  if(device_tag)
    list(APPEND devices cuda)
  endif()
  foreach(device IN LISTS devices)
    add_test("${device}:${file}" ${priority} ${runner} ${device} "${file}" "${simulator}")
    set_tests_properties("${device}:${file}" PROPERTIES
      LABELS ${device} TIMEOUT "${seconds}" SKIP_RETURN_CODE 77 ${sharing} ${properties})
  endforeach()
endforeach()
