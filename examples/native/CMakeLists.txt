# Builds against an installed copy: cmake -S examples/native -B build/examples -DCMAKE_PREFIX_PATH=...
cmake_minimum_required(VERSION 3.24)
project(onnxgrad_examples C CXX)

find_package(onnxgrad 0.1 REQUIRED)

add_executable(train_c train.c)
add_executable(train_cpp train.cpp)
target_link_libraries(train_c PRIVATE onnxgrad::onnxgrad)
target_link_libraries(train_cpp PRIVATE onnxgrad::onnxgrad)
