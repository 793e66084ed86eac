// The table of element types.
#include "onnxgrad/dtype.hpp"

#include <array>

namespace onnxgrad {
namespace {

struct Description {
  std::string_view name = "undefined";
  size_t size = 0;
  char kind = ' ';  // As in NumPy: f, i, u or b.
};

// Indexed by ONNX's type number.
constexpr std::array<Description, 21> kTypes = {{
    {},
    {"float32", 4, 'f'},
    {"uint8", 1, 'u'},
    {"int8", 1, 'i'},
    {"uint16", 2, 'u'},
    {"int16", 2, 'i'},
    {"int32", 4, 'i'},
    {"int64", 8, 'i'},
    {},
    {"bool", 1, 'b'},
    {"float16", 2, 'f'},
    {"float64", 8, 'f'},
    {"uint32", 4, 'u'},
    {"uint64", 8, 'u'},
    {},
    {},
    {"bfloat16", 2, 'f'},
    {"float8_e4m3fn", 1, 'f'},
    {"float8_e4m3fnuz", 1, 'f'},
    {"float8_e5m2", 1, 'f'},
    {"float8_e5m2fnuz", 1, 'f'},
}};

const Description& describe(DType dtype) { return kTypes[static_cast<size_t>(dtype)]; }

}  // namespace

std::string_view name_of(DType dtype) { return describe(dtype).name; }

DType dtype_named(std::string_view name) {
  for (size_t number = 0; number < kTypes.size(); ++number) {
    if (kTypes[number].name == name) return static_cast<DType>(number);
  }
  return DType::Undefined;
}

DType dtype_numbered(int64_t onnx_number) {
  const auto index = static_cast<size_t>(onnx_number);
  return index < kTypes.size() && kTypes[index].size != 0 ? static_cast<DType>(index)
                                                          : DType::Undefined;
}

size_t size_of(DType dtype) { return describe(dtype).size; }
bool is_float(DType dtype) { return describe(dtype).kind == 'f'; }
bool is_integer(DType dtype) { return describe(dtype).kind == 'i' || is_unsigned(dtype); }
bool is_unsigned(DType dtype) { return describe(dtype).kind == 'u'; }
bool is_narrow(DType dtype) { return is_float(dtype) && size_of(dtype) < 4; }

}  // namespace onnxgrad
