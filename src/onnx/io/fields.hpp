// The field numbers of onnx.proto that are read or written by name.
#pragma once

#include <cstdint>

namespace onnxgrad::onnx::field {

struct Model {
  enum : uint32_t { Version = 1, Producer = 2, Graph = 7, Opset = 8, Metadata = 14, Function = 25 };
};
struct Function {
  enum : uint32_t {
    Name = 1,
    Input = 4,
    Output = 5,
    Node = 7,
    Opset = 9,
    Domain = 10,
    Default = 11,
    Overload = 13
  };
};
struct Opset {
  enum : uint32_t { Domain = 1, Version = 2 };
};
struct Graph {
  enum : uint32_t {
    Node = 1,
    Name = 2,
    Initializer = 5,
    Input = 11,
    Output = 12,
    ValueInfo = 13,
    SparseInitializer = 15,
    Metadata = 16
  };
};
struct ValueInfo {
  enum : uint32_t { Name = 1, Metadata = 4 };
};
struct Node {
  enum : uint32_t {
    Input = 1,
    Output = 2,
    Name = 3,
    OpType = 4,
    Attribute = 5,
    Domain = 7,
    Overload = 8,
    Metadata = 9
  };
};
struct Attribute {
  enum : uint32_t {
    Name = 1,
    Float = 2,
    Integer = 3,
    Text = 4,
    Tensor = 5,
    Graph = 6,
    Floats = 7,
    Integers = 8,
    Texts = 9,
    Type = 20,
    Reference = 21
  };
};
struct Tensor {
  enum : uint32_t {
    Dims = 1,
    Type = 2,
    Floats = 4,
    Int32s = 5,
    Strings = 6,
    Int64s = 7,
    Name = 8,
    Raw = 9,
    Doubles = 10,
    UInt64s = 11,
    ExternalData = 13,
    Location = 14
  };
};
struct Entry {
  enum : uint32_t { Key = 1, Value = 2 };
};

}  // namespace onnxgrad::onnx::field
