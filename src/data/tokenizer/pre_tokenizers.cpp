// The pre-tokenizers, which split normalized text into the words that a model encodes one by one.
// Each is a way to find delimiters with a behavior for them, or a rewriting of the piece.
#include "data/tokenizer/pattern.hpp"
#include "data/tokenizer/stages.hpp"

namespace onnxgrad::data::tokenizing {
namespace {

/// What becomes of a delimiter.
enum class Behavior { Removed, Isolated, MergedWithPrevious, MergedWithNext, Contiguous };

Behavior behavior_of(Settings settings) {
  return static_cast<Behavior>(settings["behavior"].choice(
      {"Removed", "Isolated", "MergedWithPrevious", "MergedWithNext", "Contiguous"}, "Isolated"));
}

/// Takes the matches in a piece from left to right, and hands on the parts that they make.
class Splitter {
 public:
  Splitter(Piece piece, Behavior behavior, bool is_inverted, const Downstream& next)
      : piece_(piece), behavior_(behavior), is_inverted_(is_inverted), next_(next) {}

  void operator()(size_t begin, size_t end) {
    if (begin > end_) extend(begin, is_inverted_);
    extend(end, !is_inverted_);
  }
  void finish() {
    if (end_ < piece_.text.size()) extend(piece_.text.size(), is_inverted_);
    flush();
  }

 private:
  void extend(size_t end, bool is_delimiter) {
    const bool joins =
        (behavior_ == Behavior::Contiguous && is_delimiter == was_delimiter_) ||
        (behavior_ == Behavior::MergedWithPrevious && is_delimiter && !was_delimiter_) ||
        (behavior_ == Behavior::MergedWithNext && !is_delimiter && was_delimiter_);
    if (!joins) flush();
    end_ = end;
    was_delimiter_ = is_delimiter;
  }
  void flush() {
    if (behavior_ != Behavior::Removed || !was_delimiter_) next_(piece_.part(begin_, end_));
    begin_ = end_;
  }

  Piece piece_;
  Behavior behavior_;
  bool is_inverted_;
  const Downstream& next_;
  size_t begin_ = 0, end_ = 0;  // The part that is still open.
  bool was_delimiter_ = false;
};

PreTokenizer split_at(Pattern pattern, Behavior behavior, bool is_inverted = false) {
  return [=, pattern = std::move(pattern)](Piece piece, const Downstream& next) {
    Splitter splitter(piece, behavior, is_inverted, next);
    pattern.find_all(piece.text, next.budget, std::ref(splitter));
    splitter.finish();
  };
}

PreTokenizer split_at(Trait trait, Behavior behavior) {
  return [=](Piece piece, const Downstream& next) {
    Splitter splitter(piece, behavior, false, next);
    for_each_letter(piece.text, [&](int32_t code, std::string_view bytes) {
      const size_t at = bytes.data() - piece.text.data();
      if (has(code, trait)) splitter(at, at + bytes.size());
    });
    splitter.finish();
  };
}

template <class Rewrite>
void pass_rewritten(Piece piece, const Downstream& next, const Rewrite& rewrite) {
  const Text result = rewritten(piece, rewrite);
  next.budget.spend_bytes(result.text.size());
  next(result.piece());
}

/// Writes spaces as `marker`, and puts one in front if there is none and the scheme asks for it.
PreTokenizer mark_spaces(const std::string& marker, Metaspace::Scheme scheme) {
  return [marker = marker, scheme](Piece piece, const Downstream& next) {
    const bool is_wanted =
        scheme == Metaspace::Always || (scheme == Metaspace::First && piece.head > 0);
    pass_rewritten(piece, next, [&](std::string_view text, std::string& out) {
      if (is_wanted && !text.starts_with(' ') && !text.starts_with(marker)) out += marker;
      for (const char byte : text) {
        if (byte == ' ') {
          out += marker;
        } else {
          out += byte;
        }
      }
    });
  };
}

void add_byte_level(Settings settings, std::vector<PreTokenizer>& all) {
  // GPT-2's rule: English contractions, and runs of one class with the space before them.
  constexpr const char* kWords =
      R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
  if (settings["add_prefix_space"].flag()) all.push_back(mark_spaces(" ", Metaspace::Always));
  if (settings["use_regex"].flag(true))
    all.push_back(split_at(Pattern(kWords, true), Behavior::Isolated));
  all.emplace_back([](Piece piece, const Downstream& next) {
    pass_rewritten(piece, next, append_byte_letters);
  });
}

void add_pre_tokenizer(Settings settings, std::vector<PreTokenizer>& all) {
  const std::string type = settings["type"].text();
  if (type == "ByteLevel") {
    add_byte_level(settings, all);
  } else if (type == "Metaspace") {
    const Metaspace metaspace(settings);
    all.push_back(mark_spaces(metaspace.marker, metaspace.prepend));
    if (settings["split"].flag(true))
      all.push_back(split_at(Pattern(metaspace.marker, false), Behavior::MergedWithNext));
  } else if (type == "WhitespaceSplit" || type == "Whitespace" || type == "BertPreTokenizer") {
    all.push_back(split_at(kSpace, Behavior::Removed));
    if (type == "Whitespace") all.push_back(split_at(kWord, Behavior::Contiguous));
    if (type == "BertPreTokenizer") all.push_back(split_at(kPunctuation, Behavior::Isolated));
  } else if (type == "Split") {
    const Pattern pattern(settings["pattern"]);
    all.push_back(split_at(pattern, behavior_of(settings), settings["invert"].flag(false)));
  } else if (type == "CharDelimiterSplit") {
    all.push_back(split_at(Pattern(settings["delimiter"].letter(), false), Behavior::Removed));
  } else if (type == "Punctuation") {
    all.push_back(split_at(kPunctuation, behavior_of(settings)));
  } else if (type == "Digits") {
    const bool is_each = settings["individual_digits"].flag();
    all.push_back(split_at(kNumber, is_each ? Behavior::Isolated : Behavior::Contiguous));
  } else {
    settings.refuse();
  }
}

}  // namespace

Metaspace::Metaspace(Settings settings)
    : marker(settings["replacement"].letter()),
      prepend(static_cast<Scheme>(settings["prepend_scheme"].choice(
          {"always", "first", "never"},
          settings["add_prefix_space"].flag(true) ? "always" : "never"))) {}

std::vector<PreTokenizer> make_pre_tokenizers(Settings settings) {
  std::vector<PreTokenizer> all;
  for (const Settings step : settings.steps("pretokenizers")) add_pre_tokenizer(step, all);
  return all;
}

}  // namespace onnxgrad::data::tokenizing
