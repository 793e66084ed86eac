// A persistent LSTM kernel, which runs all time steps. A block has kRows (1 or 2) sequences, and
// keeps all recurrent weights in its registers and shared memory. `kSize` is the hidden size
// rounded up to a power of two, and the block has twice as many threads.

/// The recurrent matrix-vector product. Each set of `kParts` adjacent threads computes four dot
/// products of length kDepth. A thread has kGroups groups of four terms, with the weights of the
/// first kHeld in registers, and the rest in shared memory.
template <int kSize, int kRows, int kParts>
struct Recurrence {
  static constexpr int kThreads = 2 * kSize, kGroups = kSize / 8,
                       kHeld = kGroups < 11 ? kGroups : 11;
  static constexpr int kDepth = kParts * kSize / 2;
  using Four = Pack<float, 4>;
  struct Shared {
    Four vectors[2][kRows][kDepth / 4];  // One is written while the other is read.
    Four rest[(kGroups - kHeld) * 4 + 1][kThreads];
  };

  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  Four held[kHeld][4];  // [group][dot product], four weights each.

  /// `read(first, weights)` fills in the group of terms from `first` on.
  template <class Read>
  DEVICE explicit Recurrence(Read read) {
    UNROLLED(group, kGroups) {
      Four weights[4];
      read(4 * (group * kParts + int(threadIdx.x % kParts)), weights);
      UNROLLED(sum, 4)(group < kHeld ? held[group % kHeld][sum] : rest(group, sum)) = weights[sum];
    }
    for (int i = threadIdx.x; i < 2 * kRows * kDepth; i += kThreads)
      reinterpret_cast<float*>(shared.vectors)[i] = 0;
    __syncthreads();
  }

  DEVICE Four& rest(int group, int sum) {
    return shared.rest[(group - kHeld) * 4 + sum][threadIdx.x];
  }
  DEVICE void put(Index time, int row, int term, float value) {
    shared.vectors[time & 1][row][term / 4].at[term % 4] = value;
  }

  /// The four dot products for `own_row`, with the vectors `put` for `time`. All threads call it.
  DEVICE Four times(Index time, int own_row) {
    __syncthreads();
    float sums[kRows * 4] = {};
    UNROLLED(group, kGroups) {
      Four terms[kRows];
      UNROLLED(row, kRows)
      terms[row] = shared.vectors[time & 1][row][group * kParts + threadIdx.x % kParts];
      UNROLLED(sum, 4) {
        Four weights = held[group % kHeld][sum];
        if (group >= kHeld) weights = rest(group, sum);
        UNROLLED(j, 4)
        UNROLLED(row, kRows)
        sums[row * 4 + sum] = fmaf(weights.at[j], terms[row].at[j], sums[row * 4 + sum]);
      }
    }
    across_lanes<float, Add<float>>(sums, 1, kParts);
    Four own;
    UNROLLED(sum, 4) own.at[sum] = own_row == 0 ? sums[sum] : sums[(kRows - 1) * 4 + sum];
    return own;
  }
};

struct Sequences {
  Index steps, batch, size;
};
enum Gate { kInput, kOutput, kForget, kCandidate };

template <int kSize, int kRows, class X, class R, class H, class C, class Y, class Last,
          class Cells, class Gates>
