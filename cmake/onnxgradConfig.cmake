include(${CMAKE_CURRENT_LIST_DIR}/onnxgrad.cmake)

# A project in C alone knows no C++ features.
if(CMAKE_CXX_COMPILER_LOADED)
  set_property(TARGET onnxgrad::onnxgrad PROPERTY INTERFACE_COMPILE_FEATURES cxx_std_20)
endif()
