// Padding is on the right, where a causal model never sees it.
#include "data/text/token_samples.hpp"

#include <algorithm>
#include <numeric>

#include "core/checksum.hpp"
#include "core/fail.hpp"
#include "core/shape.hpp"
#include "data/arrays/arrays.hpp"

namespace onnxgrad::data {
namespace {

using Ids = std::vector<int64_t>;

/// At most `count` lengths, in rising order, such that padding each of `lengths` to the next of
/// them adds the fewest tokens. It is dynamic programming over at most 256 candidates.
Ids choose_buckets(const Ids& lengths, int64_t count) {
  const int64_t longest = std::ranges::max(lengths),
                step = ceil_div(std::max<int64_t>(longest, 1), 256);
  const int64_t candidates = ceil_div(longest, step);
  Ids fitting(candidates + 1);  // How many samples fit each candidate.
  for (const int64_t length : lengths) ++fitting[ceil_div(length, step)];
  std::partial_sum(fitting.begin(), fitting.end(), fitting.begin());
  // For each candidate: the fewest tokens, and the buckets, for the samples that fit it.
  std::vector<std::pair<int64_t, Ids>> best;
  for (int64_t i = 0; i <= candidates; ++i) best.push_back({fitting[i] * i, {i}});
  for (int64_t round = 1; round < count; ++round) {
    for (int64_t i = candidates; i > 0; --i) {
      for (int64_t below = 1; below < i; ++below) {
        const int64_t tokens = best[below].first + (fitting[i] - fitting[below]) * i;
        if (tokens >= best[i].first) continue;
        best[i] = {tokens, best[below].second};
        best[i].second.push_back(i);
      }
    }
  }
  Ids buckets = best.back().second;
  for (int64_t& length : buckets) length = std::min(length * step, longest);
  return buckets;
}

class TokenBatches {
 public:
  TokenBatches(std::vector<TokenSample> all, Tensor labels, const Padding& padding,
               const Wanted& wanted)
      : all_(std::move(all)),
        labels_(std::move(labels)),
        pad_id_(padding.id),
        keys_(wanted.keys()),
        label_keys_(wanted.labels) {
    for (const TokenSample& sample : all_) {
      size_t longest = 0;
      for (const Encoding& text : sample.texts) longest = std::max(longest, text.ids.size());
      lengths_.push_back(static_cast<int64_t>(longest));
      decoder_lengths_.push_back(std::ssize(sample.decoder_ids));
    }
    // A bucket must save more time than its compile costs. With a decoder, their numbers multiply.
    const int64_t count =
        std::clamp<int64_t>(std::ssize(all_) / 32, 1, all_[0].decoder_ids.empty() ? 8 : 3);
    for (Ids* lengths : {&lengths_, &decoder_lengths_}) {
      const Ids buckets = padding.fixed_length && lengths == &lengths_
                              ? Ids{*padding.fixed_length}
                              : choose_buckets(*lengths, count);
      for (int64_t& length : *lengths) length = *std::ranges::lower_bound(buckets, length);
    }
  }

  std::pair<int64_t, int64_t> bucket_of(int64_t row) const {
    return {lengths_[row], decoder_lengths_[row]};
  }

  Tensors gather(std::span<const int64_t> rows) const {
    int64_t length = 0, decoder_length = 0;
    for (const int64_t row : rows) {
      length = std::max(length, lengths_[row]);
      decoder_length = std::max(decoder_length, decoder_lengths_[row]);
    }
    std::vector<const Ids*> ids, type_ids, decoder_ids, targets;
    for (size_t text = 0; text < all_[0].texts.size(); ++text) {
      for (const int64_t row : rows) {
        ids.push_back(&all_[row].texts[text].ids);
        type_ids.push_back(&all_[row].texts[text].type_ids);
      }
    }
    for (const int64_t row : rows) {
      decoder_ids.push_back(&all_[row].decoder_ids);
      targets.push_back(&all_[row].targets);
    }
    Tensors batch{{"input_ids", padded(ids, length, pad_id_)},
                  {"attention_mask", mask_of(ids, length)},
                  {"token_type_ids", padded(type_ids, length, 0)},
                  {"decoder_input_ids", padded(decoder_ids, decoder_length, pad_id_)},
                  {"decoder_attention_mask", mask_of(decoder_ids, decoder_length)}};
    for (const std::string& key : label_keys_) {
      if (labels_.defined()) batch[key] = picked_rows(labels_, rows);
      if (!all_[0].targets.empty())
        batch[key] = padded(targets, decoder_length > 0 ? decoder_length : length, kNoTarget);
    }
    std::erase_if(batch, [&](const auto& entry) { return !contains(keys_, entry.first); });
    return batch;
  }

