// ONNX stores elements in one of three ways: as raw bytes, as typed lists, or as external data.
#include "onnx/io/tensor_reader.hpp"

#include <bit>
#include <charconv>
#include <cstring>

#include "core/paging.hpp"
#include "core/shape.hpp"
#include "onnx/io/fields.hpp"
#include "onnx/io/int4_packing.hpp"
#include "onnx/io/message.hpp"

namespace onnxgrad::onnx {
namespace {

static_assert(std::endian::native == std::endian::little, "ONNX stores elements little-endian");

namespace fs = std::filesystem;
using Entries = std::map<std::string, std::string>;

/// If `loading` is given, the copy may be deferred, so `bytes` must lie in `file` or stay valid
/// until its copies finish.
Tensor from_bytes(DType dtype, const Shape& shape, std::string_view bytes,
                  Loading* loading = nullptr, std::shared_ptr<const MappedFile> file = nullptr) {
  check_shape(shape);
  const size_t needed = file_bytes(dtype, element_count(shape));
  if (bytes.size() != needed) {
    fail("{} {} takes {} bytes, but there are {}", dtype, shape, needed, bytes.size());
  }
  if (file && needed >= kSmallestPageable && bits_of(dtype) >= 8) {
    if (std::ssize(bytes) > loading->allowance)
      return read_on_demand(dtype, shape, bytes.data(), std::move(file));
    loading->allowance -= std::ssize(bytes);
  }
  Tensor tensor = Pageable::zeros(dtype, shape, row_major(shape));
  if (const int bits = bits_of(dtype); bits < 8) {
    const auto byte = [&](size_t at) { return at < needed ? static_cast<uint8_t>(bytes[at]) : 0; };
    auto* const codes = tensor.data<uint8_t>();
    for (size_t i = 0, at = 0, count = tensor.size(); i < count; ++i, at += bits) {
      codes[i] = ((byte(at / 8) | byte(at / 8 + 1) << 8) >> at % 8) & ((1 << bits) - 1);
    }
  } else if (loading != nullptr && needed >= kSmallestPageable) {
    loading->copies.add(tensor, bytes, std::move(file));
  } else if (needed != 0) {
    std::memcpy(tensor.data(), bytes.data(), needed);
  }
  return tensor;
}

template <class T>
std::string_view bytes_of(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

/// Decodes an integer list. Floats of under 32 bits are listed as their bit patterns, so each
/// element is the low bytes of its integer.
Tensor from_integers(DType dtype, const Shape& shape, const std::vector<int64_t>& values) {
  // Of the sub-byte types, only the 6-bit ones have one list entry for each element. The others are
  // packed, as in raw data.
  if (bits_of(dtype) == 6) {
    const Tensor bytes = from_integers(DType::UInt8, shape, values);
    return Tensor(dtype, shape, bytes.strides(), bytes.data()).clone();
  }
  std::string bytes;
  for (const int64_t& value : values) {
    bytes.append(reinterpret_cast<const char*>(&value), size_of(dtype));
  }
  return from_bytes(dtype, shape, bytes);
}

size_t number_in(const Entries& entries, const std::string& key, size_t fallback) {
  const auto found = entries.find(key);
  if (found == entries.end()) return fallback;
  const std::string& text = found->second;
  size_t value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size()) {
    fail("its {} is \"{}\", which is not a number", key, text);
  }
  return value;
}

/// A downloaded model must not read other files. So links may lead only within the model's folder,
/// or into the folder that the model file itself resolves to, as in the Hugging Face cache.
fs::path resolve_external(const fs::path& model, const std::string& location) {
  const fs::path relative = fs::path(location).lexically_normal();
  if (relative.empty() || relative.has_root_path() || *relative.begin() == "..") {
    fail("the path leaves the model's folder");
  }
  std::error_code ignored;
  const fs::path beside = fs::weakly_canonical(model.parent_path(), ignored),
                 resolved = fs::weakly_canonical(model, ignored).parent_path();
  fs::path real = fs::weakly_canonical(beside / relative, ignored);
  if (std::ranges::mismatch(beside, real).in1 != beside.end() && real.parent_path() != resolved)
    fail("the path is a link that leaves the model's folder");
  return real;
}

Tensor from_external(DType dtype, const Shape& shape, Entries entries, Loading& loading) {
  const std::string location = entries["location"];
  return within(fmt::format("external data \"{}\"", location), [&] {
    if (!loading.path) fail("a model with external data must be loaded from its path");
    const fs::path real = resolve_external(*loading.path, location);
    loading.locations.insert(location);
    std::shared_ptr<const MappedFile> file = loading.external_files[real].lock();
    if (!file) loading.external_files[real] = file = std::make_shared<const MappedFile>(real);
    check_shape(shape);
    const size_t offset = number_in(entries, "offset", 0);
    // As in ONNX Runtime, a length of 0 stands for none given.
    size_t length = number_in(entries, "length", 0);
    if (length == 0) length = file_bytes(dtype, element_count(shape));
    const size_t size = file->bytes().size();
    if (offset > size || length > size - offset) {
      fail("{} bytes at offset {} lie beyond the file's {}", length, offset, size);
    }
    Tensor tensor = from_bytes(dtype, shape, file->bytes().substr(offset, length), &loading, file);
    file->release_pages();
    return tensor;
  });
}

}  // namespace

std::shared_ptr<TensorProto> parse_tensor(std::string_view bytes, Loading& loading) {
  using Number = field::Tensor;
  auto proto = std::make_shared<TensorProto>();
  if (const auto type = find_field(bytes, Number::Type)) proto->type_number = type->integer();
  if (const auto place = find_field(bytes, Number::Location))
    proto->external = place->integer() == 1;
  const DType dtype = proto->dtype = dtype_numbered(proto->type_number);
  Shape shape;
  std::string_view raw;
  std::vector<float> floats;
  std::vector<double> doubles;
  std::vector<int64_t> integers;
  Entries entries;
  proto->rest = each_field(bytes, [&](const Field& field) {
    const uint32_t number = field.number();
    if (number == Number::Name) {
      proto->name = field.text();
      return Keep::No;
    }
    if (dtype == DType::Undefined) return Keep::Yes;
    switch (number) {
      case Number::Dims: field.append_to(shape); return Keep::Yes;
      case Number::Int32s:
      case Number::Int64s:
      case Number::UInt64s: field.append_to(integers); return Keep::Yes;
      case Number::Raw: raw = field.bytes(); break;
      case Number::Floats: field.append_to(floats); break;
      case Number::Doubles: field.append_to(doubles); break;
      case Number::ExternalData: {
        const auto key = find_field(field.bytes(), field::Entry::Key);
        const auto value = find_field(field.bytes(), field::Entry::Value);
        if (key && value) entries[key->text()] = value->text();
        return Keep::No;
      }
      default: return number == Number::Location && proto->external ? Keep::No : Keep::Yes;
    }
    proto->data_field = number;
    return Keep::No;
  });

  within(fmt::format("tensor \"{}\"", proto->name), [&] {
    if (dtype == DType::Undefined) {
      if (proto->external)
        fail("its element type, number {}, is not supported", proto->type_number);
    } else if (proto->external) {
      proto->data_field = Number::Raw;
      proto->tensor = from_external(dtype, shape, entries, loading);
    } else if (proto->data_field == Number::Raw) {
      proto->tensor = from_bytes(dtype, shape, raw, &loading, loading.file);
    } else if (proto->data_field == 0 && dtype != DType::Float32 && dtype != DType::Float64) {
      proto->tensor = from_integers(dtype, shape, integers);
    } else {
      if (proto->data_field == Number::Floats && dtype == DType::Float32) raw = bytes_of(floats);
      if (proto->data_field == Number::Doubles && dtype == DType::Float64) raw = bytes_of(doubles);
      proto->tensor = from_bytes(dtype, shape, raw);
    }
  });
  if (loading.file && (loading.unreleased += bytes.size()) > 1 << 20) {
    loading.file->release_pages();
    loading.unreleased = 0;
  }
  pack_int4(*proto);
  // The file does not have these as they are held, so they cannot be read from it again.
  if (const auto pageable = Pageable::of(proto->tensor); pageable && proto->packed_shape) {
    loading.allowance -= std::ssize(pageable->memory());
    if (loading.allowance < 0) pageable->move_to_scratch_file();
  }
  return proto;
}

}  // namespace onnxgrad::onnx
