// Writes a ModelProto in protobuf wire format, with external data if needed, and replaces files
// atomically. Weights are converted to their file type one at a time as they are streamed out.
#include <protozero/buffer_string.hpp>
#include <protozero/varint.hpp>

#include "core/fail.hpp"
#include "core/narrow.hpp"
#include "core/platform/files.hpp"
#include "core/shape.hpp"
#include "onnx/io/fields.hpp"
#include "onnx/io/int4_packing.hpp"
#include "onnx/io/proto.hpp"

namespace onnxgrad::onnx {
namespace {

constexpr size_t kLargestMessage = (size_t{1} << 31) - 1;
constexpr size_t kSmallestExternal = 1024;

using Sink = std::function<void(std::string_view)>;

size_t bytes_of(const TensorProto& proto) {
  return proto.packed_shape ? proto.tensor.bytes() : file_bytes(proto.dtype, proto.tensor.size());
}

/// Emits the elements in row-major order and in the file's type, bit-packing types of under 8 bits.
void write_elements(const TensorProto& proto, const Sink& sink) {
  const Tensor held = unpacked(proto);
  const Tensor plain =
      held.dtype() == proto.dtype ? held.contiguous() : saturated(held, proto.dtype);
  const int bits = bits_of(proto.dtype);
  if (bits >= 8) return sink({plain.data<char>(), plain.bytes()});
  std::vector<uint8_t> packed(bytes_of(proto) + 1);
  const auto* const codes = plain.data<uint8_t>();
  for (size_t i = 0, at = 0, count = plain.size(); i < count; ++i, at += bits) {
    const int code = (codes[i] & ((1 << bits) - 1)) << at % 8;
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

/// A protobuf message that knows its encoded size up front and reads tensor elements only while
/// writing. Fields are written in order of their numbers, as protobuf itself does.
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
  /// `location` names the external data file. If it is empty, all tensors are stored inline.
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
    // Large tensors are aligned to 64 KiB, so that readers can memory-map them.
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

namespace fs = std::filesystem;

bool is_the_input(const ModelProto& model, const fs::path& path) {
  return !model.files.empty() && is_same_file(model.files[0], path);
}

/// A link to the input, as in the Hugging Face cache, is never written through.
AtomicFile::Link link_rule(const ModelProto& model, const fs::path& path) {
  return is_the_input(model, path) ? AtomicFile::Link::Itself : AtomicFile::Link::ItsTarget;
}

/// The path for external data: the first of "NAME.data", "NAME.1.data" and so on that is free, or
/// that is used only by the model being replaced.
fs::path data_path_for(const ModelProto& model, const fs::path& path) {
  std::error_code ignored;
  const std::optional<MappedFile> old =
      is_regular_file(path, ignored) ? std::optional<MappedFile>(path) : std::nullopt;
  const bool replaces_input = is_the_input(model, path) && !is_symlink(path, ignored) &&
                              hard_link_count(path, ignored) == 1;
  for (int number = 0;; ++number) {
    const std::string name =
        path.filename().string() + (number == 0 ? "" : fmt::format(".{}", number)) + ".data";
    fs::path candidate = path.parent_path() / name;
    if (!exists(symlink_status(candidate, ignored))) return candidate;
    const bool is_input = std::ranges::any_of(
        model.files, [&](const fs::path& file) { return is_same_file(file, candidate); });
    if (old && old->bytes().find(name) != std::string_view::npos && (replaces_input || !is_input))
      return candidate;
  }
}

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

void refuse_overwriting_model(const ModelProto& model, const fs::path& path, const char* what) {
  for (const fs::path& file : model.files) {
    if (is_same_file(file, path))
      fail("{}: {} would replace the model{}", path.string(), what,
           &file == model.files.data() ? "" : "'s external data");
  }
}

void check_model_path(const ModelProto& model, const fs::path& path) {
  if (!is_the_input(model, path)) refuse_overwriting_model(model, path, "the output");
  const AtomicFile trial(path, link_rule(model, path));
}

void write_model(const ModelProto& model, const fs::path& path, const std::string& data_name) {
  if (data_name.empty()) check_model_path(model, path);
  const AtomicFile::Link link =
      data_name.empty() ? link_rule(model, path) : AtomicFile::Link::Itself;
  Encoder plan("data", false);
  const bool all_external = plan.model(model).size() > kLargestMessage - (size_t{16} << 20);
  const auto write_graph = [&](AtomicFile& file, const fs::path& data) {
    Encoder encoder(data.filename().string(), all_external);
    encoder.model(model).write([&](std::string_view piece) { file.write(piece); });
    file.sync();
    return encoder;
  };
  AtomicFile file(path, link);
  if (!all_external && !plan.has_external()) {
    write_graph(file, "");
    return file.commit();
  }
  const fs::path target = data_name.empty() ? data_path_for(model, path)
                                            : path.parent_path() / data_name,
                 spare = free_name_like(target);
  AtomicFile data(spare);
  write_graph(file, target).write_external([&](std::string_view piece) { data.write(piece); });
  if (spare == target) {
    data.commit();
    return file.commit();
  }
  // Two files cannot be replaced in one atomic operation. So commit the new data under a spare
  // name, and a temporary model that refers to it. Then hard-link the data to its usual name, and
  // commit the final model.
  AtomicFile stand_in(path, link);
  write_graph(stand_in, spare);
  data.commit();
  stand_in.commit();
  std::error_code error;
  fs::remove(target, error);
  fs::create_hard_link(spare, target, error);
  if (error) return;  // On a file system without links, the spare name stays.
  file.commit();
  fs::remove(spare, error);
}

}  // namespace onnxgrad::onnx
