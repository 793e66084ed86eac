// The C interface's functions for errors, options, tensors, data and results.
#include <algorithm>
#include <cstring>

#include "core/shape.hpp"
#include "handles.hpp"
#include "onnxgrad/threads.hpp"

using namespace onnxgrad;
using namespace onnxgrad::c;

namespace {

/// A static error, for when none can be allocated.
onnxgrad_error* out_of_memory() noexcept {
  static onnxgrad_error error{ONNXGRAD_OUT_OF_MEMORY, "out of memory"};
  return &error;
}

std::vector<std::string> names_of(const onnxgrad_tensors* handle) {
  std::vector<std::string> names;
  for (const auto& entry : tensors_in(handle, "tensors")) names.push_back(entry.first);
  return names;
}

const Tensor& tensor_named(const onnxgrad_tensors* handle, const char* name) {
  const auto found = tensors_in(handle, "tensors").find(needed(name, "name"));
  if (found == handle->tensors.end())
    fail("there is no tensor \"{}\" among {}", name, choices_for(name, names_of(handle)));
  return found->second;
}

/// The caller's memory as a tensor, once all that describes it has been checked.
Tensor wrapped(const char* name, int32_t dtype, const int64_t* shape, size_t rank, const void* data,
               size_t bytes, const std::shared_ptr<void>& owner) {
  return within(fmt::format("\"{}\"", needed(name, "name")), [&] {
    const DType type = dtype_numbered(dtype);
    if (type == DType::Undefined) fail("{} is not the number of a supported type", dtype);
    if (rank > kMaxRank) fail("its rank {} is over the limit of {}", rank, kMaxRank);
    const Shape sizes = rank == 0 ? Shape() : Shape(needed(shape, "shape"), shape + rank);
    check_shape(sizes);
    if (const size_t size = element_count(sizes) * size_of(type); size != bytes)
      fail("{} {} takes {} bytes, but {} are given", type, sizes, size, bytes);
    return Tensor(type, sizes, row_major(sizes), bytes > 0 ? needed(data, "data") : data, owner);
  });
}

Tensor copy_of(const Tensor& given) {
  Tensor copy(given.dtype(), given.shape());
  if (given.size() > 0) std::memcpy(copy.data(), given.data(), given.bytes());
  // Some languages have other values than 1 for true.
  if (copy.dtype() == DType::Bool) {
    for (uint8_t& flag : std::span(copy.data<uint8_t>(), copy.bytes())) flag = flag != 0 ? 1 : 0;
  }
  return copy;
}

}  // namespace

onnxgrad_error* c::current_error() noexcept try {
  try {
    throw;
  } catch (const Cancelled&) {
    return new onnxgrad_error{ONNXGRAD_CANCELLED, "cancelled"};
  } catch (const std::bad_alloc&) {
    return out_of_memory();
  } catch (const std::exception& error) {
    return new onnxgrad_error{ONNXGRAD_FAILED, settings::with_keys_for_flags(error.what())};
  } catch (...) {
    return new onnxgrad_error{ONNXGRAD_FAILED, "a callback threw an exception"};
  }
} catch (const std::bad_alloc&) {
  return out_of_memory();
}

Tensors c::contiguous(Tensors tensors) {
  for (auto& entry : tensors) entry.second = entry.second.contiguous();
  return tensors;
}

settings::Settings c::settings_for(const onnxgrad_options* options, const char* call,
                                   const std::vector<settings::Topic>& topics) {
  if (options == nullptr) return {};
  for (const auto& [key, own] : options->given) {
    if (std::ranges::find_first_of(own, topics) == own.end())
      fail("the option \"{}\" is not for {}", key, call);
  }
  return options->settings;
}

const char* onnxgrad_version() { return version(); }

onnxgrad_error* onnxgrad_set_threads(int32_t count) {
  return guarded([&] { set_threads(count); });
}

int32_t onnxgrad_error_code(const onnxgrad_error* error) {
  return error == nullptr ? 0 : error->code;
}

const char* onnxgrad_error_message(const onnxgrad_error* error) {
  return error == nullptr ? "" : error->message.c_str();
}

void onnxgrad_error_release(onnxgrad_error* error) {
  if (error != out_of_memory()) delete error;
}

onnxgrad_error* onnxgrad_options_create(onnxgrad_options** options) {
  return made(options, [] { return onnxgrad_options(); });
}

