// Encoding a model. Weights are converted one at a time as they are written.
#include <protozero/buffer_string.hpp>
#include <protozero/varint.hpp>

#include "core/fail.hpp"
#include "core/files.hpp"
#include "core/narrow.hpp"
#include "core/shape.hpp"
#include "onnx/fields.hpp"
#include "onnx/nibbles.hpp"
#include "onnx/proto.hpp"

namespace onnxgrad::onnx {
namespace {

constexpr size_t kLargestMessage = (size_t{1} << 31) - 1;
constexpr size_t kSmallestExternal = 1024;

using Sink = std::function<void(std::string_view)>;

size_t bytes_of(const TensorProto& proto) {
  return proto.packed_shape ? proto.tensor.bytes() : file_bytes(proto.dtype, proto.tensor.size());
}

void write_elements(const TensorProto& proto, const Sink& sink) {
  Tensor held = unpacked(proto);
  if (is_float8(proto.dtype) && held.dtype() != proto.dtype) {
    // A trained weight may have left the type's range. It saturates, as it does in a step.
    const auto largest = static_cast<float>(largest_finite(proto.dtype));
    held = held.clone();
    for (float& value : std::span(held.data<float>(), held.size()))
      value = std::clamp(value, -largest, largest);
  }
  const Tensor plain = held.dtype() == proto.dtype ? held.contiguous() : held.astype(proto.dtype);
  const int bits = bits_of(proto.dtype);
  if (bits >= 8) return sink({plain.data<char>(), plain.bytes()});
  std::vector<uint8_t> packed(bytes_of(proto) + 1);
  for (size_t i = 0, at = 0, count = plain.size(); i < count; ++i, at += bits) {
    const int code = (plain.data<uint8_t>()[i] & ((1 << bits) - 1)) << at % 8;
    packed[at / 8] |= code & 0xFF;
    packed[at / 8 + 1] |= code >> 8;
  }
  sink({reinterpret_cast<const char*>(packed.data()), bytes_of(proto)});
}

std::string varint(uint64_t value) {
  std::string bytes;
  protozero::add_varint_to_buffer(&bytes, value);
  return bytes;
}

/// Fields in the order of their numbers, as protobuf itself writes them.
class Message {
 public:
  explicit Message(const RawFields& kept = {}) {
    for (const auto& [number, bytes] : kept) add_piece({number, bytes, nullptr, nullptr});
  }

  size_t size() const { return size_; }
  void add_integer(uint32_t number, uint64_t value) {
    add_piece({number, varint(number << 3) + varint(value), nullptr, nullptr});
  }
  void add(uint32_t number, const std::string& text) {
    add_piece({number, header(number, text.size()) + text, nullptr, nullptr});
  }
  void add(uint32_t number, Message inner) {
    size_ += inner.size();
    add_piece({number, header(number, inner.size()), nullptr,
               std::make_unique<Message>(std::move(inner))});
  }
  void add_elements(uint32_t number, const TensorProto& tensor) {
    size_ += bytes_of(tensor);
    add_piece({number, header(number, bytes_of(tensor)), &tensor, nullptr});
  }

  void write(const Sink& sink) {
    std::ranges::stable_sort(pieces_, {}, &Piece::number);
    for (const Piece& piece : pieces_) {
      sink(piece.bytes);
      if (piece.tensor != nullptr) write_elements(*piece.tensor, sink);
      if (piece.inner) piece.inner->write(sink);
    }
  }

 private:
  struct Piece {
    uint32_t number;
    std::string bytes;
    const TensorProto* tensor;
    std::unique_ptr<Message> inner;
  };

  static std::string header(uint32_t number, size_t size) {
    return varint(number << 3 | 2) + varint(size);
  }
  void add_piece(Piece piece) {
    size_ += piece.bytes.size();
    pieces_.push_back(std::move(piece));
  }

  std::vector<Piece> pieces_;
  size_t size_ = 0;
};

class Encoder {
 public:
  /// With an empty `location`, all tensors stay inside.
  Encoder(std::string location, bool all_external)
      : location_(std::move(location)), all_external_(all_external) {}

