// Iterates over the fields of one protobuf message. It is safe on malformed input: a wrong wire
// type or a truncated field throws a protozero exception.
#pragma once

#include <protozero/pbf_reader.hpp>

#include "core/fail.hpp"
#include "onnx/io/proto.hpp"

namespace onnxgrad::onnx {

class Field {
 public:
  explicit Field(const protozero::pbf_reader& reader) : reader_(reader) {}

  uint32_t number() const { return reader_.tag(); }
  std::string_view bytes() const {
    const protozero::data_view view = as(Wire::length_delimited).get_view();
    return {view.data(), view.size()};
  }
  std::string text() const { return std::string(bytes()); }
  int64_t integer() const { return as(Wire::varint).get_int64(); }

  /// Appends one number, or a packed list of them.
  template <class T>
  void append_to(std::vector<T>& values) const {
    const auto append = [&](auto range) {
      values.insert(values.end(), range.begin(), range.end());
    };
    const bool packed = is_packed();
    protozero::pbf_reader reader = reader_;
    if constexpr (std::is_same_v<T, float>) {
      packed ? append(reader.get_packed_float()) : values.push_back(as(Wire::fixed32).get_float());
    } else if constexpr (std::is_same_v<T, double>) {
      packed ? append(reader.get_packed_double())
             : values.push_back(as(Wire::fixed64).get_double());
    } else {
      packed ? append(reader.get_packed_int64()) : values.push_back(integer());
    }
  }
  bool is_packed() const { return reader_.wire_type() == Wire::length_delimited; }

 private:
  using Wire = protozero::pbf_wire_type;

  protozero::pbf_reader as(Wire wire) const {
    if (reader_.wire_type() != wire) throw protozero::unknown_pbf_wire_type_exception();
    return reader_;
  }

  protozero::pbf_reader reader_;
};

enum class Keep : uint8_t { No, Yes };

/// Calls `visit` for each field, and returns the raw bytes of those for which it returns Keep::Yes.
template <class Visit>
RawFields each_field(std::string_view message, const Visit& visit) {
  RawFields kept;
  protozero::pbf_reader reader(message.data(), message.size());
  for (size_t start = 0; reader.next();) {
    const Field field(reader);
    reader.skip();
    const size_t end = message.size() - reader.length();
    if (visit(field) == Keep::Yes)
      kept.emplace_back(field.number(), message.substr(start, end - start));
    start = end;
  }
  return kept;
}

/// The last field of that number, if any.
inline std::optional<Field> find_field(std::string_view message, uint32_t number) {
  std::optional<Field> found;
  each_field(message, [&](const Field& field) {
    if (field.number() == number) found = field;
    return Keep::No;
  });
  return found;
}

}  // namespace onnxgrad::onnx
