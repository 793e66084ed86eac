// Choosing a reader, taking rows of arrays, and numbering classes.
#include "data/samples.hpp"

#include <algorithm>
#include <cstring>
#include <set>

#include "core/fail.hpp"
#include "core/shape.hpp"
#include "core/text.hpp"
#include "data/image_folder.hpp"
#include "data/npz.hpp"
#include "data/safetensors.hpp"
#include "data/table.hpp"

namespace onnxgrad::data {
namespace {

constexpr size_t kMostResident = size_t{128} << 20;  // Of a mapped file.
constexpr size_t kMappedAround = size_t{64} << 10;   // What reading one byte of it may bring in.

bool is_safetensors(const std::filesystem::path& path) {
  return lowercase(path.extension().string()) == ".safetensors";
}

Tensor rows_of(const Tensor& array, std::span<const int64_t> rows) {
  Shape shape = array.shape();
  shape[0] = std::ssize(rows);
  Tensor batch(array.dtype(), shape);
  shape[0] = 1;
  const bool is_contiguous = array.is_contiguous();
  const size_t bytes = batch.bytes() / rows.size();
  for (int64_t i = 0; bytes > 0 && i < std::ssize(rows); ++i) {
    if (is_contiguous) {
      std::memcpy(batch.data<char>() + i * bytes, array.data<char>() + rows[i] * bytes, bytes);
    } else {
      batch.view(shape, batch.strides(), i * batch.strides()[0])
          .copy_from(array.view(shape, array.strides(), rows[i] * array.strides()[0]));
    }
  }
  return batch;
}

int64_t count_samples(const Tensors& arrays, const std::vector<std::string>& keys) {
  std::vector<std::string> names;
  const Tensors::value_type* first = nullptr;
  for (const auto& entry : arrays) {
    const auto& [name, array] = entry;
    names.push_back(name);
    if (!contains(keys, name) || array.rank() == 0) continue;
    if (first == nullptr) first = &entry;
    if (array.shape()[0] == 0) fail("\"{}\" has no samples", name);
    if (array.shape()[0] != first->second.shape()[0]) {
      fail("\"{}\" has {} samples, but \"{}\" has {}", first->first, first->second.shape()[0], name,
           array.shape()[0]);
    }
  }
  if (first == nullptr) {
    fail("it needs the arrays {}, with one row for each sample, but has {}", quoted_list(keys),
         quoted_list(names));
  }
  return first->second.shape()[0];
}

bool is_index(const std::string& name) {
  return !name.empty() && name.size() < 10 &&
         name.find_first_not_of("0123456789") == std::string::npos;
}

void refuse_options(bool are_given, const char* names, const char* kind) {
  if (are_given) fail("{} are only for {}", names, kind);
}

}  // namespace

std::vector<std::string> Wanted::keys() const {
  std::vector<std::string> names;
  for (const ValueInfo& input : inputs) names.push_back(input.name);
  names.insert(names.end(), labels.begin(), labels.end());
  return names;
}

Samples samples_of(MappedArrays arrays, const Wanted& wanted) {
  const std::vector<std::string> keys = wanted.keys();
  Samples samples{.count = count_samples(arrays.tensors, keys), .conventions = wanted.conventions};
  // The names of the others are kept, for the message about an input that is missing.
  for (auto& [name, array] : arrays.tensors) {
    if (!contains(keys, name)) array = {};
  }
  std::erase_if(arrays.files,
                [](const auto& file) { return file->bytes().size() < kMostResident; });
  samples.gather = [arrays = std::move(arrays), touched = size_t{0}](
                       std::span<const int64_t> rows, std::optional<uint64_t> /*key*/) mutable {
    Tensors batch;
    for (const auto& [name, array] : arrays.tensors) {
      batch[name] = array.rank() > 0  ? rows_of(array, rows)
                    : array.defined() ? array.clone()
                                      : array;
      touched += batch[name].bytes() + rows.size() * kMappedAround;
    }
    if (touched < kMostResident) return batch;
    touched = 0;
    for (const auto& file : arrays.files) file->release_pages();
    return batch;
  };
  return samples;
}

Samples open_samples(const Dataset& dataset, const Wanted& wanted) {
  const std::filesystem::path& path = dataset.path;
  return within(path.string(), [&] {
    std::error_code ignored;
    const bool is_folder = std::filesystem::is_directory(path, ignored);
    if (!is_folder) const MappedFile exists(path);
    refuse_options(!is_folder && (!dataset.image_size.empty() || !dataset.mean.empty() ||
                                  !dataset.std.empty() || dataset.flip || dataset.crop),
                   "image_size, mean, std, flip and crop", "folders of images");
    if (!is_folder && !holds_arrays(path)) return open_table(dataset, wanted);
    refuse_options(!dataset.label.empty() || !dataset.ignore.empty() || dataset.separator != '\0' ||
                       dataset.decimal != '\0',
                   "label, ignore, separator and decimal", "CSV files");
    if (is_folder) return open_image_folder(dataset, wanted);
    if (!is_safetensors(path)) return samples_of(map_npz(path, wanted.keys(), true), wanted);
    const auto file = std::make_shared<const MappedFile>(path);
    return samples_of({parse_safetensors(file->bytes(), file).tensors, {file}}, wanted);
  });
}

std::vector<std::string> classes_for(std::vector<std::string> names, const Wanted& wanted) {
  const std::vector<std::string>& known = wanted.conventions.classes;
  const std::set<std::string> lookup(known.begin(), known.end());
  const auto unknown =
      std::ranges::find_if(names, [&](const std::string& name) { return !lookup.contains(name); });
  if (unknown == names.end()) return known;
  if (!wanted.is_training && !known.empty())
    fail("the class \"{}\" is not one of the model's: {}", *unknown, choices_for(*unknown, known));

  const bool are_numbers = std::ranges::all_of(names, is_index);
  std::ranges::sort(names, {}, [&](const std::string& name) {
    return std::pair(are_numbers ? std::stoi(name) : 0, name);
  });
  if (!wanted.outputs) return names;
  const int64_t room = std::max<int64_t>(*wanted.outputs, 2);
  if (are_numbers && std::stoi(names.back()) < room) {
    std::vector<std::string> numbered(std::stoi(names.back()) + 1);
    for (size_t i = 0; i < numbered.size(); ++i) numbered[i] = std::to_string(i);
    for (const std::string& name : names) numbered[std::stoi(name)] = name;
    const auto is_kept = [&](const std::string& name) { return numbered[std::stoi(name)] == name; };
    if (std::ranges::all_of(names, is_kept)) return numbered;
  }
  if (std::ssize(names) > room) {
    fail(
        "it has {0} classes, {1}, but the model has {2} outputs: give it a new head, with "
        "--classes {0} or replace_head",
        names.size(), quoted_list(names), *wanted.outputs);
  }
  if (std::ssize(names) < room && !wanted.is_training) {
    fail("it has the classes {}, but the model has {} outputs, and does not say which is which",
         quoted_list(names), *wanted.outputs);
  }
  return names;
}

}  // namespace onnxgrad::data

bool onnxgrad::holds_arrays(const std::filesystem::path& path) {
  std::error_code ignored;
  return !std::filesystem::is_directory(path, ignored) &&
         !contains(std::array{".csv", ".tsv", ".txt", ".tab", ".psv", ".data", ".dat"},
                   lowercase(path.extension().string()));
}

onnxgrad::Tensors onnxgrad::read_arrays(const std::filesystem::path& path,
                                        const std::vector<std::string>& needed) {
  return data::is_safetensors(path) ? data::read_safetensors(path).tensors : read_npz(path, needed);
}
