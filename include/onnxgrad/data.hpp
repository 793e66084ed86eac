// Data to train and evaluate on.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <variant>

#include "onnxgrad/options.hpp"
#include "onnxgrad/tensor.hpp"

#pragma GCC visibility push(default)
namespace onnxgrad {

/// Gives the next batch of one pass over the data, or nothing at its end.
using NextBatch = std::function<std::optional<Tensors>()>;
/// Starts a pass. It is called once for each epoch.
using Batches = std::function<NextBatch()>;

/// A file of arrays, a table, texts or images, and how to read it. What is left open comes from the
/// model, which remembers how it was trained.
struct Dataset {
  std::filesystem::path path;

  std::vector<std::string> label{}, ignore{};
  char separator = '\0', decimal = '\0';
  std::vector<int64_t> image_size{};
  std::vector<double> mean{}, std{};
  bool flip = false, crop = false;
  std::vector<std::string> text{};
  std::optional<int64_t> max_length{};
  std::optional<int64_t> window{};
  /// A table in memory, as CSV with a header and decimal points. `path` then only names it.
  std::shared_ptr<const std::string> table{};

  template <class Schema>
  void describe(Schema& schema) {
    schema.topic(OptionTopic::Reading);
    schema.add("path", path,
               "A file of arrays, a table, a file of texts, or images with their classes, masks or "
               "boxes.",
               {.key = "-", .is_positional = true, .is_required = true});
    schema.add("label", label,
               "CSV and text: the columns or keys that hold the labels. By default, those that the "
               "model was trained on, or the one called "
               "label, labels or target.");
    schema.add("ignore", ignore,
               "CSV: columns to leave out. Masks: values or colours, such as #e0e0c0, that count "
               "for nothing.");
    schema.add("separator", separator, "CSV: such as ';' or tab. By default, the file shows it.");
    schema.add("decimal", decimal, "CSV: the decimal mark. By default, the file shows it.");
    schema.add(
        "window", window,
        "A series in time: the steps of a sample, if the model leaves that open. By default, 32.",
        {.least = 1});
    schema.add(
        "image_size", image_size,
        "Images: height and width, or one number, if the model leaves them open. By default, as "
        "its config asks, or else 224, or for masks and boxes as suits the images.");
    schema.add("mean", mean,
               "Images: pixels from 0 to 1 become (pixel - mean) / std. One number, or one for "
               "each channel. By default, what the model expects.");
    schema.add("std", std, "Images: the deviation that goes with mean.");
    schema.add("text", text,
               "Text: the keys or columns that hold the texts, such as a prompt and then its "
               "completion. By default, the usual ones.");
    schema.add(
        "max_length", max_length,
        "Text: cut each sample to this many tokens. By default, as suits the model, up to 2048.",
        {.least = 2});
    schema.topic(OptionTopic::Augmenting);
    schema.add("flip", flip, "Images: mirror half of them while training.");
    schema.add("crop", crop, "Images: take a random part of each while training.");
  }
};

/// Whole arrays with one row for each sample, a path as in a Dataset, batches, or a Dataset.
using Data = std::variant<Tensors, std::filesystem::path, Batches, Dataset>;

/// Arrays of types that a tensor cannot hold, such as strings, are left out, unless they are in
/// `needed`, which is an error.
Tensors read_npz(const std::filesystem::path& path, const std::vector<std::string>& needed = {});
/// The same, or by its extension a .safetensors file, whose arrays must not be written.
Tensors read_arrays(const std::filesystem::path& path, const std::vector<std::string>& needed = {});
/// NumPy has no bfloat16 or 8-bit floats, so those are written as float32.
void write_npz(const std::filesystem::path& path, const Tensors& arrays);

/// Whether `path` is for `read_arrays`: it is no folder, table, text or image.
bool holds_arrays(const std::filesystem::path& path);

}  // namespace onnxgrad
#pragma GCC visibility pop