onnxgrad_error* onnxgrad_options_set(onnxgrad_options* options, const char* key,
                                     const char* value) {
  return guarded([&] {
    std::string name = needed(key, "key");
    std::ranges::replace(name, '-', '_');
    std::vector<std::string> names;
    std::vector<settings::Topic> topics;
    std::exception_ptr refusal;
    for (const settings::Key& each : keys_of(needed(options, "options")->settings)) {
      std::ranges::replace(names.emplace_back(each.name), '-', '_');
      if (names.back() != name) continue;
      try {
        within(key, [&] { each.set(needed(value, "value")); });
        topics.push_back(each.topic);
      } catch (const Error&) {
        refusal = std::current_exception();
      }
    }
    if (!topics.empty()) return void(options->given[name] = topics);
    if (refusal) std::rethrow_exception(refusal);
    fail("there is no option \"{}\"{}", key, did_you_mean(name, names));
  });
}

void onnxgrad_options_release(onnxgrad_options* options) { delete options; }

const void* onnxgrad_bytes_data(const onnxgrad_bytes* bytes) {
  return bytes == nullptr ? nullptr : bytes->bytes.data();
}

size_t onnxgrad_bytes_size(const onnxgrad_bytes* bytes) {
  return bytes == nullptr ? 0 : bytes->bytes.size();
}

void onnxgrad_bytes_release(onnxgrad_bytes* bytes) { delete bytes; }

size_t onnxgrad_names_count(const onnxgrad_names* names) {
  return names == nullptr ? 0 : names->names.size();
}

const char* onnxgrad_names_at(const onnxgrad_names* names, size_t index) {
  return index < onnxgrad_names_count(names) ? names->names[index].c_str() : nullptr;
}

void onnxgrad_names_release(onnxgrad_names* names) { delete names; }

onnxgrad_error* onnxgrad_tensors_create(onnxgrad_tensors** tensors) {
  return made(tensors, [] { return Tensors(); });
}

onnxgrad_error* onnxgrad_tensors_set(onnxgrad_tensors* tensors, const char* name, int32_t dtype,
                                     const int64_t* shape, size_t rank, const void* data,
                                     size_t bytes) {
  return guarded([&] {
    const Tensor copy = copy_of(wrapped(name, dtype, shape, rank, data, bytes, nullptr));
    needed(tensors, "tensors")->tensors[name] = copy;
  });
}

onnxgrad_error* onnxgrad_tensors_borrow(onnxgrad_tensors* tensors, const char* name, int32_t dtype,
                                        const int64_t* shape, size_t rank, const void* data,
                                        size_t bytes, onnxgrad_on_release release, void* context) {
  return guarded([&] {
    const std::shared_ptr<void> owner(context, [release](void* own) {
      if (release != nullptr) release(own);
    });
    const Tensor given = wrapped(name, dtype, shape, rank, data, bytes, owner);
    if (reinterpret_cast<uintptr_t>(data) % size_of(given.dtype()) != 0)
      fail("\"{}\": its data is not aligned for {}", name, given.dtype());
    needed(tensors, "tensors")->tensors[name] =
        given.dtype() == DType::Bool || bytes == 0 ? copy_of(given) : given;
  });
}

onnxgrad_error* onnxgrad_tensors_get(const onnxgrad_tensors* tensors, const char* name,
                                     int32_t* dtype, const int64_t** shape, size_t* rank,
                                     const void** data, size_t* bytes) {
  give(shape, nullptr);
  give(data, nullptr);
  return guarded([&] {
    const Tensor& tensor = tensor_named(tensors, name);
    give(dtype, static_cast<int32_t>(tensor.dtype()));
    give(shape, tensor.shape().data());
    give(rank, tensor.shape().size());
    give(data, tensor.data());
    give(bytes, tensor.bytes());
  });
}

onnxgrad_error* onnxgrad_tensors_number(const onnxgrad_tensors* tensors, const char* name,
                                        double* number) {
  return guarded([&] {
    const Tensor& tensor = tensor_named(tensors, name);
    if (tensor.size() == 0) fail("\"{}\" has no elements", name);
    *needed(number, "number") = tensor.view({}, {}, tensor.size() - 1).item();
  });
}

onnxgrad_error* onnxgrad_tensors_names(const onnxgrad_tensors* tensors, onnxgrad_names** names) {
  return made(names, [&] { return names_of(tensors); });
}

void onnxgrad_tensors_release(onnxgrad_tensors* tensors) { delete tensors; }

onnxgrad_error* onnxgrad_data_from_path(const char* path, const onnxgrad_options* options,
                                        onnxgrad_data** data) {
  return made(data, [&] {
    using settings::Topic;
    Dataset dataset = settings_for(options, "data", {Topic::Reading, Topic::Augmenting}).dataset;
    dataset.path = needed(path, "path");
    return dataset;
  });
}

onnxgrad_error* onnxgrad_data_from_tensors(const onnxgrad_tensors* tensors, onnxgrad_data** data) {
  return made(data, [&] { return tensors_in(tensors, "tensors"); });
}

void onnxgrad_data_release(onnxgrad_data* data) { delete data; }
