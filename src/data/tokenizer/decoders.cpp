// The decoders, which undo a tokenizer's marks on a list of tokens, so that they join into text.
#include <charconv>

#include "core/text.hpp"
#include "data/tokenizer/stages.hpp"

namespace onnxgrad::data::tokenizing {
namespace {

/// `from` is not empty.
std::string replaced(std::string_view text, std::string_view from, std::string_view to) {
  std::string result;
  for (size_t at = 0; (at = text.find(from)) != std::string::npos;) {
    result.append(text.substr(0, at)).append(to);
    text.remove_prefix(at + from.size());
  }
  return result.append(text);
}

struct TokenPlace {
  bool is_first, is_last;
  Budget& budget;
};

/// `rewrite(token, place)` returns what one token becomes.
template <class Rewrite>
Decoder for_each_token(Rewrite rewrite) {
  return [rewrite = std::move(rewrite)](const StringList& tokens, Budget& budget) {
    StringList result;
    for (size_t i = 0; i < tokens.size(); ++i)
      result.add(rewrite(tokens[i], TokenPlace{i == 0, i + 1 == tokens.size(), budget}));
    return result;
  };
}

StringList fuse_tokens(const StringList& tokens, Budget&) {
  StringList result;
  result.add(tokens.joined());
  return result;
}

StringList decode_byte_letters(const StringList& tokens, Budget&) {
  std::string bytes;
  for (size_t i = 0; i < tokens.size(); ++i) append_letter_bytes(tokens[i], bytes);
  StringList result;
  result.add(repaired(bytes));
  return result;
}

/// A run of tokens such as <0xE2> becomes its text, or U+FFFD for each byte if it is not UTF-8.
StringList decode_byte_tokens(const StringList& tokens, Budget&) {
  StringList result;
  std::string run;
  const auto flush = [&] {
    if (!is_utf8(run)) {
      for (size_t i = 0; i < run.size(); ++i) result.add(kReplacementCharacter);
    } else if (!run.empty()) {
      result.add(run);
    }
    run.clear();
  };
  for (size_t i = 0; i < tokens.size(); ++i) {
    const std::string_view token = tokens[i];
    uint8_t byte = 0;
    if (token.size() == 6 && token.starts_with("<0x") && token.ends_with('>') &&
        std::from_chars(&token[3], &token[5], byte, 16).ptr == &token[5]) {
      run.push_back(static_cast<char>(byte));
    } else {
      flush();
      result.add(token);
    }
  }
  flush();
  return result;
}

/// With `cleans`, English punctuation and contractions lose the space before them.
Decoder make_word_piece_decoder(const std::string& prefix, bool cleans) {
  static constexpr std::pair<std::string_view, std::string_view> kCleanups[] = {
      {" .", "."},   {" ?", "?"},     {" !", "!"},    {" ,", ","},
      {" ' ", "'"},  {" n't", "n't"}, {" 'm", "'m"},  {" do not", " don't"},
      {" 's", "'s"}, {" 've", "'ve"}, {" 're", "'re"}};
  return for_each_token([prefix = prefix, cleans](std::string_view token, TokenPlace place) {
    std::string text(token);
    if (!place.is_first) text = token.starts_with(prefix) ? text.substr(prefix.size()) : ' ' + text;
    for (const auto& [from, to] : kCleanups) {
      if (cleans && text.find(from) != std::string::npos) text = replaced(text, from, to);
    }
    return text;
  });
}

Decoder make_strip_decoder(Settings settings) {
  return for_each_token([letter = settings["content"].letter(), start = settings["start"].count(),
                         stop = settings["stop"].count()](std::string_view token, TokenPlace) {
    for (int64_t i = 0; i < start && token.starts_with(letter); ++i)
      token.remove_prefix(letter.size());
    for (int64_t i = 0; i < stop && token.ends_with(letter); ++i)
      token.remove_suffix(letter.size());
    return token;
  });
}

Decoder make_decoder(Settings settings) {
  const std::string type = settings["type"].text();
  if (type == "ByteLevel") return decode_byte_letters;
  if (type == "ByteFallback") return decode_byte_tokens;
  if (type == "Fuse") return fuse_tokens;
  if (type == "Strip") return make_strip_decoder(settings);
  if (type == "WordPiece")
    return make_word_piece_decoder(settings["prefix"].text(), settings["cleanup"].flag());
  if (type == "Replace") {
    return for_each_token([replace = make_replace(settings)](auto token, TokenPlace place) {
      return replace({token}, place.budget).text;
    });
  }
  if (type == "Metaspace") {
    return for_each_token([metaspace = Metaspace(settings)](auto token, TokenPlace place) {
      const bool was_prepended = place.is_first && metaspace.prepend != Metaspace::Never;
      return replaced(token, metaspace.marker, was_prepended ? "" : " ");
    });
  }
  if (type == "BPEDecoder") {
    if (settings["suffix"].text().empty()) fail("an empty \"suffix\" is not supported");
    return for_each_token([suffix = settings["suffix"].text()](auto token, TokenPlace place) {
      return replaced(token, suffix, place.is_last ? "" : " ");
    });
  }
  settings.refuse();
}

}  // namespace

std::vector<Decoder> make_decoders(Settings settings) {
  if (!settings) {
    return {for_each_token([](std::string_view token, TokenPlace place) {
      return std::string(place.is_first ? "" : " ").append(token);
    })};
  }
  std::vector<Decoder> all;
  for (const Settings step : settings.steps("decoders")) all.push_back(make_decoder(step));
  return all;
}

}  // namespace onnxgrad::data::tokenizing
