// Runs a decoder one token at a time, with the key-value cache that its file has.
//
// Each new shape costs a compile, so the cache is padded to a multiple of 64 positions where the
// graph allows that. A graph without a cache computes all positions again for each token.
#pragma once

#include "tasks/text/text_model.hpp"

namespace onnxgrad {

class Decoding {
 public:
  explicit Decoding(const TextModel& model);

  /// Starts anew. `source` is for the encoder, if there is one.
  void start(std::vector<int64_t> source);
  /// The logits of the token that follows `ids`. At each call after the first, `ids` has one more.
  std::vector<float> next_logits(const std::vector<int64_t>& ids);

 private:
  /// Where the cache's unused positions lie. An attention mask hides them.
  enum class Padded : uint8_t { Nowhere, Left, Right };
  struct Cache {
    std::string input, output;
    int axis;  // Of the positions.
  };

  Tensors inputs_for(const Model::State& graph, const std::vector<int64_t>& tokens,
                     const std::vector<int64_t>& mask) const;
  std::vector<float> run(Model::State& graph, const Tensors& inputs, int64_t position);
  Tensor padded_cache(const Cache& cache, int64_t capacity) const;

  const TextModel& model_;
  std::optional<Model> twin_;   // Takes the tokens after the first, if the model has no cache.
  Model::State* cached_graph_;  // Runs each token after the first: the twin, or the model.
  std::vector<Cache> caches_;
  Padded padded_ = Padded::Nowhere;

  std::vector<int64_t> source_;
  Tensors kept_;  // The caches' last values, and the encoder's output, by the names of inputs.
  int64_t cached_length_ = 0;  // The positions that the cache holds.
};

}  // namespace onnxgrad
