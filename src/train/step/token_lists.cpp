// A list's length is a shape, for which a program is compiled. So it is rounded coarsely, and
// follows from the batch's own shape where it can.
#include "train/step/token_lists.hpp"

#include <algorithm>

namespace onnxgrad {
namespace {

using Indices = std::vector<int64_t>;

/// The tokens whose row is -1 share the last. The spare rows stand for one of those, so that what a
/// mask makes of padding, such as the zeros in a mean over tokens, stays as it is.
void add_list(Feed& feed, Indices tokens, Indices rows, int64_t room) {
  Indices is_used(tokens.size(), 1);
  is_used.resize(room);
  tokens.resize(room, (std::ranges::find(rows, -1) - rows.begin()) % std::ssize(rows));
  std::ranges::replace(rows, -1, room - 1);
  feed.add("tokens", Tensor::from({room}, tokens));
  feed.add("rows", Tensor::from({std::ssize(rows)}, rows));
  feed.add("used", Tensor::from({room}, is_used).astype(DType::Float32));
}

}  // namespace

void add_token_lists(Feed& feed, Independence independence, const Tensor& ids, const Tensor& mask,
                     const Tensor& labels, int64_t ignore_index) {
  constexpr int64_t kPrefixStep = 8, kFewestToShrink = 192;
  const int64_t batch = ids.shape()[0], length = ids.shape()[1];
  const Indices all = ids.to_vector<int64_t>(),
                seen = mask.defined() ? mask.to_vector<int64_t>() : Indices(all.size(), 1),
                targets = labels.defined() ? labels.to_vector<int64_t>() : Indices();
  const bool is_causal = independence == Independence::OfLaterTokens;
  Indices tokens, rows(all.size(), -1);
  std::map<std::pair<int64_t, int64_t>, int64_t> trie;  // From a row and the next id to its row.
  int64_t common = is_causal ? length : 0;              // The prefix that all texts share.
  for (int64_t start = 0; start < std::ssize(all); start += length) {
    int64_t end = start + length, shared = 0;
    while (end > start && (seen[end - 1] == 0 ||
                           (is_causal && !targets.empty() && targets[end - 1] == ignore_index)))
      --end;
    for (int64_t at = start; at < end; ++at) {
      rows[at] = std::ssize(tokens);
      if (is_causal)
        rows[at] =
            trie.try_emplace({at > start ? rows[at - 1] : -1, all[at]}, rows[at]).first->second;
      if (rows[at] == std::ssize(tokens)) tokens.push_back(at);
      shared += rows[at] == rows[at - start] ? 1 : 0;
    }
    common = std::min(common, shared);
  }
  int64_t room = batch * length - (batch - 1) * (common / kPrefixStep * kPrefixStep);
  // A large batch's step takes far longer than compiling it, and its spare rows take memory.
  const int64_t step = std::max(kFewestToShrink, room / 8);
  room -= std::max<int64_t>(room - std::ssize(tokens) - 1, 0) / step * step;
  add_list(feed, tokens, rows, room);
  if (!labels.defined()) return;
  tokens.clear();
  for (int64_t at = 0; at < std::ssize(all); ++at) {
    rows[at] = targets[at] != ignore_index ? std::ssize(tokens) : -1;
    if (rows[at] >= 0) tokens.push_back(at);
  }
  if (std::ssize(tokens) > room) room = batch * length;
  while (room > kFewestToShrink && room / 4 >= std::ssize(tokens)) room /= 4;
  add_list(feed, tokens, rows, room);
}

}  // namespace onnxgrad
