// The kinds of stage in a tokenizer, and the functions that make each from its part of the file.
// A "Sequence" in the file becomes a flat list of stages.
#pragma once

#include <functional>
#include <span>

#include "data/tokenizer/budget.hpp"
#include "data/tokenizer/tokenizer_file.hpp"
#include "data/tokenizer/unicode.hpp"
#include "data/tokenizer/vocabulary.hpp"

namespace onnxgrad::data::tokenizing {

/// Some valid UTF-8 on its way through the stages.
struct Piece {
  std::string_view text;
  /// How many of its first bytes stem from the first character of the whole input. That is all
  /// that ids need of offsets: Metaspace's scheme "first" marks only a piece that starts there.
  size_t head = 0;

  Piece part(size_t begin, size_t end) const {
    return {text.substr(begin, end - begin), std::clamp(head, begin, end) - begin};
  }
};

/// A piece that owns its bytes.
struct Text {
  std::string text;
  size_t head = 0;

  Piece piece() const { return {text, head}; }
};

/// Applies `rewrite(text, out)`, which appends to `out`, and finds where the head ends after it.
template <class Rewrite>
Text rewritten(Piece piece, const Rewrite& rewrite) {
  Text result;
  if (piece.head > 0) rewrite(piece.text.substr(0, piece.head), result.text);
  result.head = result.text.size();
  result.text.clear();
  rewrite(piece.text, result.text);
  return result;
}

using Normalizer = std::function<Text(Piece, Budget&)>;
std::vector<Normalizer> make_normalizers(Settings settings);
Normalizer make_precompiled(std::string_view base64);
Normalizer make_replace(Settings settings);
Text normalize(std::span<const Normalizer> normalizers, Piece piece, Budget& budget);

/// Appends the ids of one word, which is not empty.
using WordModel = std::function<void(std::string_view, std::vector<int64_t>&)>;
/// The result refers to `vocabulary`.
WordModel make_model(Settings settings, const TokenizerFile& file, const Vocabulary& vocabulary);
WordModel make_bpe(Settings settings, const StringList& merges, const Vocabulary& vocabulary);
[[noreturn]] void fail_without_unknown(std::string_view unknown_token);

struct Downstream;
/// Splits a piece, and hands on each part as it is found.
using PreTokenizer = std::function<void(Piece, const Downstream&)>;
std::vector<PreTokenizer> make_pre_tokenizers(Settings settings);

/// The remaining pre-tokenizers, and then the model.
struct Downstream {
  std::span<const PreTokenizer> stages;
  const WordModel& model;
  Budget& budget;
  std::vector<int64_t>& ids;

  void operator()(Piece piece) const {
    if (piece.text.empty()) return;
    if (stages.empty()) return model(piece.text, ids);
    stages.front()(piece, {stages.subspan(1), model, budget, ids});
  }
};

/// The settings that the Metaspace pre-tokenizer and decoder share.
struct Metaspace {
  explicit Metaspace(Settings settings);

  std::string marker;  // Stands for a space.
  enum Scheme { Always, First, Never } prepend;
};

/// Rewrites a list of tokens. The text is the last decoder's list, joined.
using Decoder = std::function<StringList(const StringList&, Budget&)>;
std::vector<Decoder> make_decoders(Settings settings);

}  // namespace onnxgrad::data::tokenizing
