// The first bytes of files that people mistake for models and data.
#include "core/file_kinds.hpp"

#include "core/fail.hpp"
#include "core/text.hpp"

namespace onnxgrad {

void refuse_other_kinds(std::string_view bytes, std::string_view wanted) {
  using namespace std::string_view_literals;
  if (bytes.empty()) fail("it is empty, and so not {}", wanted);
  const std::string_view head = bytes.substr(0, 512);
  const auto has = [&](std::string_view mark, size_t at = 0) {
    return head.size() > at && head.substr(at).starts_with(mark);
  };
  const auto refuse = [&](bool is_so, std::string_view kind, std::string_view advice = "") {
    if (is_so && kind != wanted) fail("it is {}, not {}{}", kind, wanted, advice);
  };
  const bool is_model = wanted == kOnnxFile, is_zip = has("PK\x03\x04");
  const std::string page = lowercase(trimmed(head).substr(0, 16));
  refuse(has("version https://git-lfs"), "a Git LFS pointer", ": run `git lfs pull`");
  refuse(page.starts_with("<!doctype html") || page.starts_with("<html"), "a web page",
         ": download the file itself, and not the page that shows it");
  refuse((is_zip && head.find("/data.pkl") != std::string_view::npos) ||
             has("\x8a\x0a\x6c\xfc\x9c\x46", 2),
         "a PyTorch file", is_model ? ": export it with torch.onnx.export" : "");
  refuse(is_zip && (head.find("[Content_Types].xml") != std::string_view::npos ||
                    has("docProps/", 30) || has("xl/", 30)),
         "an Excel or Office file", is_model ? "" : ": save it as CSV");
  refuse(is_zip && head.find(".npy") != std::string_view::npos, kNpzFile);
  refuse(is_zip && wanted != kNpzFile, "a zip archive", ": unpack it first");
  refuse(has("\x93NUMPY"), "one .npy array",
         is_model ? "" : ": arrays need names, so write them with numpy.savez");
  refuse(has("\0\0\0\0{\""sv, 4), kSafetensorsFile,
         is_model ? ": it has weights, but no graph" : "");
  if (wanted == kSafetensorsFile && has("{", 8)) return;  // Its first bytes can be anything.
  refuse(has("\x80\x02") || has("\x80\x03") || has("\x80\x04") || has("\x80\x05"),
         "a Python pickle");
  refuse(has("\x1f\x8b\x08"), "a gzip archive", ": unpack it first");
  refuse(has("\x89HDF"), "an HDF5 or Keras file", is_model ? ": convert it with tf2onnx" : "");
  refuse(has("TFL3", 4), "a TensorFlow Lite file");
  refuse(has("ORTM", 4), "in ONNX Runtime's own format");
  refuse(has("GGUF"), "a GGUF file");
  refuse(has("\xff\xd8\xff") || has("\x89PNG") || (has("RIFF") && has("WEBP", 8)), kImageFile);
}

}  // namespace onnxgrad
