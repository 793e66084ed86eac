// Pooling, convolution and im2col on NHWC images. A call computes kCount consecutive elements from
// the linear index `first`, or one element for a general convolution.

/// A window's geometry, always on three spatial axes. A transposed sweep, for data gradients, reads
/// the window's output and writes its input.
struct WindowGeometry {
  Index kernel[3], stride[3], dilation[3], pad[3];
  bool is_transposed;
  Index source[3];
  Divisor result[3];
  Divisor channels;  // Of the result.

  DEVICE Index taps() const { return kernel[0] * kernel[1] * kernel[2]; }

  /// The step between taps. Without dilation, a transposed sweep skips those that fall between two
  /// source pixels. `turns` counts the rest.
  DEVICE Index leap(int axis) const {
    return is_transposed && dilation[axis] == 1 ? stride[axis] : 1;
  }
  DEVICE Index turns(int axis) const { return (kernel[axis] + leap(axis) - 1) / leap(axis); }

  struct Reach {
    Index pixel, tap;
    bool is_inside;
  };

  /// The source pixel and tap that a result pixel reads in iteration `turn`. Unless taps are
  /// skipped, the tap is `turn`.
  DEVICE Reach reach(Index pixel, Index turn) const {
    Reach found{0, 0, true};
    Index pitch = 1, tap_pitch = 1;
#pragma unroll
    for (int axis = 2; axis >= 0; --axis) {
      const Index place = result[axis].split(pixel);
      const Index phase =
          leap(axis) > 1 && place + pad[axis] > 0 ? (place + pad[axis]) % leap(axis) : 0;
      const Index tap = turn % turns(axis) * leap(axis) + phase;
      const Index shift = tap * dilation[axis] - pad[axis];
      Index at = is_transposed ? place - shift : place * stride[axis] + shift;
      found.is_inside &=
          at >= 0 && tap < kernel[axis] && (!is_transposed || at % stride[axis] == 0);
      if (is_transposed) at /= stride[axis];
      found.is_inside &= at < source[axis];
      found.pixel += found.is_inside ? at * pitch : 0;
      found.tap += tap * tap_pitch;
      pitch *= source[axis];
      tap_pitch *= kernel[axis];
      turn /= turns(axis);
    }
    found.pixel += pixel * pitch;
    return found;
  }

  /// Calls `visit(reach, channel)` for each turn, in the order of the taps.
  template <class Visit>
  DEVICE void each(Index index, Visit visit) const {
    const Index channel = channels.split(index);
    const Index count = turns(0) * turns(1) * turns(2);
#pragma unroll 1
    for (Index first = 0; first < count; first += 9) {
      UNROLLED(i, 9) {
        if (first + i < count) visit(reach(index, first + i), channel);
      }
    }
  }

  /// Loads from an image with as many channels as the result. Padding gives zeros.
  template <int kCount, class X>
  DEVICE auto read(X x, Reach at, Index channel) const {
    return x.template lanes<kCount>(at.pixel * channels.size + channel, at.is_inside);
  }
};

template <int kCount, class X>
DEVICE Pack<float, kCount> sum_pool(const WindowGeometry& sweep, Index first, X x) {
  Pack<float, kCount> total{};
  sweep.each(first, [&](WindowGeometry::Reach at, Index channel) {
    const auto seen = sweep.read<kCount>(x, at, channel);
    UNROLLED(j, kCount) total.at[j] += seen.at[j];
  });
  return total;
}

template <int kCount, class X, class Taps>
DEVICE Pack<float, kCount> max_pool(const WindowGeometry& sweep, Index first, X x, Taps winners) {
  Pack<float, kCount> best;
  int taps[kCount];
  UNROLLED(j, kCount) best.at[j] = -INFINITE, taps[j] = 0;
  bool is_first = true;
  sweep.each(first, [&](WindowGeometry::Reach at, Index channel) {
    const auto seen = sweep.read<kCount>(x, at, channel);
    UNROLLED(j, kCount) {
      const bool wins =
          at.is_inside && (seen.at[j] > best.at[j] || seen.at[j] != seen.at[j] || is_first);
      best.at[j] = wins ? seen.at[j] : best.at[j];
      taps[j] = wins ? int(at.tap) : taps[j];
    }
    is_first = is_first && !at.is_inside;
  });
  Pack<typename Taps::Stored, kCount> stored;
  UNROLLED(j, kCount) stored.at[j] = taps[j];
  winners.template pack<kCount>(first) = stored;
  return best;
}

