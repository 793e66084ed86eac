// Shuffling and cutting whole arrays.
#include "data/loader.hpp"

#include <strings.h>

#include <numeric>

#include "core/fail.hpp"
#include "core/random.hpp"
#include "core/shape.hpp"
#include "data/safetensors.hpp"

namespace onnxgrad::data {
namespace {

Tensor rows_of(const Tensor& array, std::span<const int64_t> rows) {
  Shape shape = array.shape();
  shape[0] = std::ssize(rows);
  Tensor batch(array.dtype(), shape);
  shape[0] = 1;
  for (int64_t i = 0; i < std::ssize(rows); ++i) {
    batch.view(shape, batch.strides(), i * batch.strides()[0])
        .copy_from(array.view(shape, array.strides(), rows[i] * array.strides()[0]));
  }
  return batch;
}

}  // namespace

Loader::Loader(const Data& data, const std::vector<std::string>& keys, int64_t batch_size,
               std::string purpose)
    : name_(std::move(purpose)), batch_size_(std::min(batch_size, kMaxElements)) {
  if (batch_size < 1) fail("the batch size must be at least 1, but is {}", batch_size);
  if (const auto* path = std::get_if<std::filesystem::path>(&data)) {
    name_ = path->string();
    take_arrays(read_arrays(*path, keys), keys);
  } else if (const auto* arrays = std::get_if<Tensors>(&data)) {
    take_arrays(*arrays, keys);
  } else {
    batches_ = std::get<Batches>(data);
  }
}

void Loader::take_arrays(const Tensors& arrays, const std::vector<std::string>& keys) {
  std::vector<std::string> names;
  for (const auto& [name, array] : arrays) {
    names.push_back(name);
    if (!contains(keys, name)) continue;
    if (array.rank() > 0 && samples_ != 0 && array.shape()[0] != samples_) {
      const auto other =
          std::ranges::find_if(arrays_, [](const auto& entry) { return entry.second.rank() > 0; });
      fail("{}: \"{}\" has {} samples, but \"{}\" has {}", name_, other->first, samples_, name,
           array.shape()[0]);
    }
    if (array.rank() > 0 && (samples_ = array.shape()[0]) == 0)
      fail("{}: \"{}\" has no samples", name_, name);
    arrays_[name] = array;
  }
  if (samples_ == 0) {
    fail("{}: it needs the arrays {}, with one row for each sample, but has {}", name_,
         quoted_list(keys), quoted_list(names));
  }
  // Their names are kept, for the message about an input that is missing.
  for (const std::string& name : names) arrays_.try_emplace(name);
}

std::optional<int64_t> Loader::batch_count() const {
  return batches_ ? std::nullopt : std::optional(ceil_div(samples_, batch_size_));
}

NextBatch Loader::start(std::optional<uint64_t> shuffle_key, int64_t skipped) const {
  if (batches_) {
    NextBatch next = batches_();
    for (int64_t done = 0; done < skipped; ++done) {
      if (!next())
        fail("{} ended after {} batches, but the checkpoint is {} into its epoch", name_, done,
             skipped);
    }
    return next;
  }
  std::vector<int64_t> order(samples_);
  std::iota(order.begin(), order.end(), 0);
  for (size_t i = order.size(); shuffle_key && i > 1; --i) {
    std::swap(order[i - 1], order[random_bits(*shuffle_key, i) % i]);
  }
  return [this, order = std::move(order),
          done = static_cast<size_t>(
              std::min(skipped * batch_size_, samples_))]() mutable -> std::optional<Tensors> {
    if (done == order.size()) return std::nullopt;
    const auto rows =
        std::span(order).subspan(done, std::min<size_t>(batch_size_, order.size() - done));
    done += rows.size();
    Tensors batch;
    for (const auto& [name, array] : arrays_)
      batch[name] = array.rank() > 0 ? rows_of(array, rows) : array;
    return batch;
  };
}

}  // namespace onnxgrad::data

onnxgrad::Tensors onnxgrad::read_arrays(const std::filesystem::path& path,
                                        const std::vector<std::string>& needed) {
  return strcasecmp(path.extension().c_str(), ".safetensors") == 0
             ? data::read_safetensors(path).tensors
             : read_npz(path, needed);
}