/// `given` is the input's part of the gates, [steps, batch, 4 * size], and `matrix` is [4 * size,
/// size].
DEVICE void lstm(Sequences all, X given, R matrix, H first_hidden, C first_cell, Y hidden,
                 Last last_cell, Cells cells, Gates gates) {
  const int unit = threadIdx.x / 2, row = threadIdx.x % 2;
  const Index size = all.size, sequence = Index(blockIdx.x) * kRows + row;
  const bool is_live = row < kRows && sequence < all.batch && unit < size;
  Recurrence<kSize, kRows, 2> recurrence([&](int first, Pack<float, 4>* weights) {
    UNROLLED(gate, 4)
    weights[gate] =
        matrix.template lanes<4>((gate * size + unit) * size + first, unit < size && first < size);
  });
  float cell = 0;
  if (is_live) {
    recurrence.put(0, row, unit, first_hidden[sequence * size + unit]);
    cell = first_cell[sequence * size + unit];
  }
  for (Index time = 0; time < all.steps; ++time) {
    const Index start = (time * all.batch + sequence) * size;
    float gate[4];
    UNROLLED(i, 4) gate[i] = is_live ? given[4 * start + i * size + unit] : 0;
    const Pack<float, 4> sums = recurrence.times(time, row);
    if (!is_live) continue;
    UNROLLED(i, 4) {
      const float total = gate[i] + sums.at[i];
      gate[i] =
          gates.set(4 * start + i * size + unit, i == kCandidate ? Tanh(total) : Sigmoid(total));
    }
    cell = cells.set(start + unit, gate[kForget] * cell + gate[kInput] * gate[kCandidate]);
    recurrence.put(time + 1, row, unit, hidden.set(start + unit, gate[kOutput] * Tanh(cell)));
  }
  if (is_live) last_cell.set(sequence * size + unit, cell);
}

template <int kSize, int kRows, class Gates, class R, class Cells, class C, class OutputGradient,
          class Last, class Y, class DH, class DC>
DEVICE void lstm_gradient(Sequences all, Gates gates, R matrix, Cells cells, C first_cell,
                          OutputGradient arriving, Last for_last_cell, Y result, DH for_hidden,
                          DC for_cell) {
  const int first_unit = threadIdx.x / 8 * 4, unit = first_unit + threadIdx.x % 4,
            row = threadIdx.x / 4 % 2;
  const Index size = all.size, sequence = Index(blockIdx.x) * kRows + row;
  const bool is_live = row < kRows && sequence < all.batch && unit < size;
  Recurrence<kSize, kRows, 8> recurrence([&](int first, Pack<float, 4>* weights) {
    UNROLLED(j, 4) {
      const auto line =
          matrix.template lanes<4>((first / kSize * size + first % kSize + j) * size + first_unit,
                                   first % kSize < size && first_unit < size);
      UNROLLED(sum, 4) weights[sum].at[j] = line.at[sum];
    }
  });
  float carried = 0, cell = 0;
  if (is_live) {
    carried = for_last_cell[sequence * size + unit];
    cell = cells[((all.steps - 1) * all.batch + sequence) * size + unit];
  }
  for (Index time = all.steps - 1;; --time) {
    const Index start = (time * all.batch + sequence) * size;
    float gate[4] = {}, hidden = 0, earlier = 0;
    if (is_live && time >= 0) {
      UNROLLED(i, 4) gate[i] = gates[4 * start + i * size + unit];
      hidden = arriving[start + unit];
      earlier = time > 0 ? cells[start - all.batch * size + unit] : first_cell[start + unit];
    }
    const float squashed = Tanh(cell);
    const Pack<float, 4> sums = recurrence.times(time + 1, row);
    float recurrent = sums.at[0];
    UNROLLED(sum, 4) recurrent = unit % 4 == sum ? sums.at[sum] : recurrent;
    if (time < 0) {
      if (is_live)
        for_hidden.set(sequence * size + unit, recurrent),
            for_cell.set(sequence * size + unit, carried);
      return;
    }
    if (!is_live) continue;
    if (time < all.steps - 1) hidden += recurrent;
    const float state = carried + hidden * gate[kOutput] * (1 - squashed * squashed);
    const float after[] = {state * gate[kCandidate], hidden * squashed, state * earlier,
                           state * gate[kInput]};
    UNROLLED(i, 4) {
      const float slope = i == kCandidate ? 1 - gate[i] * gate[i] : gate[i] * (1 - gate[i]);
      recurrence.put(time, row, i * kSize + unit,
                     result.set(4 * start + i * size + unit, after[i] * slope));
    }
    carried = state * gate[kForget];
    cell = earlier;
  }
}
