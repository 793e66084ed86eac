// Finds each array's batch axis, and gathers rows along it.
#include "data/arrays/arrays.hpp"

#include <algorithm>
#include <cstring>

#include "core/batch_axis.hpp"
#include "core/checksum.hpp"
#include "core/fail.hpp"
#include "core/interrupt.hpp"
#include "core/shape.hpp"

namespace onnxgrad::data {
namespace {

constexpr size_t kMappedAround = size_t{64} << 10;  // What one page fault may map in.
constexpr size_t kChecksumChunk = size_t{1} << 20;

/// For each array that has samples, the axis along which they lie.
using SampleAxes = std::map<std::string, int>;

/// Copies bytes of a row-major array, from the file or from memory.
void copy_bytes(const Arrays& arrays, const std::string& name, const Tensor& array, size_t start,
                std::span<char> target) {
  if (const auto stored = arrays.offsets.find(name); stored != arrays.offsets.end()) {
    within(arrays.file->name(), [&] { arrays.file->read(stored->second + start, target); });
  } else {
    std::memcpy(target.data(), array.data<char>() + start, target.size());
  }
}

Tensor rows_of(const Arrays& arrays, const std::string& name, int axis,
               std::span<const int64_t> rows) {
  const Tensor& array = arrays.tensors.at(name);
  Shape shape = array.shape();
  shape[axis] = std::ssize(rows);
  Tensor batch(array.dtype(), shape);
  if (batch.size() == 0) return batch;
  if (!array.is_contiguous()) {
    shape[axis] = 1;
    for (int64_t i = 0; i < std::ssize(rows); ++i) {
      batch.view(shape, batch.strides(), i * batch.strides()[axis])
          .copy_from(array.view(shape, array.strides(), rows[i] * array.strides()[axis]));
    }
    return batch;
  }
  // The array is [outer, samples, bytes].
  const int64_t outer = element_count(std::span(shape).first(axis));
  const size_t bytes = batch.bytes() / (outer * rows.size());
  char* target = batch.data<char>();
  for (int64_t i = 0; i < outer; ++i) {
    for (const int64_t row : rows) {
      copy_bytes(arrays, name, array, (i * array.shape()[axis] + row) * bytes, {target, bytes});
      target += bytes;
    }
  }
  return batch;
}

/// Guesses an input's batch axis: the first dynamic axis of size `count`, or else axis 0. Returns
/// nothing if all samples share the input, which is when the model fixes all its sizes, or names
/// its first axis as something other than the batch.
std::optional<int> guess_sample_axis(const ValueInfo& input, const Shape& shape, int64_t count,
                                     const std::string& batch_name) {
  if (shape[0] == count || !input.shape || input.shape->size() != shape.size()) return 0;
  const std::vector<Dimension>& declared = *input.shape;
  const auto is_fixed = [&](int axis) { return declared[axis] == Dimension(shape[axis]); };
  for (int axis = 1; axis < std::ssize(shape); ++axis) {
    if (shape[axis] == count && is_fixed(0) && !is_fixed(axis)) return axis;
    if (shape[axis] == count && std::holds_alternative<std::string>(declared[axis])) return axis;
  }
  const bool is_shared =
      std::ranges::all_of(axis_range(0, static_cast<int>(shape.size())), is_fixed) ||
      (!batch_name.empty() && std::holds_alternative<std::string>(declared[0]));
  return is_shared ? std::nullopt : std::optional(0);
}

/// Fills in `axes`, and returns the number of samples.
int64_t find_sample_axes(const Tensors& arrays, const Wanted& wanted, SampleAxes& axes) {
  const auto rank_of = [&](const std::string& name) {
    return arrays.contains(name) ? arrays.at(name).rank() : 0;
  };
  std::string first;  // The array that gives the number.
  const auto count = [&] { return arrays.at(first).shape()[axes.at(first)]; };
  const auto add = [&](const std::string& name, int axis) {
    const int64_t own = arrays.at(name).shape()[axes[name] = axis];
    if (first.empty()) first = name;
    if (own == 0) fail("\"{}\" has no samples", name);
    if (own != count()) fail("\"{}\" has {} samples, but \"{}\" has {}", first, count(), name, own);
  };
  for (const std::string& name : wanted.labels) {
    if (rank_of(name) > 0) add(name, 0);
  }
  const std::string batch_name = batch_axis_name(wanted.inputs);
  bool inputs_have_samples = false;
  std::vector<std::string> shared;
  for (const ValueInfo& input : wanted.inputs) {
    if (rank_of(input.name) == 0) continue;
    std::optional<int> axis = axis_named(input, batch_name);
    if (!axis || *axis >= rank_of(input.name)) {
      axis = first.empty()
                 ? 0
                 : guess_sample_axis(input, arrays.at(input.name).shape(), count(), batch_name);
    }
    axis ? add(input.name, *axis) : shared.push_back(input.name);
    inputs_have_samples = inputs_have_samples || axis;
  }
  if (!inputs_have_samples && !shared.empty()) add(shared[0], 0);
  if (!first.empty()) return count();
  std::vector<std::string> names;
  for (const auto& entry : arrays) names.push_back(entry.first);
  fail("it needs the arrays {}, with one row for each sample, but has {}",
       quoted_list(wanted.keys()), quoted_list(names));
}

uint32_t checksum_of(const Arrays& arrays) {
  uint32_t crc = 0;
  std::string chunk;
  for (const auto& [name, given] : arrays.tensors) {
    const Tensor array = given.defined() ? given.contiguous() : given;
    for (size_t done = 0; array.defined() && done < array.bytes(); done += chunk.size()) {
      poll_interrupt();
      chunk.resize(std::min(kChecksumChunk, array.bytes() - done));
      copy_bytes(arrays, name, array, done, chunk);
      crc = crc_of(chunk, crc);
      arrays.release_pages();
    }
  }
  return crc;
}

}  // namespace

void Arrays::add_stored(const std::string& name, DType dtype, const Shape& shape, size_t offset) {
  tensors[name] = Tensor(dtype, shape, row_major(shape), nullptr);
  offsets[name] = offset;
  if (tensors[name].bytes() > kLargestInMemory) return;
  tensors[name] = whole(name);
  offsets.erase(name);
}

Tensor Arrays::whole(const std::string& name) const {
  const Tensor& array = tensors.at(name);
  if (!offsets.contains(name)) return array.clone();
  Tensor copy(array.dtype(), array.shape());
  file->read(offsets.at(name), {copy.data<char>(), copy.bytes()});
  return copy;
}

void Arrays::release_pages() const {
  for (const auto& each : unpacked) each->release_pages();
}

Tensor picked_rows(const Tensor& array, std::span<const int64_t> rows) {
  return rows_of({{{"", array}}}, "", 0, rows);
}

Samples samples_of(Arrays given, const Wanted& wanted) {
  SampleAxes axes;
  Samples samples{.count = find_sample_axes(given.tensors, wanted, axes),
                  .preprocessing = wanted.preprocessing};
  const Preprocessing& known = wanted.preprocessing;
  for (const ValueInfo& input : wanted.inputs) {
    const auto found = given.tensors.find(input.name);
    if (found != given.tensors.end() && found->second.defined() &&
        found->second.dtype() == DType::UInt8 && is_float(input.dtype) && !known.std.empty() &&
        known.std[0] > 1.5 / 255)
      fail(
          "\"{}\" holds bytes, but the model was trained on pixels that were divided by 255, less "
          "{}, over {}: "
          "give image files, or floats of that scale",
          input.name, known.mean, known.std);
  }
  // Unwanted arrays are dropped, but their names stay for the error about a missing input.
  for (auto& [name, array] : given.tensors) {
    if (!contains(wanted.keys(), name)) array = {};
  }
  const auto arrays = std::make_shared<const Arrays>(std::move(given));
  samples.array = [arrays, axes](const std::string& name, std::span<const int64_t> rows) {
    if (axes.contains(name)) return rows_of(*arrays, name, axes.at(name), rows);
    const bool is_there = arrays->tensors.contains(name) && arrays->tensors.at(name).defined();
    return is_there ? arrays->whole(name) : Tensor();
  };
  samples.gather = [arrays, array = samples.array, touched = size_t{0}](
                       std::span<const int64_t> rows, std::optional<uint64_t> /*key*/) mutable {
    Tensors batch;
    for (const auto& entry : arrays->tensors) {
      const Tensor& part = batch[entry.first] = array(entry.first, rows);
      touched += part.bytes() + rows.size() * kMappedAround;
    }
    if (const auto& file = arrays->file) within(file->name(), [&] { file->check_unchanged(); });
    // `touched` estimates the mapped bytes that have become resident since the last release.
    if (touched < kLargestInMemory) return batch;
    touched = 0;
    arrays->release_pages();
    return batch;
  };
  samples.checksum = [arrays] { return checksum_of(*arrays); };
  return samples;
}

}  // namespace onnxgrad::data
