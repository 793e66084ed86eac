// The models other than BPE, which turn a word into ids: WordPiece, Unigram and WordLevel.
#include "data/tokenizer/stages.hpp"
#include "data/tokenizer/word_cache.hpp"

namespace onnxgrad::data::tokenizing {
namespace {

/// A file may name an unknown token that it lacks, which is an error only for a text that needs it.
auto unknown_id_of(Settings settings, const Vocabulary& vocabulary) {
  const std::string token = settings["unk_token"].text();
  return [token = token, id = vocabulary.find(token)] {
    if (id == kNoId) fail_without_unknown(token);
    return id;
  };
}

WordModel make_word_level(Settings settings, const Vocabulary& vocabulary) {
  return [&vocabulary, unknown = unknown_id_of(settings, vocabulary)](std::string_view word,
                                                                      std::vector<int64_t>& ids) {
    const int32_t id = vocabulary.find(word);
    ids.push_back(id == kNoId ? unknown() : id);
  };
}

/// Greedy longest match from the left. If any part has no match, the whole word is unknown.
WordModel make_word_piece(Settings settings, const Vocabulary& vocabulary) {
  Trie trie(vocabulary);
  const int32_t continuing = trie.node_of(settings["continuing_subword_prefix"].text());
  const int64_t max_letters = settings["max_input_chars_per_word"].count();
  return [=, trie = std::move(trie), unknown = unknown_id_of(settings, vocabulary)](
             std::string_view word, std::vector<int64_t>& ids) {
    if (std::ssize(word) > max_letters &&
        std::ssize(word) - std::count_if(word.begin(), word.end(), is_continuation) > max_letters)
      return ids.push_back(unknown());
    const size_t start = ids.size();
    for (size_t at = 0; at < word.size();) {
      int32_t longest = kNoId;
      const auto take = [&](size_t end, int32_t id) {
        at = end;
        longest = id;
      };
      trie.match(word, at, take, at == 0 ? 0 : continuing);
      if (longest == kNoId) {
        ids.resize(start);
        return ids.push_back(unknown());
      }
      ids.push_back(longest);
    }
  };
}

/// The segmentation with the highest sum of scores, by the Viterbi algorithm (Kudo, 2018).
class Unigram {
 public:
  Unigram(Settings settings, std::vector<double> scores, const Vocabulary& vocabulary)
      : vocabulary_(vocabulary),
        trie_(vocabulary),
        scores_(std::move(scores)),
        has_byte_fallback_(settings["byte_fallback"].flag(false)) {
    if (scores_.empty()) fail("\"vocab\" must be a list of tokens with their scores");
    if (settings["unk_id"]) unknown_id_ = settings["unk_id"].count(vocabulary.size() - 1);
    unknown_score_ = *std::min_element(scores_.begin(), scores_.end()) - 10;
  }

  void operator()(std::string_view word, std::vector<int64_t>& ids) const {
    cache_.append(word, ids, [&] { encode(word, ids); });
  }

 private:
  /// The last token of the best path to a byte offset.
  struct Step {
    double score = 0;
    int32_t id = kNoId;
    uint32_t size = 0;
  };

  std::vector<Step> best_steps(std::string_view word) const {
    std::vector<Step> best(word.size() + 1);
    for (size_t at = 0, next = 0; at < word.size(); at = next) {
      next = at + letter_at(word, at).size;
      const auto offer = [&](size_t end, int32_t id, double score) {
        score += best[at].score;
        if (best[end].size > 0 && !(score > best[end].score)) return;
        if (id == kNoId) fail("the text needs an unknown token, but the model has no \"unk_id\"");
        best[end] = {score, id, static_cast<uint32_t>(end - at)};
      };
      bool is_known = false;
      trie_.match(word, at, [&](size_t end, int32_t id) {
        offer(end, id, scores_[id]);
        is_known |= end == next;
      });
      if (!is_known) offer(next, unknown_id_, unknown_score_);
    }
    return best;
  }

  void encode(std::string_view word, std::vector<int64_t>& ids) const {
    const std::vector<Step> best = best_steps(word);
    const auto start = std::ssize(ids);
    for (size_t end = word.size(), begin = end; end > 0; end = begin) {
      begin = end - best[end].size;
      if (best[end].id != unknown_id_) {
        ids.push_back(best[end].id);
        continue;
      }
      // A run of unknown characters is one token, or its bytes.
      while (begin > 0 && best[begin].id == unknown_id_) begin -= best[begin].size;
      const std::string_view run = word.substr(begin, end - begin);
      const int32_t id = vocabulary_.find(run);
      if (id == kNoId && has_byte_fallback_ && vocabulary_.append_bytes(run, ids)) {
        std::reverse(ids.end() - std::ssize(run), ids.end());
      } else {
        ids.push_back(id == kNoId ? unknown_id_ : id);
      }
    }
    std::reverse(ids.begin() + start, ids.end());
  }

  const Vocabulary& vocabulary_;
  Trie trie_;
  std::vector<double> scores_;
  bool has_byte_fallback_;
  int32_t unknown_id_ = kNoId;
  double unknown_score_ = 0;
  WordCache cache_;
};

/// Older files name no type, so their members tell it.
std::string_view implied_type(Settings settings) {
  if (settings["merges"]) return "BPE";
  if (settings["vocab"].is_list()) return "Unigram";
  return settings["max_input_chars_per_word"] ? "WordPiece" : "WordLevel";
}

}  // namespace

void fail_without_unknown(std::string_view unknown_token) {
  fail("the text needs the unknown token \"{}\", which is not in the vocabulary", unknown_token);
}

WordModel make_model(Settings settings, const TokenizerFile& file, const Vocabulary& vocabulary) {
  const std::string type = settings["type"].text(implied_type(settings));
  if (type == "Unigram") return Unigram(settings, file.scores, vocabulary);
  if (type != "BPE" && type != "WordPiece" && type != "WordLevel") settings.refuse();
  settings["vocab"].expect_object();
  if (type == "WordPiece") return make_word_piece(settings, vocabulary);
  if (type == "WordLevel") return make_word_level(settings, vocabulary);
  if (!settings["merges"].is_list()) fail("\"merges\" must be a list");
  return make_bpe(settings, file.merges, vocabulary);
}

}  // namespace onnxgrad::data::tokenizing
