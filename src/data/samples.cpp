// Chooses the reader for a path: an image folder, texts, CSV, safetensors or .npz.
#include "data/samples.hpp"

#include "core/fail.hpp"
#include "core/shape.hpp"
#include "core/text.hpp"
#include "data/arrays/npz.hpp"
#include "data/arrays/safetensors.hpp"
#include "data/images/image_folder.hpp"
#include "data/tables/table.hpp"

namespace onnxgrad::data {
namespace {

bool is_safetensors(const std::filesystem::path& path) {
  return lowercase(path.extension().string()) == ".safetensors";
}

/// Only the header is read through the mapping.
Arrays open_safetensors(const std::filesystem::path& path, const std::vector<std::string>& needed) {
  Arrays arrays{{}, std::make_shared<const InputFile>(path)};
  const MappedFile mapped(path);
  for (const auto& [name, array] : parse_safetensors(mapped.bytes(), nullptr, needed).tensors) {
    arrays.tensors[name] = {};
    if (contains(needed, name))
      arrays.add_stored(name, array.dtype(), array.shape(),
                        array.data<char>() - mapped.bytes().data());
  }
  return arrays;
}

bool holds_table(const std::filesystem::path& path) {
  return contains(std::array{".csv", ".tsv", ".txt", ".tab", ".psv", ".data", ".dat"},
                  lowercase(path.extension().string()));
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

Samples open_samples(const Dataset& dataset, const Wanted& wanted) {
  const std::filesystem::path& path = dataset.path;
  return within(path.string(), [&] {
    std::error_code ignored;
    const bool is_folder = std::filesystem::is_directory(path, ignored);
    if (!is_folder) const InputFile exists(path);
    refuse_options(!is_folder && (!dataset.image_size.empty() || !dataset.mean.empty() ||
                                  !dataset.std.empty() || dataset.flip || dataset.crop),
                   "image_size, mean, std, flip and crop", "folders of images");
    const bool is_text = !is_folder && !holds_arrays(path);
    if (is_text && (wanted.has_tokenizer || !holds_table(path))) {
      if (!wanted.read_text) fail("it holds texts, but the model has no input \"input_ids\"");
      return wanted.read_text(dataset, wanted);
    }
    refuse_options(!dataset.text.empty() || dataset.max_length, "text and max_length",
                   "texts, and a model with a tokenizer.json");
    if (is_text) return open_table(dataset, wanted);
    refuse_options(!dataset.label.empty() || !dataset.ignore.empty() || dataset.separator != '\0' ||
                       dataset.decimal != '\0',
                   "label, ignore, separator and decimal", "CSV files");
    if (is_folder) return open_image_folder(dataset, wanted);
    return samples_of(is_safetensors(path) ? open_safetensors(path, wanted.keys())
                                           : open_npz(path, wanted.keys(), true),
                      wanted);
  });
}

}  // namespace onnxgrad::data

bool onnxgrad::holds_arrays(const std::filesystem::path& path) {
  std::error_code ignored;
  return !std::filesystem::is_directory(path, ignored) && !data::holds_table(path) &&
         !contains(std::array{".jsonl", ".ndjson", ".json", ".md"},
                   lowercase(path.extension().string()));
}

onnxgrad::Tensors onnxgrad::read_arrays(const std::filesystem::path& path,
                                        const std::vector<std::string>& needed) {
  return data::is_safetensors(path) ? data::read_safetensors(path, needed).tensors
                                    : read_npz(path, needed);
}
