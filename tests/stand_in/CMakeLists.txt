# A libcuda.so.1 that runs on the host, and that also takes over what needs a GPU in the other
# libraries. With its folder in LD_LIBRARY_PATH, the real plug-in runs on it.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(stand_in SHARED ${sources})
onnxgrad_configure(stand_in)
set_target_properties(stand_in PROPERTIES OUTPUT_NAME cuda SOVERSION 1 CXX_VISIBILITY_PRESET default
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/stand_in)
target_include_directories(stand_in SYSTEM PRIVATE $<TARGET_PROPERTY:nvidia,INTERFACE_INCLUDE_DIRECTORIES>)
target_compile_options(stand_in PRIVATE -Wno-deprecated-declarations -U_FORTIFY_SOURCE)
target_compile_definitions(stand_in PRIVATE OMPI_SKIP_MPICXX MPICH_SKIP_MPICXX HOST_COMPILER="${CMAKE_CXX_COMPILER}"
  HOST_HEADER="${CMAKE_CURRENT_SOURCE_DIR}/kernel.cuh" KERNEL_FOLDER="${PROJECT_BINARY_DIR}/stand_in/kernels")
target_link_libraries(stand_in PRIVATE MPI::MPI_C ${CMAKE_DL_LIBS})
