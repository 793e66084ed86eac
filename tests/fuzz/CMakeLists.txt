add_executable(onnxgrad_fuzz ${CMAKE_CURRENT_SOURCE_DIR}/targets.cpp)
onnxgrad_configure(onnxgrad_fuzz)
target_link_libraries(onnxgrad_fuzz PRIVATE onnxgrad)
target_link_options(onnxgrad_fuzz PRIVATE -fsanitize=fuzzer)
