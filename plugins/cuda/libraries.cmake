# Makes the target `nvidia` if all that the plug-in links is there. cuDNN and NCCL are looked for in
# the toolkit, in the system, and in the Python packages that PyTorch brings.
find_package(CUDAToolkit 12.9 QUIET)
if(NOT CUDAToolkit_FOUND)
  return()
endif()

execute_process(COMMAND python3 -c "import nvidia; print(*nvidia.__path__, sep=';', end='')"
                OUTPUT_VARIABLE packages ERROR_QUIET)
foreach(name cudnn nccl)
  list(TRANSFORM packages APPEND /${name} OUTPUT_VARIABLE own)
  find_path(${name}_INCLUDE ${name}.h HINTS ${CUDAToolkit_INCLUDE_DIRS} PATHS ${own} PATH_SUFFIXES include)
  find_library(${name}_LIBRARY NAMES ${name} lib${name}.so.9 lib${name}.so.2
               HINTS ${CUDAToolkit_LIBRARY_DIR} PATHS ${own} PATH_SUFFIXES lib)
endforeach()
if(cudnn_INCLUDE)
  file(STRINGS ${cudnn_INCLUDE}/cudnn_graph.h has_attention REGEX SDPA_FWD_DESCRIPTOR)
endif()
if(NOT (has_attention AND cudnn_LIBRARY AND nccl_INCLUDE AND nccl_LIBRARY AND TARGET CUDA::cuda_driver
        AND TARGET CUDA::nvrtc AND TARGET CUDA::cublasLt))
  message(WARNING "The CUDA device is left out: it needs NVRTC, cuBLASLt, NCCL, and cuDNN 9.13 or later")
  return()
endif()

# The driver is linked by name, or the folder of its stub would be searched at run time too.
get_filename_component(stubs ${CUDA_cuda_driver_LIBRARY} DIRECTORY)
add_library(nvidia INTERFACE IMPORTED GLOBAL)
target_include_directories(nvidia INTERFACE ${CUDAToolkit_INCLUDE_DIRS} ${cudnn_INCLUDE} ${nccl_INCLUDE})
target_compile_options(nvidia INTERFACE -Wno-deprecated-declarations)
target_link_libraries(nvidia INTERFACE -L${stubs} -lcuda ${CUDA_nvrtc_LIBRARY} ${CUDA_cublasLt_LIBRARY}
                      ${cudnn_LIBRARY} ${nccl_LIBRARY})
