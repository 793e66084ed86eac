// The table of element types.
#include "onnxgrad/dtype.hpp"

#include <array>

namespace onnxgrad {
namespace {

struct Description {
  std::string_view name = "undefined";
  char kind = ' ';  // As in NumPy: f, i, u or b.
  int bits = 0;     // If fewer than 8.
};

// Indexed by ONNX's type number.
constexpr std::array<Description, 29> kTypes = {{
    {},
    {"float32", 'f'},
    {"uint8", 'u'},
    {"int8", 'i'},
    {"uint16", 'u'},
    {"int16", 'i'},
    {"int32", 'i'},
    {"int64", 'i'},
    {},
    {"bool", 'b'},
    {"float16", 'f'},
    {"float64", 'f'},
    {"uint32", 'u'},
    {"uint64", 'u'},
    {},
    {},
    {"bfloat16", 'f'},
    {"float8_e4m3fn", 'f'},
    {"float8_e4m3fnuz", 'f'},
    {"float8_e5m2", 'f'},
    {"float8_e5m2fnuz", 'f'},
    {"uint4", 'u', 4},
    {"int4", 'i', 4},
    {"float4_e2m1fn", 'f', 4},
    {"float8_e8m0fnu", 'f'},
    {"uint2", 'u', 2},
    {"int2", 'i', 2},
    {"float6_e2m3fn", 'f', 6},
    {"float6_e3m2fn", 'f', 6},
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
  return index < kTypes.size() && kTypes[index].kind != ' ' ? static_cast<DType>(index)
                                                            : DType::Undefined;
}

int bits_of(DType dtype) {
  return describe(dtype).bits != 0 ? describe(dtype).bits : 8 * static_cast<int>(size_of(dtype));
}

bool is_float(DType dtype) { return describe(dtype).kind == 'f'; }
bool is_integer(DType dtype) { return describe(dtype).kind == 'i' || is_unsigned(dtype); }
bool is_unsigned(DType dtype) { return describe(dtype).kind == 'u'; }
bool is_narrow(DType dtype) { return is_float(dtype) && size_of(dtype) < 4; }

}  // namespace onnxgrad
