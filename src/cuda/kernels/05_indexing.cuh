// Gather and scatter. An index out of range is clamped here, and reported by a separate Check.

/// The table is [outer, length, inner], and what is picked from it [outer, count, inner].
struct Picking {
  Index outer, length;
  Divisor count, inner;
};

template <int kCount, class Table, class Indices>
DEVICE auto gather(Picking how, Index index, Table table, Indices indices) {
  const Index within = how.inner.split(index), pick = how.count.split(index);
  return table.template lanes<kCount>(
      (index * how.length + clamped(indices[pick], how.length)) * how.inner.size + within);
}

/// key = table index * padded + position, so sorting groups the updates of each entry, in their
/// original order. `padded` is the count rounded up to a power of two.
template <class Keys, class Indices>
DEVICE void make_keys(Picking how, Indices indices, Keys keys, Index padded) {
  const Index pick = thread_number();
  if (pick >= padded) return;
  const Int64 entry = pick < how.count.size ? clamped(indices[pick], how.length) : how.length;
  keys.set(pick, entry * padded + pick);
}

/// Rounds of a bitonic sort, for run lengths first_run..last_run and gaps farthest..nearest, with a
/// thread for each pair. Several rounds may share a call only if no pair crosses blocks.
template <class Keys>
DEVICE void sort(Keys keys, Index first_run, Index last_run, Index farthest, Index nearest) {
  const Index pair = thread_number();
  for (Int64 run = first_run; run <= last_run; run *= 2) {
    for (Index gap = Min(Index(run / 2), farthest); gap >= nearest; gap /= 2) {
      const Index low = 2 * pair - (pair & (gap - 1));
      const Int64 a = keys[low], b = keys[low + gap];
      if ((a > b) == ((low & run) == 0)) {
        keys.set(low, b);
        keys.set(low + gap, a);
      }
      __syncthreads();
    }
  }
}

// The sorted updates are cut into chunks of kChunk, a power of two. An entry that has more gets the
// partial results of whole chunks, so that no thread walks through all of them.

/// Combines into `total` the updates from `place` to the end of its chunk whose keys start at
/// `first`.
template <int kChunk, class Lane, Lane (*kCombine)(Lane, Lane), class Updates, class Keys>
DEVICE Lane combine_in_chunk(Lane total, Picking how, Updates updates, Keys keys, Index padded,
                             Int64 first, Index outer, Index place, Index within) {
  const Index end = Min(Index(place | (kChunk - 1)) + 1, how.count.size);
  for (++place; place < end && keys[place] - first < padded; ++place)
    total = kCombine(
        total,
        updates[(outer * how.count.size + Index(keys[place] - first)) * how.inner.size + within]);
  return total;
}

/// partials[outer, chunks, inner] combines the updates of the entry that each chunk starts with.
template <int kChunk, class Lane, Lane (*kCombine)(Lane, Lane), class Updates, class Keys,
          class Partials>
DEVICE void scatter_chunks(Picking how, Updates updates, Keys keys, Partials partials,
                           Index padded) {
  Index index = thread_number();
  const Index own = index, within = how.inner.split(index),
              chunks = (how.count.size - 1) / kChunk + 1;
  const Index outer = index / chunks, place = index % chunks * kChunk;
  if (outer >= how.outer || place == 0) return;
  const Int64 first = keys[place] & -Int64(padded);
  if (keys[place - 1] < first) return;
  const Lane start =
      updates[(outer * how.count.size + Index(keys[place] - first)) * how.inner.size + within];
  partials.set(own, combine_in_chunk<kChunk, Lane, kCombine>(start, how, updates, keys, padded,
                                                             first, outer, place, within));
}

/// With sorted keys, the thread of an entry's first update applies them all, without atomics.
template <int kChunk, class Lane, Lane (*kCombine)(Lane, Lane), class Table, class Updates,
          class Keys, class Partials>
DEVICE void scatter(Picking how, Table table, Updates updates, Keys keys, Partials partials,
                    Index padded) {
  Index index = thread_number();
  const Index within = how.inner.split(index), count = how.count.size;
  const Index place = how.count.split(index), chunks = (count - 1) / kChunk + 1;
  const Int64 first = keys[place] & -Int64(padded);
  if (index >= how.outer || (place > 0 && keys[place - 1] >= first)) return;
  const Index entry = (index * how.length + Index(first / padded)) * how.inner.size + within;
  Lane total =
      kCombine(table[entry],
               updates[(index * count + Index(keys[place] - first)) * how.inner.size + within]);
  total = combine_in_chunk<kChunk, Lane, kCombine>(total, how, updates, keys, padded, first, index,
                                                   place, within);
  for (Index chunk = place / kChunk + 1; chunk < chunks && keys[chunk * kChunk] - first < padded;
       ++chunk)
    total = kCombine(total, partials[(index * chunks + chunk) * how.inner.size + within]);
  table.set(entry, total);
}
