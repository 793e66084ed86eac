// A list's length is a shape, for which a program is compiled. So it is rounded coarsely, and
// follows from the batch's own shape where it can.
#include "train/step/token_lists.hpp"

#include <algorithm>

namespace onnxgrad {
namespace {

using Indices = std::vector<int64_t>;

constexpr int64_t kFewestToShrink = 192;  // Rows. To spare fewer is not worth a program.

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

/// Lists the tokens up to the last of each text for which `is_needed` holds, and returns the room.
int64_t add_needed(Feed& feed, const Tensor& ids, bool shares_prefixes,
                   const std::function<bool(int64_t)>& is_needed) {
  const int64_t batch = ids.shape()[0], length = ids.shape()[1];
  const Indices all = ids.to_vector<int64_t>();
  Indices tokens, rows(all.size(), -1);
  std::map<std::pair<int64_t, int64_t>, int64_t> trie;  // From a row and the next id to its row.
  int64_t common = shares_prefixes ? length : 0;        // The prefix that all texts share.
  for (int64_t start = 0; start < std::ssize(all); start += length) {
    int64_t end = start + length, shared = 0;
    while (end > start && !is_needed(end - 1)) --end;
    for (int64_t at = start; at < end; ++at) {
      rows[at] = std::ssize(tokens);
      if (shares_prefixes)
        rows[at] =
            trie.try_emplace({at > start ? rows[at - 1] : -1, all[at]}, rows[at]).first->second;
      if (rows[at] == std::ssize(tokens)) tokens.push_back(at);
      shared += rows[at] == rows[at - start] ? 1 : 0;
    }
    common = std::min(common, shared);
  }
  // The prefix counts as a power of two of at most half the length, which few batches differ in.
  common = std::min(common, length / 2);
  int64_t room = batch * length - (batch - 1) * (common < 8 ? 0 : power_of_two_below(common));
  // A large batch's step takes far longer than compiling it, and its spare rows take memory.
  const int64_t step = std::max(kFewestToShrink, room / 8);
  room -= std::max<int64_t>(room - std::ssize(tokens) - 1, 0) / step * step;
  add_list(feed, tokens, rows, room);
  return room;
}

/// `room` is that of the needed tokens.
void add_labelled(Feed& feed, const Indices& labels, int64_t ignore_index, int64_t room) {
  Indices tokens, rows(labels.size(), -1);
  for (int64_t at = 0; at < std::ssize(labels); ++at) {
    if (labels[at] == ignore_index) continue;
    rows[at] = std::ssize(tokens);
    tokens.push_back(at);
  }
  if (std::ssize(tokens) > room) room = std::ssize(labels);
  while (room > kFewestToShrink && room / 4 >= std::ssize(tokens)) room /= 4;
  add_list(feed, tokens, rows, room);
}

}  // namespace

void add_token_lists(Feed& feed, Independence independence, const Tensor& ids, const Tensor& mask,
                     const Tensor& labels, int64_t ignore_index) {
  const Indices seen = mask.defined() ? mask.to_vector<int64_t>() : Indices(ids.size(), 1),
                targets = labels.defined() ? labels.to_vector<int64_t>() : Indices();
  const bool is_causal = independence == Independence::OfLaterTokens;
  const int64_t room = add_needed(feed, ids, is_causal, [&](int64_t at) {
    return seen[at] != 0 && !(is_causal && !targets.empty() && targets[at] == ignore_index);
  });
  if (labels.defined()) add_labelled(feed, targets, ignore_index, room);
}

}  // namespace onnxgrad