template <int kCount, class X, class Taps>
DEVICE Pack<float, kCount> max_pool_gradient(const WindowGeometry& sweep, Index first, X gradient,
                                             Taps winners) {
  Pack<float, kCount> total{};
  sweep.each(first, [&](WindowGeometry::Reach at, Index channel) {
    const auto seen = sweep.read<kCount>(gradient, at, channel);
    const auto taps = sweep.read<kCount>(winners, at, channel);
    UNROLLED(j, kCount) total.at[j] += int(taps.at[j]) == int(at.tap) ? seen.at[j] : 0.0F;
  });
  return total;
}

/// Depthwise convolution, or its data gradient if the sweep is transposed.
template <int kCount, class X, class Weight>
DEVICE Pack<float, kCount> depthwise(const WindowGeometry& sweep, Index first, X x, Weight weight) {
  Pack<float, kCount> total{};
  sweep.each(first, [&](WindowGeometry::Reach at, Index channel) {
    const auto seen = sweep.read<kCount>(x, at, channel);
    const auto factors = sweep.read<kCount>(weight, {at.tap, 0, at.is_inside}, channel);
    UNROLLED(j, kCount) total.at[j] = fmaf(seen.at[j], factors.at[j], total.at[j]);
  });
  return total;
}

/// The source elements that the result's elements read through one tap.
template <int kCount, class X>
DEVICE Pack<float, kCount> shifted(const WindowGeometry& sweep, Index first, X x, Index tap) {
  const Index channel = sweep.channels.split(first);
  return sweep.read<kCount>(x, sweep.reach(first, tap), channel);
}

/// A weight is [taps, channels of a group, filters].
struct Groups {
  Index count, channels, filters;  // The last two are of one group.
};

/// Direct convolution, or its data gradient if the sweep is transposed.
template <int kCount, class X, class Weight>
DEVICE Pack<float, 1> convolve(const WindowGeometry& sweep, Index index, X x, Weight weight,
                               Groups groups) {
  const Index depth = sweep.is_transposed ? groups.filters : groups.channels;
  const Index filters = groups.count * groups.filters;
  float total = 0;
  sweep.each(index, [&](WindowGeometry::Reach at, Index own) {
    const Index group = own / (sweep.is_transposed ? groups.channels : groups.filters);
    float part = 0;
#pragma unroll 1
    for (Index i = 0; at.is_inside && i < depth; ++i) {
      const Index channel = sweep.is_transposed ? own % groups.channels : i;
      const Index filter = sweep.is_transposed ? group * groups.filters + i : own;
      part += x[(at.pixel * groups.count + group) * depth + i] *
              weight[(at.tap * groups.channels + channel) * filters + filter];
    }
    total += part;
  });
  return {total};
}

/// One term of the weight gradient, which the caller sums. `index` runs over [output pixels, taps,
/// channels of a group, filters].
template <int kCount, class X, class Y>
DEVICE Pack<float, 1> correlate(const WindowGeometry& sweep, Index index, X x, Y gradient,
                                Groups groups) {
  const Index filter = sweep.channels.split(index);
  const Index channel = index % groups.channels, tap = index / groups.channels % sweep.taps();
  const Index own = index / groups.channels / sweep.taps();
  const WindowGeometry::Reach at = sweep.reach(own, tap);
  // The pixel is always one of the image's. With a branch here, NVRTC 13.0 may never finish.
  const Index place = (at.pixel * groups.count + filter / groups.filters) * groups.channels;
  const float term = x[place + channel] * gradient[own * sweep.channels.size + filter];
  return {at.is_inside ? term : 0.0F};
}

/// im2col: elements of the matrix [output pixels, taps * channels], whose rows are padded with
/// zeros up to `pitch`. The sweep has the source's channels.
template <int kCount, class X>
DEVICE Pack<float, kCount> patches(const WindowGeometry& sweep, Index first, X x, Divisor pitch) {
  const Index column = pitch.split(first);
  Pack<float, kCount> all;
  UNROLLED(j, kCount) {
    Index tap = column + j;
    const Index channel = sweep.channels.split(tap);
    WindowGeometry::Reach at = sweep.reach(first, tap);
    at.is_inside &= tap < sweep.taps();
    all.at[j] = sweep.read<1>(x, at, channel).at[0];
  }
  return all;
}