  Message model(const ModelProto& proto) {
    Message message(proto.rest);
    message.add(field::Model::Graph, graph(proto.graph));
    return message;
  }

  bool has_external() const { return !external_.empty(); }
  void write_external(const Sink& sink) const {
    size_t written = 0;
    for (const auto& [proto, offset] : external_) {
      sink(std::string(offset - written, '\0'));
      write_elements(*proto, sink);
      written = offset + bytes_of(*proto);
    }
  }

 private:
  Message tensor(const TensorProto& proto) {
    using Number = field::Tensor;
    Message message(proto.rest);
    if (!proto.name.empty()) message.add(Number::Name, proto.name);
    if (proto.data_field == 0) return message;
    const size_t bytes = bytes_of(proto);
    if (location_.empty() || !(proto.external || (all_external_ && bytes >= kSmallestExternal))) {
      message.add_elements(proto.data_field, proto);
      return message;
    }
    // Large tensors start on a page, so that readers can map them.
    const size_t alignment = bytes > 1 << 20 ? 1 << 16 : 64;
    const size_t offset = (external_bytes_ + alignment - 1) / alignment * alignment;
    external_.emplace_back(&proto, offset);
    external_bytes_ = offset + bytes;
    for (const auto& [key, value] : {std::pair<std::string, std::string>("location", location_),
                                     {"offset", std::to_string(offset)},
                                     {"length", std::to_string(bytes)}}) {
      Message entry;
      entry.add(field::Entry::Key, key);
      entry.add(field::Entry::Value, value);
      message.add(Number::ExternalData, std::move(entry));
    }
    message.add_integer(Number::Location, 1);
    return message;
  }

  Message node(const NodeProto& proto) {
    Message message(proto.rest);
    for (const std::string& name : proto.inputs) message.add(field::Node::Input, name);
    for (const std::string& name : proto.outputs) message.add(field::Node::Output, name);
    for (const Attribute& attribute : proto.attributes) {
      Message inner(attribute.rest);
      if (attribute.trained) inner.add_elements(field::Attribute::Floats, *attribute.trained);
      if (attribute.tensor) inner.add(field::Attribute::Tensor, tensor(*attribute.tensor));
      if (attribute.graph) inner.add(field::Attribute::Graph, graph(*attribute.graph));
      message.add(field::Node::Attribute, std::move(inner));
    }
    return message;
  }

  Message graph(const GraphProto& proto) {
    Message message(proto.rest);
    for (const NodeProto& each : proto.nodes) message.add(field::Graph::Node, node(each));
    for (const auto& each : proto.initializers)
      message.add(field::Graph::Initializer, tensor(*each));
    return message;
  }

  std::string location_;
  bool all_external_;
  std::vector<std::pair<const TensorProto*, size_t>> external_;
  size_t external_bytes_ = 0;
};

}  // namespace

std::string serialize_model(const ModelProto& model) {
  Message message = Encoder("", false).model(model);
  if (message.size() > kLargestMessage) {
    fail("a model of over 2 GB needs external data, so it can only be saved to a path");
  }
  std::string bytes;
  bytes.reserve(message.size());
  message.write([&](std::string_view piece) { bytes += piece; });
  return bytes;
}

void write_model(const ModelProto& model, const std::filesystem::path& path) {
  const std::string location = path.filename().string() + ".data";
  Encoder encoder(location, Encoder(location, false).model(model).size() > kLargestMessage);
  AtomicFile file(path);
  encoder.model(model).write([&](std::string_view piece) { file.write(piece); });
  if (encoder.has_external()) {
    AtomicFile data(path.parent_path() / location);
    encoder.write_external([&](std::string_view piece) { data.write(piece); });
    file.sync();  // Once one of the two is replaced, nothing may stop the other.
    data.commit();
  }
  file.commit();
}

}  // namespace onnxgrad::onnx
