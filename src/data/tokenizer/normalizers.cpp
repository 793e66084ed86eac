// The normalizers, which rewrite the text between added tokens before it is split into words.
#include "data/tokenizer/pattern.hpp"
#include "data/tokenizer/stages.hpp"

namespace onnxgrad::data::tokenizing {
namespace {

template <class Rewrite>
Normalizer rewriting(Rewrite rewrite) {
  return [rewrite](Piece piece, Budget&) { return rewritten(piece, rewrite); };
}

/// `rewrite(code, bytes, out)` appends what one character becomes.
template <class Rewrite>
Normalizer rewriting_letters(Rewrite rewrite) {
  return rewriting([rewrite](std::string_view text, std::string& out) {
    out.reserve(text.size());
    for_each_letter(text, [&](int32_t code, std::string_view bytes) { rewrite(code, bytes, out); });
  });
}

Normalizer to_normal_form(NormalForm form) {
  return rewriting(
      [form](std::string_view text, std::string& out) { append_normal_form(text, form, out); });
}

Normalizer dropping(Trait trait) {
  return rewriting_letters([trait](int32_t code, std::string_view, std::string& out) {
    if (!has(code, trait)) append_letter(code, out);
  });
}

/// The blocks of CJK ideographs that BERT's normalizer lists.
bool is_chinese(int32_t code) {
  const auto is_in = [&](int32_t first, int32_t last) { return code >= first && code <= last; };
  return code >= 0x3400 &&
         (is_in(0x3400, 0x4DBF) || is_in(0x4E00, 0x9FFF) || is_in(0xF900, 0xFAFF) ||
          is_in(0x20000, 0x2A6DF) || is_in(0x2A700, 0x2B81F) || is_in(0x2B920, 0x2CEAF) ||
          is_in(0x2F800, 0x2FA1F));
}

void add_bert_normalizers(Settings settings, std::vector<Normalizer>& all) {
  const bool cleans = settings["clean_text"].flag(), lowers = settings["lowercase"].flag();
  const bool pads = settings["handle_chinese_chars"].flag();
  all.push_back(rewriting_letters([=](int32_t code, std::string_view bytes, std::string& out) {
    if (code >= ' ' && code < 0x7F) return out.push_back(bytes[0]);
    const bool is_layout = code == '\t' || code == '\n' || code == '\r';
    if (cleans && !is_layout && (code == 0xFFFD || has(code, kControl))) return;
    if (pads && is_chinese(code)) {
      out.append(1, ' ').append(bytes).push_back(' ');
    } else {
      out += cleans && has(code, kSpace) ? " " : bytes;
    }
  }));
  if (settings["strip_accents"].flag(lowers)) {
    all.push_back(to_normal_form({.is_composed = false, .is_compatible = false}));
    all.push_back(dropping(kNonspacing));
  }
  if (lowers) all.push_back(rewriting(append_lowercase));
}

/// SentencePiece's rules for machine translation: odd spaces become plain, and controls go.
void clean_for_nmt(int32_t code, std::string_view bytes, std::string& out) {
  constexpr std::u32string_view kSpaces =
      U"\t\n\f\r\u1680\u200B\u200C\u200D\u200E\u200F\u2028\u2029\u2581\uFEFF\uFFFD";
  const bool is_control = (code > 0 && code < ' ') || code == 0x7F || code == 0x8F || code == 0x9F;
  if (kSpaces.find(code) != std::string::npos) {
    out += ' ';
  } else if (!is_control) {
    out += bytes;
  }
}

Normalizer make_strip(bool left, bool right) {
  return [=](Piece piece, Budget&) {
    const size_t begin = left ? skip_spaces(piece.text, 0) : 0, end = piece.text.size();
    piece = piece.part(begin, right ? skip_spaces_back(piece.text, end, begin) : end);
    return Text{std::string(piece.text), piece.head};
  };
}

Normalizer make_normalizer(Settings settings, const std::string& type) {
  if (type == "NFC" || type == "NFD" || type == "NFKC" || type == "NFKD")
    return to_normal_form({.is_composed = type.back() == 'C', .is_compatible = type[2] == 'K'});
  if (type == "Lowercase") return rewriting(append_lowercase);
  if (type == "StripAccents") return dropping(kMark);
  if (type == "Nmt") return rewriting_letters(clean_for_nmt);
  if (type == "ByteLevel") return rewriting(append_byte_letters);
  if (type == "Replace") return make_replace(settings);
  if (type == "Precompiled") return make_precompiled(settings["precompiled_charsmap"].text());
  if (type == "Strip")
    return make_strip(settings["strip_left"].flag(), settings["strip_right"].flag());
  if (type == "Prepend") {
    return rewriting(
        [prefix = settings["prepend"].text()](std::string_view text, std::string& out) {
          if (!text.empty()) out.append(prefix).append(text);
        });
  }
  settings.refuse();
}

}  // namespace

Normalizer make_replace(Settings settings) {
  return [pattern = Pattern(settings["pattern"]), content = settings["content"].text()](
             Piece piece, Budget& budget) {
    Text result;
    size_t done = 0;
    const auto keep_until = [&](size_t end) {
      const Piece kept = piece.part(done, end);
      if (kept.head > 0) result.head = result.text.size() + kept.head;
      result.text += kept.text;
    };
    const auto replace = [&](size_t begin, size_t end) {
      keep_until(begin);
      budget.spend_bytes(content.size());
      result.text += content;
      // The content takes the offset of the last character that it replaces.
      if (piece.head > 0 && end <= piece.head) result.head = result.text.size();
      done = end;
    };
    pattern.find_all(piece.text, budget, std::cref(replace));
    keep_until(piece.text.size());
    return result;
  };
}

std::vector<Normalizer> make_normalizers(Settings settings) {
  std::vector<Normalizer> all;
  for (const Settings step : settings.steps("normalizers")) {
    if (const std::string type = step["type"].text(); type == "BertNormalizer") {
      add_bert_normalizers(step, all);
    } else {
      all.push_back(make_normalizer(step, type));
    }
  }
  return all;
}

Text normalize(std::span<const Normalizer> normalizers, Piece piece, Budget& budget) {
  if (normalizers.empty()) return {std::string(piece.text), piece.head};
  Text result;
  for (const Normalizer& normalizer : normalizers) {
    result = normalizer(piece, budget);
    budget.spend_bytes(result.text.size());
    // Composition can change the size of the head's last character.
    result.head = std::min(result.head, result.text.size());
    while (is_continuation(result.text[result.head])) ++result.head;
    piece = result.piece();
  }
  return result;
}

}  // namespace onnxgrad::data::tokenizing