  Tensor array(const std::string& name, std::span<const int64_t> rows) const {
    return labels_.defined() && contains(label_keys_, name) ? picked_rows(labels_, rows) : Tensor();
  }

  uint32_t checksum() const {
    uint32_t crc = labels_.defined() ? crc_of(labels_) : 0;
    const auto add = [&](const Ids& ids) {
      crc = crc_of({reinterpret_cast<const char*>(ids.data()), ids.size() * sizeof(int64_t)}, crc);
    };
    for (const TokenSample& sample : all_) {
      for (const Encoding& text : sample.texts) add(text.ids);
      add(sample.targets);
    }
    return crc;
  }

 private:
  static Tensor padded(const std::vector<const Ids*>& rows, int64_t length, int64_t fill) {
    Tensor matrix(DType::Int64, {std::ssize(rows), length});
    auto* start = matrix.data<int64_t>();
    std::fill_n(start, matrix.size(), fill);
    for (const Ids* row : rows) std::ranges::copy(*row, std::exchange(start, start + length));
    return matrix;
  }

  static Tensor mask_of(const std::vector<const Ids*>& rows, int64_t length) {
    Tensor mask = Tensor::zeros(DType::Int64, {std::ssize(rows), length});
    auto* start = mask.data<int64_t>();
    for (const Ids* row : rows) std::fill_n(std::exchange(start, start + length), row->size(), 1);
    return mask;
  }

  std::vector<TokenSample> all_;
  Tensor labels_;
  int64_t pad_id_;
  std::vector<std::string> keys_, label_keys_;
  Ids lengths_, decoder_lengths_;  // Of each sample, once padded.
};

std::string summary_of(const std::vector<TokenSample>& all) {
  size_t tokens = 0, cut = 0, longest = 0;
  for (const TokenSample& sample : all) {
    tokens += sample.decoder_ids.size();
    longest = std::max(longest, sample.decoder_ids.size());
    for (const Encoding& text : sample.texts) {
      tokens += text.ids.size();
      longest = std::max(longest, text.ids.size());
    }
    cut += std::ranges::any_of(sample.texts, &Encoding::was_cut) ? 1 : 0;
  }
  return fmt::format(
      "{} samples of {} tokens in all, the longest of {}{}", all.size(), tokens, longest,
      cut > 0 ? fmt::format(", and {} were cut (--max-length gives another limit)", cut) : "");
}

}  // namespace

Samples samples_of_tokens(std::vector<TokenSample> all, const Tensor& labels,
                          const Padding& padding, const Wanted& wanted) {
  Samples samples{.count = std::ssize(all),
                  .kind = Samples::OfText,
                  .preprocessing = wanted.preprocessing,
                  .summary = summary_of(all)};
  const auto batches = std::make_shared<TokenBatches>(std::move(all), labels, padding, wanted);
  samples.gather = [batches](std::span<const int64_t> rows, std::optional<uint64_t> /*key*/) {
    return batches->gather(rows);
  };
  samples.array = std::bind_front(&TokenBatches::array, batches);
  samples.checksum = std::bind_front(&TokenBatches::checksum, batches);
  samples.bucket_of = std::bind_front(&TokenBatches::bucket_of, batches);
  return samples;
}

int64_t tokens_in(const Tensors& batch) {
  int64_t tokens = 0;
  const auto count = [&](const char* name, const auto& is_token) {
    const auto found = batch.find(name);
    if (found != batch.end())
      tokens += std::ranges::count_if(found->second.to_vector<int64_t>(), is_token);
    return found != batch.end();
  };
  if (!count("attention_mask", [](int64_t seen) { return seen != 0; }))
    count("input_ids", [](int64_t /*id*/) { return true; });
  if (batch.contains("decoder_input_ids"))
    count("labels", [](int64_t target) { return target != kNoTarget; });
  return tokens;
}

}  // namespace onnxgrad::data
