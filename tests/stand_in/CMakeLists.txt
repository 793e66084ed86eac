# A libcuda.so.1 that runs on the host, and that also takes over what needs a GPU in the other
# libraries. With its folder in LD_LIBRARY_PATH, the real plug-in runs on it.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(stand_in SHARED ${sources})
onnxgrad_configure(stand_in)

# cuDNN looks up functions that the plug-in never calls. Those give CUDA_ERROR_STUB_LIBRARY.
file(STRINGS ${cuda_LIBRARY} names REGEX "^cu[A-Z][A-Za-z0-9_]+$")
list(REMOVE_DUPLICATES names)
list(TRANSFORM names REPLACE "(.+)" "__attribute__((weak, visibility(\"default\"))) int \\1(void) { return 34 END }\n")
string(JOIN "" text ${names})
string(REPLACE " END" ";" text "${text}")
file(CONFIGURE OUTPUT stub.c CONTENT "${text}")
target_sources(stand_in PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/stub.c)

set_target_properties(stand_in PROPERTIES OUTPUT_NAME cuda SOVERSION 1 CXX_VISIBILITY_PRESET default
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/stand_in)
target_include_directories(stand_in SYSTEM PRIVATE $<TARGET_PROPERTY:nvidia,INTERFACE_INCLUDE_DIRECTORIES>)
target_compile_options(stand_in PRIVATE -Wno-deprecated-declarations -U_FORTIFY_SOURCE)
target_compile_definitions(stand_in PRIVATE OMPI_SKIP_MPICXX MPICH_SKIP_MPICXX HOST_COMPILER="${CMAKE_CXX_COMPILER}"
  HOST_HEADER="${CMAKE_CURRENT_SOURCE_DIR}/kernel.cuh" KERNEL_FOLDER="${PROJECT_BINARY_DIR}/stand_in/kernels")
target_link_libraries(stand_in PRIVATE MPI::MPI_C ${CMAKE_DL_LIBS})
