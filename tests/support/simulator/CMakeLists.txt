# liblockstep-cuda-sim.so: the CUDA plug-in's own sources, over stand-ins for NVIDIA's libraries. It needs their
# headers, but neither nvcc nor a GPU. See docs/development.md.
find_package(CUDAToolkit 12.0 QUIET)
find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS} ENV NCCL_HOME PATH_SUFFIXES include)
find_path(CUDNN_INCLUDE_DIR cudnn.h HINTS ${CUDAToolkit_INCLUDE_DIRS} ENV CUDNN_HOME PATH_SUFFIXES include)
if(NOT CUDAToolkit_FOUND OR NOT TARGET CUDA::cublasLt OR NOT NCCL_INCLUDE_DIR OR NOT CUDNN_INCLUDE_DIR)
  message(STATUS "The headers of CUDA, cuBLASLt, cuDNN and NCCL were not all found: building without the simulator")
  return()
endif()
enable_language(CXX)
find_package(Threads REQUIRED)

set(backends ${PROJECT_SOURCE_DIR}/core/backends)
file(GLOB host_code CONFIGURE_DEPENDS ${backends}/cuda/*.c ${backends}/nccl/*.c)
list(REMOVE_ITEM host_code ${backends}/cuda/cudnn_library.c) # cudnn.cpp gives the table of functions
file(GLOB kernels CONFIGURE_DEPENDS ${backends}/cuda/kernels/*.cu)
file(GLOB stand_ins CONFIGURE_DEPENDS *.cpp)

set(kernel_options -O1 -include ${CMAKE_CURRENT_SOURCE_DIR}/language.hpp -fwrapv -ffp-contract=off -fno-strict-aliasing
                   -Wno-unknown-pragmas -Wno-unused-parameter)
if(LOCKSTEP_SANITIZE)
  add_compile_options(-fsanitize=${LOCKSTEP_SANITIZE} -O1 -g1 -fno-sanitize-recover=all -fno-omit-frame-pointer)
else()
  # A misaligned access traps, as it does on a GPU.
  list(APPEND kernel_options -fsanitize=alignment -fsanitize-undefined-trap-on-error)
endif()
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS "${kernel_options}")
# A shadow stack would refuse the jump from one fibre to another.
set_source_files_properties(fibre.cpp PROPERTIES COMPILE_OPTIONS -fcf-protection=none)

add_library(lockstep-cuda-sim MODULE ${host_code} ${kernels} ${stand_ins})
set_target_properties(lockstep-cuda-sim PROPERTIES CXX_STANDARD 17 CXX_VISIBILITY_PRESET hidden)
target_compile_definitions(lockstep-cuda-sim PRIVATE LK_HAVE_NCCL LK_HAVE_CUDNN)
target_compile_options(lockstep-cuda-sim PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${LOCKSTEP_WARNINGS}>")
target_include_directories(lockstep-cuda-sim BEFORE PRIVATE overlay .)
target_include_directories(lockstep-cuda-sim SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS} ${NCCL_INCLUDE_DIR}
                                                            ${CUDNN_INCLUDE_DIR})
target_link_libraries(lockstep-cuda-sim PRIVATE lockstep Threads::Threads)
target_link_options(lockstep-cuda-sim PRIVATE LINKER:--version-script=${backends}/cuda/exports.map
                                              LINKER:--wrap=lk_device_register,--wrap=lk_kernel_register,--wrap=lk_cuda_compare)

# tests/backends/formulas_spec.lua loads this from beside the simulator.
add_library(lockstep-formula-kernels MODULE formula_kernels.c)
target_include_directories(lockstep-formula-kernels PRIVATE $<TARGET_PROPERTY:lockstep_lua,INCLUDE_DIRECTORIES>)
target_link_libraries(lockstep-formula-kernels PRIVATE lockstep)
add_dependencies(lockstep-cuda-sim lockstep-formula-kernels)
