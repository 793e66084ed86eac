// Where a model's files lie, as optimum, onnxruntime-genai and the Hugging Face hub lay them out,
// and what the side files beside the graph say about it.
#pragma once

#include <map>
#include <mutex>

#include "onnx/io/proto.hpp"
#include "onnxgrad/tokenizer.hpp"

namespace onnxgrad {

/// What the side files say of a text model.
struct TextSettings {
  std::optional<int64_t> pad_id, decoder_start_id, forced_first_id;
  std::vector<int64_t> end_ids;
  std::optional<int64_t> positions;  // The most that the model has.
  std::vector<std::string> classes;  // Empty if they are only placeholders, such as LABEL_0.
  std::string problem_type;          // As transformers names it.
  // From the files of sentence-transformers.
  std::string pooling = "mean";
  bool normalizes = true;
  std::optional<int64_t> sentence_length;
  std::string unsupported_module;  // One that changes embeddings, but is not in the graph.
};

class ModelFolder {
 public:
  /// `path` is an .onnx file or a folder.
  explicit ModelFolder(const std::filesystem::path& path);

  /// Reads the graph, or the encoder and the decoder as one. See onnx::read_model.
  onnx::ModelProto read_graph(int64_t allowance) const;
  bool has_tokenizer() const { return has_tokenizer_; }
  /// These two are read at their first use.
  Tokenizer tokenizer() const;
  const TextSettings& settings() const;
  /// The side files that are there, relative to `root`.
  static std::vector<std::filesystem::path> side_files(const std::filesystem::path& root);

  std::filesystem::path root;   // Absolute. It holds the side files.
  bool is_from_folder = false;  // The caller named the folder, and not a file in it.
  /// Relative to `root`: one graph, or an encoder and a decoder.
  std::vector<std::filesystem::path> graphs;
  /// Other graphs with the decoder's weights, such as decoder_with_past_model.onnx.
  std::vector<std::filesystem::path> twins;

  // For twins.hpp, if there are several graphs. The model's mutex guards them.

  /// Each weight's name, by the checksum of the values that it was loaded with.
  std::multimap<uint32_t, std::string> loaded_weights;
  /// The weight from which a tensor of a graph file takes its values, and whether transposed.
  using Sources = std::map<std::string, std::pair<std::string, bool>>;
  std::map<std::filesystem::path, Sources> sources;

 private:
  void find_graphs();

  bool has_tokenizer_ = false;
  std::filesystem::path given_;
  mutable std::mutex mutex_;
  mutable std::optional<Tokenizer> tokenizer_;
  mutable std::optional<TextSettings> settings_;
};

}  // namespace onnxgrad
