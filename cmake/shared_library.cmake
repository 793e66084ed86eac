# libonnxgrad.so, and what `cmake --install` puts beside it for find_package and pkg-config.
include(CMakePackageConfigHelpers)

file(GLOB sources CONFIGURE_DEPENDS c/*.cpp)
add_library(onnxgrad_shared SHARED ${sources})
onnxgrad_configure(onnxgrad_shared)
set(exports ${PROJECT_SOURCE_DIR}/c/exports.map)
set_target_properties(onnxgrad_shared PROPERTIES OUTPUT_NAME onnxgrad EXPORT_NAME onnxgrad
  VERSION ${PROJECT_VERSION} SOVERSION 0 LINK_DEPENDS ${exports})
if(WIN32)
  set_target_properties(onnxgrad_shared PROPERTIES PREFIX "")
endif()
target_compile_options(onnxgrad_shared PRIVATE -O1)
target_include_directories(onnxgrad_shared INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(onnxgrad_shared PRIVATE $<LINK_LIBRARY:WHOLE_ARCHIVE,onnxgrad>)
target_link_options(onnxgrad_shared PRIVATE LINKER:--version-script=${exports})

set(package ${CMAKE_INSTALL_LIBDIR}/cmake/onnxgrad)
install(TARGETS onnxgrad_shared EXPORT onnxgrad COMPONENT onnxgrad)
install(DIRECTORY include/onnxgrad TYPE INCLUDE COMPONENT onnxgrad)
install(EXPORT onnxgrad NAMESPACE onnxgrad:: DESTINATION ${package} COMPONENT onnxgrad)
write_basic_package_version_file(onnxgradConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/onnxgradConfig.cmake ${PROJECT_BINARY_DIR}/onnxgradConfigVersion.cmake
        DESTINATION ${package} COMPONENT onnxgrad)

# Its paths are relative, so that `cmake --install --prefix` and moving the copy both work.
file(RELATIVE_PATH headers ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/onnxgrad.pc.in onnxgrad.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/onnxgrad.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig
        COMPONENT onnxgrad)
