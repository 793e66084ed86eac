// Reading and writing safetensors files.
#include "data/arrays/safetensors.hpp"

#include <algorithm>
#include <cstring>
#include <nlohmann/json.hpp>

#include "core/device_copy.hpp"
#include "core/fail.hpp"
#include "core/file_kinds.hpp"
#include "core/platform/files.hpp"
#include "core/shape.hpp"

namespace onnxgrad::data {
namespace {

using Json = nlohmann::json;

constexpr uint64_t kLongestHeader = 100'000'000;  // As in the format's own reader.
constexpr int kDeepestHeader = 16;
constexpr std::array<std::pair<DType, std::string_view>, 15> kTypes{
    {{DType::Float32, "F32"},
     {DType::Float64, "F64"},
     {DType::Float16, "F16"},
     {DType::BFloat16, "BF16"},
     {DType::Int64, "I64"},
     {DType::Int32, "I32"},
     {DType::Int16, "I16"},
     {DType::Int8, "I8"},
     {DType::UInt64, "U64"},
     {DType::UInt32, "U32"},
     {DType::UInt16, "U16"},
     {DType::UInt8, "U8"},
     {DType::Bool, "BOOL"},
     {DType::Float8E4M3FN, "F8_E4M3"},
     {DType::Float8E5M2, "F8_E5M2"}}};

std::vector<int64_t> counts_in(const Json& list) {
  if (!list.is_array() || !std::all_of(list.begin(), list.end(), [](const Json& each) {
        return each.is_number_unsigned() && each.get<int64_t>() >= 0;
      }))
    fail("its shape and offsets must be lists of whole numbers");
  return list.get<std::vector<int64_t>>();
}

/// Limits the nesting depth. The JSON parser's own way, a callback, takes time quadratic in the
/// number of an object's keys.
void check_depth(std::string_view json) {
  int depth = 0;
  bool in_string = false;
  for (size_t at = 0; at < json.size(); ++at) {
    if (json[at] == '\\') {
      ++at;
    } else if (json[at] == '"') {
      in_string = !in_string;
    } else if (!in_string) {
      depth += json[at] == '[' || json[at] == '{' ? 1 : json[at] == ']' || json[at] == '}' ? -1 : 0;
      if (depth > kDeepestHeader) fail("its header is nested more than {} deep", kDeepestHeader);
    }
  }
}

/// Undefined if its type is not supported.
Tensor tensor_in(const Json& entry, std::string_view elements,
                 const std::shared_ptr<const void>& owner) {
  const auto name = entry.at("dtype").get<std::string>();
  const auto* const type = std::ranges::find(kTypes, name, &decltype(kTypes)::value_type::second);
  if (type == kTypes.end()) return {};
  const Shape shape = counts_in(entry.at("shape"));
  const std::vector<int64_t> ends = counts_in(entry.at("data_offsets"));
  check_shape(shape);
  const auto size = static_cast<int64_t>(size_of(type->first));
  if (ends.size() != 2 || ends[1] - ends[0] != element_count(shape) * size)
    fail("its offsets, {}, do not fit {} {}", ends, type->first, shape);
  if (ends[1] > std::ssize(elements))
    fail("the file ends before it does, so it has been cut short");
  return {type->first, shape, row_major(shape), elements.data() + ends[0], owner};
}

struct Layout {
  std::string header;
  std::vector<const Tensors::value_type*> order;
};

Layout lay_out(const Safetensors& contents) {
  // Writing the largest element types first keeps each tensor aligned, without padding.
  std::vector<const Tensors::value_type*> order;
  for (const size_t size : {8, 4, 2, 1}) {
    for (const auto& entry : contents.tensors) {
      if (size_of(entry.second.dtype()) == size) order.push_back(&entry);
    }
  }
  Json header{{"__metadata__", contents.metadata}};
  size_t offset = 0;
  for (const auto* entry : order) {
    const Tensor& tensor = entry->second;
    const auto* const type =
        std::ranges::find(kTypes, tensor.dtype(), &decltype(kTypes)::value_type::first);
    if (type == kTypes.end())
      fail("\"{}\" is {}, which the format lacks", entry->first, tensor.dtype());
    header[entry->first] = {{"dtype", type->second},
                            {"shape", tensor.shape()},
                            {"data_offsets", {offset, offset + tensor.bytes()}}};
    offset += tensor.bytes();
  }
  std::string text;
  try {
    text = header.dump();
  } catch (const Json::exception&) {
    fail("the name of a tensor is not UTF-8, which the format needs");
  }
  text.resize(round_up(std::ssize(text), 8), ' ');
  return {text, order};
}

void write_out(const Layout& layout, const std::function<void(std::string_view)>& sink) {
  const uint64_t length = layout.header.size();
  sink({reinterpret_cast<const char*>(&length), sizeof(length)});
  sink(layout.header);
  for (const auto* entry : layout.order) {
    const Tensor tensor = entry->second.contiguous();
    sink({tensor.data<char>(), tensor.bytes()});
  }
}

}  // namespace

Safetensors parse_safetensors(std::string_view bytes, const std::shared_ptr<const void>& owner,
                              const std::vector<std::string>& needed) try {
  refuse_other_kinds(bytes, kSafetensorsFile);
  uint64_t length = 0;
  if (bytes.size() > sizeof(length)) std::memcpy(&length, bytes.data(), sizeof(length));
  if (length == 0 || length > kLongestHeader || bytes[sizeof(length)] != '{')
    fail("it is not a safetensors file");
  if (length > bytes.size() - sizeof(length))
    fail("the file ends within its header, so it has been cut short");
  check_depth(bytes.substr(sizeof(length), length));
  const Json header = Json::parse(bytes.substr(sizeof(length), length));
  Safetensors contents;
  for (const auto& item : header.items()) {
    if (item.key() != "__metadata__") {
      within(fmt::format("\"{}\"", item.key()), [&] {
        const Tensor tensor = tensor_in(item.value(), bytes.substr(sizeof(length) + length), owner);
        if (tensor.defined()) {
          contents.tensors[item.key()] = tensor;
        } else if (contains(needed, item.key())) {
          fail("its type, {}, is not supported", item.value().at("dtype").get<std::string>());
        }
      });
    } else if (!item.value().is_null()) {
      item.value().get_to(contents.metadata);
    }
  }
  return contents;
} catch (const Json::exception&) {
  fail("its header is damaged");
}

Safetensors read_safetensors(const std::filesystem::path& path,
                             const std::vector<std::string>& needed) {
  return within(path.string(), [&] {
    const auto file = std::make_shared<const MappedFile>(path);
    return aligned(parse_safetensors(file->bytes(), file, needed));
  });
}

Safetensors aligned(Safetensors contents) {
  for (auto& [name, tensor] : contents.tensors) {
    if (reinterpret_cast<uintptr_t>(DeviceCopy::identity_of(tensor)) % size_of(tensor.dtype()) != 0)
      tensor = tensor.clone();
  }
  return contents;
}

void write_safetensors(const std::filesystem::path& path, const Safetensors& contents) {
  const Layout layout = within(path.string(), [&] { return lay_out(contents); });
  AtomicFile file(path);
  file.remove_abandoned();
  write_out(layout, [&](std::string_view bytes) { file.write(bytes); });
  file.commit();
}

std::string safetensors_bytes(const Safetensors& contents) {
  std::string whole;
  write_out(lay_out(contents), [&](std::string_view bytes) { whole += bytes; });
  return whole;
}

}  // namespace onnxgrad::data
