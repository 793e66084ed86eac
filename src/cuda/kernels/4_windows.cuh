// One element of a pool, or of a convolution that cuDNN has nothing for.

/// Always on three axes. If it is transposed, the source is the window's output.
struct Sweep {
  Index kernel[3], stride[3], dilation[3], pad[3];
  bool is_transposed;
  Index source[3];
  Divisor result[3];
  Divisor channels;  // Of the result.

  DEVICE Index taps() const { return kernel[0] * kernel[1] * kernel[2]; }

  /// The source's pixel that a pixel of the result reads through a tap, or -1.
  DEVICE Index source_of(Index pixel, Index tap) const {
    Index found = 0, pitch = 1;
    bool is_inside = true;
#pragma unroll
    for (int axis = 2; axis >= 0; --axis) {
      const Index place = result[axis].split(pixel);
      const Index shift = tap % kernel[axis] * dilation[axis] - pad[axis];
      Index at = is_transposed ? place - shift : place * stride[axis] + shift;
      is_inside = is_inside && at >= 0 && (!is_transposed || at % stride[axis] == 0);
      if (is_transposed) at /= stride[axis];
      is_inside = is_inside && at < source[axis];
      found += is_inside ? at * pitch : 0;
      pitch *= source[axis];
      tap /= kernel[axis];
    }
    return is_inside ? found + pixel * pitch : -1;
  }

  /// The sum of `term(source pixel, channel of the result, tap)`.
  template <class Term>
  DEVICE float sum(Index index, Term term) const {
    const Index channel = channels.split(index);
    float total = 0;
    for (Index tap = 0; tap < taps(); ++tap) {
      if (const Index pixel = source_of(index, tap); pixel >= 0) total += term(pixel, channel, tap);
    }
    return total;
  }
};

template <class X>
DEVICE float sum_pool(const Sweep& sweep, Index index, X x) {
  return sweep.sum(index, [&](Index pixel, Index channel, Index) {
    return x[pixel * sweep.channels.size + channel];
  });
}

template <class X, class Taps>
DEVICE float max_pool(const Sweep& sweep, Index index, X x, Taps winners) {
  float best = -INFINITE;
  Index winner = -1;
  sweep.sum(index, [&](Index pixel, Index channel, Index tap) {
    const float seen = x[pixel * sweep.channels.size + channel];
    if (seen > best || seen != seen || winner < 0) {
      best = seen;
      winner = tap;
    }
    return 0.0F;
  });
  winners.set(index, winner < 0 ? 0 : winner);
  return best;
}

template <class X, class Taps>
DEVICE float max_pool_gradient(const Sweep& sweep, Index index, X gradient, Taps winners) {
  return sweep.sum(index, [&](Index pixel, Index channel, Index tap) {
    const Index at = pixel * sweep.channels.size + channel;
    return winners[at] == tap ? gradient[at] : 0.0F;
  });
}

/// A weight is [taps, channels of a group, filters].
struct Groups {
  Index count, channels, filters;  // The last two are of one group.
};

/// Or its gradient for the image, if the sweep is transposed.
template <class X, class Weight>
DEVICE float convolve(const Sweep& sweep, Index index, X x, Weight weight, Groups groups) {
  const Index depth = sweep.is_transposed ? groups.filters : groups.channels;
  const Index filters = groups.count * groups.filters;
  return sweep.sum(index, [&](Index pixel, Index own, Index tap) {
    const Index group = own / (sweep.is_transposed ? groups.channels : groups.filters);
    float total = 0;
    for (Index i = 0; i < depth; ++i) {
      const Index channel = sweep.is_transposed ? own % groups.channels : i;
      const Index filter = sweep.is_transposed ? group * groups.filters + i : own;
      total += x[(pixel * groups.count + group) * depth + i] *
               weight[(tap * groups.channels + channel) * filters + filter];
    }
    return total;
  });
}

/// One term of the weight's gradient. `index` runs over [pixels of the output, the weight].
template <class X, class Y>
DEVICE float correlate(const Sweep& sweep, Index index, X x, Y gradient, Groups groups) {
  const Index filter = sweep.channels.split(index);
  const Index channel = index % groups.channels, tap = index / groups.channels % sweep.taps();
  const Index own = index / groups.channels / sweep.taps(), pixel = sweep.source_of(own, tap);
  if (pixel < 0) return 0;
  return x[(pixel * groups.count + filter / groups.filters) * groups.channels + channel] *
         gradient[own * sweep.channels.size + filter];
}
