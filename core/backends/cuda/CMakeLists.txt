find_package(CUDAToolkit 12.0 QUIET)
if(NOT CUDAToolkit_FOUND OR NOT TARGET CUDA::cublasLt)
  message(STATUS "No CUDA toolkit (12.0 or later, with cuBLAS) was found: building without the CUDA plug-in")
  return()
endif()

# The toolkit is often not on PATH, and its nvcc may refuse this host compiler.
if(NOT DEFINED ENV{CUDACXX})
  set(ENV{CUDACXX} ${CUDAToolkit_NVCC_EXECUTABLE})
endif()
include(CheckLanguage)
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  message(STATUS "$ENV{CUDACXX} cannot compile a test program: building without the CUDA plug-in")
  return()
endif()
if(NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES "80-real;90a-real;90-virtual" CACHE STRING "GPUs to compile for; virtual is PTX, for later ones")
endif()
enable_language(CUDA)

file(GLOB sources CONFIGURE_DEPENDS *.c kernels/*.cu)
add_library(lockstep-cuda MODULE ${sources})
set_target_properties(lockstep-cuda PROPERTIES CUDA_STANDARD 17 LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
set(nvcc_options
  --fmad=false             # gives the CPU's bits, and these kernels wait for memory anyway
  --expt-relaxed-constexpr # formulas name the integer overloads of the maths functions
  -Xfatbin=-compress-all   # 3 MB rather than 21
  --diag-suppress=177      # nvcc takes the linker's list of kernels for unused variables
  $<$<BOOL:${LOCKSTEP_WERROR}>:--Werror=all-warnings>)
target_compile_options(lockstep-cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${nvcc_options}>")
target_link_libraries(lockstep-cuda PRIVATE lockstep CUDA::cublasLt)
# CMake leaves out the toolkit's folder, which nvcc searches by itself but the loader may not.
set_property(TARGET lockstep-cuda PROPERTY BUILD_RPATH ${CUDAToolkit_LIBRARY_DIR})
target_link_options(lockstep-cuda PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)

find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS} ENV NCCL_HOME PATH_SUFFIXES include)
find_library(NCCL_LIBRARY NAMES nccl libnccl.so.2 HINTS ${CUDAToolkit_LIBRARY_DIR} ENV NCCL_HOME PATH_SUFFIXES lib)
if(NCCL_INCLUDE_DIR AND NCCL_LIBRARY)
  file(GLOB nccl_sources CONFIGURE_DEPENDS ../nccl/*.c)
  target_sources(lockstep-cuda PRIVATE ${nccl_sources})
  target_compile_definitions(lockstep-cuda PRIVATE LK_HAVE_NCCL)
  target_include_directories(lockstep-cuda SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
  target_link_libraries(lockstep-cuda PRIVATE ${NCCL_LIBRARY})
  message(STATUS "Building the CUDA plug-in with CUDA ${CUDAToolkit_VERSION} and ${NCCL_LIBRARY}")
else()
  message(STATUS "Building the CUDA plug-in without NCCL, so without collectives on GPUs; set NCCL_HOME to find it")
endif()

# Only its header is needed here: the first convolution loads the library.
find_path(CUDNN_INCLUDE_DIR cudnn.h HINTS ${CUDAToolkit_INCLUDE_DIRS} ENV CUDNN_HOME PATH_SUFFIXES include)
if(CUDNN_INCLUDE_DIR)
  target_compile_definitions(lockstep-cuda PRIVATE LK_HAVE_CUDNN)
  target_include_directories(lockstep-cuda SYSTEM PRIVATE ${CUDNN_INCLUDE_DIR})
  cmake_path(REPLACE_FILENAME CUDNN_INCLUDE_DIR lib OUTPUT_VARIABLE cudnn_folder)
  set_property(TARGET lockstep-cuda APPEND PROPERTY BUILD_RPATH ${cudnn_folder})
else()
  message(STATUS "Building the CUDA plug-in without cuDNN, so without convolution on GPUs; set CUDNN_HOME to find it")
endif()
