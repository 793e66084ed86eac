cmake_minimum_required(VERSION 3.24)
project(onnxgrad VERSION 0.1.0 LANGUAGES C CXX)

option(ONNXGRAD_CLI "Build the onnxgrad command" ${PROJECT_IS_TOP_LEVEL})
option(ONNXGRAD_SHARED "Build the shared library, which has the C interface" ${PROJECT_IS_TOP_LEVEL})
option(ONNXGRAD_CUDA "Build the CUDA plug-in, if the toolkit is found" ON)
option(ONNXGRAD_PYTHON "Build the Python module" OFF)
option(ONNXGRAD_TESTS "Build the C++ tests" OFF)
option(ONNXGRAD_FUZZERS "Build the libFuzzer targets, with Clang" OFF)
option(ONNXGRAD_WERROR "Treat warnings as errors" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)

include(GNUInstallDirs)
include(cmake/dependencies.cmake)

# For our own targets, and not for dependencies that are built here.
function(onnxgrad_configure target)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(${target} PRIVATE fmt::fmt)
  # Only an explicit MulAdd may fuse, so that results do not depend on the compiler's choices.
  target_compile_options(${target} PRIVATE -Wall -Wextra -ffp-contract=off -fno-math-errno
                                           $<$<BOOL:${ONNXGRAD_WERROR}>:-Werror>)
  # From version 13 on, GCC takes any reference that a call with a temporary argument returns for a dangling one.
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 13)
    target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-Wno-dangling-reference>)
  endif()
  # Each folder is compiled as one unit, which reads its headers once. So the private names of a
  # folder's files must differ.
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  list(FILTER sources EXCLUDE REGEX "${kernel_pattern}")
  foreach(source ${sources})
    get_filename_component(folder ${source} DIRECTORY)
    get_filename_component(folder ${folder} NAME)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${folder})
  endforeach()
endfunction()

# Nearly all of a step is spent in these, so only they are worth the longer build.
set(kernel_pattern "src/cpu/|src/core/convert|src/data/images/resample|src/runtime/exchange")

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp)
if(WIN32)
  list(FILTER sources EXCLUDE REGEX "src/core/platform/linux/")
else()
  list(FILTER sources EXCLUDE REGEX "src/core/platform/windows/")
endif()
if(SKBUILD)
  add_library(onnxgrad SHARED ${sources})  # See cmake/wheel.cmake.
else()
  add_library(onnxgrad STATIC ${sources})
endif()
add_library(onnxgrad::onnxgrad ALIAS onnxgrad)
onnxgrad_configure(onnxgrad)
set_target_properties(onnxgrad PROPERTIES OUTPUT_NAME onnxgrad_static)
target_compile_features(onnxgrad PUBLIC cxx_std_20)
target_include_directories(onnxgrad PUBLIC include)
target_link_libraries(onnxgrad PRIVATE hwy::hwy xbyak protozero libzip TIFF::TIFF JPEG::JPEG PNG::PNG ZLIB::ZLIB
  nlohmann_json::nlohmann_json libwebp libstb libonig libyaml utf8proc Threads::Threads ${CMAKE_DL_LIBS})
target_precompile_headers(onnxgrad PRIVATE <algorithm> <deque> <filesystem> <functional> <map>
  <memory> <optional> <span> <unordered_map> <variant> <vector> <fmt/format.h> <fmt/ranges.h>)
target_compile_definitions(onnxgrad PRIVATE ONNXGRAD_VERSION="${PROJECT_VERSION}")

set(kernels ${sources})
list(FILTER kernels INCLUDE REGEX "${kernel_pattern}")
list(FILTER kernels EXCLUDE REGEX "vector_ir|x86_codegen|operations|tile_program|select")
set_source_files_properties(${kernels} PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O3>)
target_compile_options(onnxgrad PRIVATE $<$<CONFIG:Release>:-O2>)
# Virtual machines often predict no indirect jumps, and then comparisons are the faster switch.
set_property(SOURCE src/cpu/simd/register_programs.cpp APPEND PROPERTY COMPILE_OPTIONS -fno-jump-tables)

# The GPU's kernels are compiled at run time, so the library holds their text.
file(GLOB sources CONFIGURE_DEPENDS src/cuda/kernels/*.cuh)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${sources})
set(prelude "")
foreach(source ${sources})
  file(READ ${source} text)
  string(APPEND prelude "${text}")
endforeach()
file(GENERATE OUTPUT generated/cuda_prelude.inc CONTENT "R\"cuda(${prelude})cuda\"")
target_include_directories(onnxgrad PRIVATE ${PROJECT_BINARY_DIR}/generated)

add_subdirectory(plugins)

if(ONNXGRAD_SHARED)
  include(cmake/shared_library.cmake)
endif()

if(ONNXGRAD_CLI)
  file(GLOB sources CONFIGURE_DEPENDS cli/*.cpp)
  add_executable(onnxgrad_cli ${sources})
  onnxgrad_configure(onnxgrad_cli)
  set_target_properties(onnxgrad_cli PROPERTIES OUTPUT_NAME onnxgrad)
  target_compile_options(onnxgrad_cli PRIVATE -O1)
  target_link_libraries(onnxgrad_cli PRIVATE onnxgrad CLI11::CLI11 nlohmann_json::nlohmann_json)
  if(NOT SKBUILD)
    install(TARGETS onnxgrad_cli COMPONENT onnxgrad)
  endif()
endif()

if(ONNXGRAD_PYTHON)
  add_subdirectory(python)
endif()

if(ONNXGRAD_TESTS)
  enable_testing()
  file(GLOB sources CONFIGURE_DEPENDS tests/cpp/*.cpp c/*.cpp)
  add_executable(onnxgrad_tests ${sources})
  onnxgrad_configure(onnxgrad_tests)
  target_compile_options(onnxgrad_tests PRIVATE -O0)
  target_link_libraries(onnxgrad_tests PRIVATE onnxgrad protozero GTest::gtest_main)
  # In shards, which `ctest -j` runs side by side.
  foreach(shard RANGE 7)
    add_test(NAME library.${shard} COMMAND onnxgrad_tests --gtest_brief=1)
    set_tests_properties(library.${shard} PROPERTIES ENVIRONMENT "GTEST_TOTAL_SHARDS=8;GTEST_SHARD_INDEX=${shard}")
  endforeach()
  if(TARGET nvidia AND MPI_C_FOUND)
    add_subdirectory(tests/stand_in)
  endif()
endif()

if(ONNXGRAD_FUZZERS)
  add_subdirectory(tests/fuzz)
endif()
