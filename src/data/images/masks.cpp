// A mask's pixel has a value: a grey level, an index into its palette, or a colour. All masks are
// read once, to see which values there are, and so what they mean.
#include "data/images/masks.hpp"

#include <algorithm>
#include <charconv>
#include <mutex>
#include <numeric>
#include <regex>
#include <set>

#include "core/checksum.hpp"
#include "core/fail.hpp"
#include "core/interrupt.hpp"
#include "core/shape.hpp"
#include "core/text.hpp"
#include "core/thread_pool.hpp"
#include "data/classes.hpp"
#include "data/images/resample.hpp"
#include "onnxgrad/threads.hpp"

namespace onnxgrad::data {
namespace {

namespace fs = std::filesystem;

using MaskValue = uint32_t;
constexpr MaskValue kColour = 1 << 24;  // Marks a value that is 0xRRGGBB.
constexpr MaskValue kVoidIndex = 255, kVoidColour = kColour | 0xE0E0C0;  // As in Pascal VOC.
constexpr size_t kMostMaskValues = 4096;

/// How a pixel becomes a value.
enum class MaskForm : uint8_t {
  Levels,
  Colours,
  Blurred,  // Black and white, with the greys that JPEG or smoothing leaves along edges.
};

std::string value_text(MaskValue value) {
  return value >= kColour ? fmt::format("#{:06x}", value - kColour) : std::to_string(value);
}

MaskValue parse_value(const std::string& text) {
  const bool is_colour = text.starts_with('#');
  MaskValue value = 0;
  const char* const end = text.data() + text.size();
  const auto [stop, error] =
      std::from_chars(text.data() + (is_colour ? 1 : 0), end, value, is_colour ? 16 : 10);
  if (error != std::errc() || stop != end || value >= kColour)
    fail("\"{}\" is no value of a mask, such as 255 or #e0e0c0", text);
  return is_colour ? value | kColour : value;
}

struct MaskPixel {
  MaskValue level, colour;
  bool operator==(const MaskPixel&) const = default;
  bool operator<(const MaskPixel& other) const {
    return std::pair(level, colour) < std::pair(other.level, other.colour);
  }

  bool is_grey() const { return (colour & 0xFF) * 0x010101 == colour - kColour; }
  MaskValue value(MaskForm form) const {
    return form == MaskForm::Levels      ? level
           : form == MaskForm::Colours   ? colour
           : (colour >> 8 & 0xFF) >= 128 ? 255
                                         : 0;
  }
};

class MaskImage {
 public:
  explicit MaskImage(const fs::path& file) : image_(read_image(file)) {
    if (image_.orientation == 1) return;
    const std::vector<float> upright = resample(image_, {}, {}, size().height, size().width, false);
    for (size_t i = 0; i < image_.pixels.size(); ++i)
      image_.pixels[i] = static_cast<uint8_t>(std::lround(upright[i]));
    for (size_t i = 0; i < image_.deep_pixels.size(); ++i)
      image_.deep_pixels[i] = static_cast<uint16_t>(std::lround(upright[i] * 257));
  }

  ImageSize size() const { return image_.whole; }
  bool is_indexed() const { return image_.is_indexed; }
  MaskPixel operator[](int64_t index) const {
    if (image_.pixels.empty()) {
      const uint16_t* own = &image_.deep_pixels[index * Image::kChannels];
      return {own[0], kColour | (own[0] & 0xFF00U) << 8 | (own[1] & 0xFF00U) | own[2] >> 8U};
    }
    const uint8_t* own = &image_.pixels[index * Image::kChannels];
    return {own[image_.is_indexed ? 3 : 0], kColour | own[0] << 16U | own[1] << 8U | own[2]};
  }

 private:
  Image image_;
};

/// Such as "city/a" for city/a.jpg, and for a mask, also for city/a_mask.png.
std::string pairing_name(const fs::path& file, const fs::path& folder) {
  return folded(fs::path(file).replace_extension().lexically_relative(folder).generic_string());
}

std::vector<fs::path> pair_masks(const ImageFiles& images, const ImageFiles& masks) {
  std::map<std::string, fs::path> by_name;
  for (const fs::path& mask : masks.files) {
    // Beside a JPEG copy, the PNG is the exact one.
    fs::path& chosen = by_name[pairing_name(mask, masks.root)];
    if (chosen.empty() || lowercase(mask.extension().string()) == ".png") chosen = mask;
  }
  std::vector<fs::path> paired;
  for (const fs::path& image : images.files) {
    const std::string name = pairing_name(image, images.root);
    constexpr std::array kEnds{"",     "_mask",         ".mask",  "-mask",
                               "_seg", "_segmentation", "_label", "_gt"};
    const auto* end = std::ranges::find_if(
        kEnds, [&](const char* each) { return by_name.contains(name + each); });
    if (end == kEnds.end())
      fail("{} has no mask of its name in {}", image.string(), masks.root.string());
    paired.push_back(by_name.at(name + *end));
  }
  return paired;
}

/// What the pixels of all masks are.
struct MaskSurvey {
  MaskSurvey(const ImageFiles& images, const std::vector<fs::path>& masks) {
    std::mutex mutex;
    std::vector<uint32_t> checksums(masks.size());
    run_without_pool(std::ssize(masks), get_threads(), [&](size_t i) {
      poll_interrupt();
      const MaskImage mask(masks[i]);
      if (!images.sizes.empty() && images.sizes[i].height > 0 &&
          !mask.size().is_shaped_like(images.sizes[i])) {
        fail("{} is {} by {}, but its image is {} by {}", masks[i].string(), mask.size().height,
             mask.size().width, images.sizes[i].height, images.sizes[i].width);
      }
      std::map<MaskPixel, int64_t> own;
      auto last = own.end();
      for (int64_t at = 0, count = mask.size().height * mask.size().width;
           at < count && own.size() <= kMostMaskValues; ++at) {
        if (last == own.end() || last->first != mask[at]) last = own.try_emplace(mask[at]).first;
        ++last->second;
      }
      const std::lock_guard lock(mutex);
      for (const auto& [pixel, count] : own) {
        if (counts.size() <= kMostMaskValues) counts[pixel] += count;
        has_colours = has_colours || (!mask.is_indexed() && !pixel.is_grey());
        checksums[i] = crc_of(fmt::format("{} {};", pixel.level, count), checksums[i]);
      }
    });
    checksum = crc_of(Tensor::from({std::ssize(checksums)}, checksums));
  }

  MaskForm form() const {
    int64_t all = 0, extreme = 0, between = 0;
    std::set<MaskValue> levels;
    for (const auto& [pixel, count] : counts) {
      const auto [darkest, lightest] =
          std::minmax({pixel.colour & 0xFF, pixel.colour >> 8 & 0xFF, pixel.colour >> 16 & 0xFF});
      all += count;
      extreme += lightest < 16 || darkest >= 240 ? count : 0;
      between += darkest >= 232 && darkest < 255 ? 1 : 0;
      levels.insert(pixel.level);
    }
    if (between >= 3 && 10 * extreme >= 8 * all) return MaskForm::Blurred;
    // An index means nothing if the files' palettes differ, as they do after a PNG optimizer.
    const bool are_palettes_alike =
        levels.size() == counts.size() ||
        std::ranges::all_of(counts, [](const auto& entry) { return entry.first.level > 255; });
    return has_colours || !are_palettes_alike ? MaskForm::Colours : MaskForm::Levels;
  }

  std::map<MaskPixel, int64_t> counts;
  bool has_colours = false;
  uint32_t checksum = 0;
};

/// Takes the colour off each line of a classes.txt, if all have one at their start or their end.
std::vector<MaskValue> take_colours(std::vector<std::string>& lines) {
  const std::string gap = "[ \t,;:=]+", byte = "([01]?\\d?\\d|2[0-4]\\d|25[0-5])",
                    colour = fmt::format("(?:(#[0-9a-fA-F]{{6}})|{0}{1}{0}{1}{0})", byte, gap);
  const std::regex first("^" + colour + gap), last(gap + colour + ":*$");
  std::vector<MaskValue> colours;
  std::vector<std::string> names;
  for (const std::string& line : lines) {
    std::smatch match;
    if (line.size() > 200 ||
        (!std::regex_search(line, match, first) && !std::regex_search(line, match, last)))
      return {};
    const auto part = [&](int index) { return static_cast<MaskValue>(std::stoi(match[index])); };
    colours.push_back(match[1].matched ? parse_value(match[1])
                                       : kColour | part(2) << 16U | part(3) << 8U | part(4));
    names.push_back(match.prefix().str() + match.suffix().str());
  }
  lines = names;
  return colours;
}

/// The value of each class, in data that the model has not seen. `found` are sorted.
std::vector<MaskValue> class_values_in(std::vector<MaskValue> found, MaskForm form, size_t named,
                                       int64_t outputs) {
  if (form == MaskForm::Colours) {
    std::erase(found, kVoidColour);
    return found;
  }
  if (std::ranges::all_of(found, [](MaskValue value) { return value == 0 || value == 255; }) &&
      named <= 2 && contains(found, 255))
    return {0, 255};
  const size_t count = found.size() - std::ranges::count(found, kVoidIndex);
  const MaskValue highest = count == 0                   ? 0
                            : found.back() == kVoidIndex ? found[count - 1]
                                                         : found.back();
  // Levels that are spread out, such as 0, 128 and 255, are each a class, and no positions.
  if (highest >= std::max<size_t>({named, 3 * count, 24, static_cast<size_t>(outputs)}))
    return found;
  const bool counts_from_one =
      count > 1 && found[0] == 1 && highest == (named > 0 ? named : static_cast<size_t>(outputs));
  std::vector<MaskValue> values(std::max<size_t>({highest + (counts_from_one ? 0 : 1), named, 2}));
  std::iota(values.begin(), values.end(), counts_from_one ? 1 : 0);
  return values;
}

void write_mask(const MaskImage& mask, MaskForm form, const std::map<MaskValue, int32_t>& classes,
                const Placement& placement, int32_t* labels) {
  // The mask's pixel under the centre of each of the input's, or -1 in a margin.
  const auto nearest = [](int64_t count, int64_t size, const auto& to_image) {
    std::vector<int64_t> indices;
    for (int64_t i = 0; i < count; ++i) {
      const double at = to_image((static_cast<double>(i) + 0.5) / static_cast<double>(count));
      indices.push_back(at >= 0 && at < 1 ? static_cast<int64_t>(at * static_cast<double>(size))
                                          : -1);
    }
    return indices;
  };
  const std::vector<int64_t> columns = nearest(placement.input.width, mask.size().width,
                                               [&](double x) { return placement.to_image_x(x); });
  auto last = classes.end();
  for (const int64_t row : nearest(placement.input.height, mask.size().height,
                                   [&](double y) { return placement.to_image_y(y); })) {
    for (const int64_t column : columns) {
      const MaskValue value = row < 0 || column < 0
                                  ? ~MaskValue{0}
                                  : mask[row * mask.size().width + column].value(form);
      if (last == classes.end() || last->first != value) last = classes.find(value);
      *labels++ = last != classes.end() ? last->second : kIgnoredPixel;
    }
  }
}

/// The class of each value. It also sets the classes, and their values, in `preprocessing`.
std::map<MaskValue, int32_t> classes_of_values(const std::vector<MaskValue>& found, MaskForm form,
                                               std::vector<std::string> names,
                                               const std::vector<MaskValue>& colours,
                                               const Wanted& wanted, Preprocessing& preprocessing) {
  std::vector<MaskValue> values;
  for (const std::string& text : preprocessing.mask_values) values.push_back(parse_value(text));
  const auto unknown = [&] {
    return std::ranges::find_if(found, [&](MaskValue value) {
      return !contains(values, value) && value != kVoidIndex && value != kVoidColour;
    });
  };
  const bool has_other_names =
      !names.empty() && names != preprocessing.classes && names.size() >= values.size();
  std::vector<int64_t> positions(values.size());
  std::iota(positions.begin(), positions.end(), 0);
  if (values.empty() || (wanted.is_training && (unknown() != found.end() || has_other_names))) {
    const bool are_listed = form == MaskForm::Colours && !colours.empty();
    values = are_listed ? colours
                        : class_values_in(found, form, names.size(), wanted.outputs.value_or(0));
    // Black and one colour can only be the background and the rest.
    if (form == MaskForm::Colours && !are_listed && !names.empty() &&
        (values.size() != 2 || values[0] != kColour))
      fail(
          "classes.txt does not say which colour each class has: add that to each line, as in \"{} "
          "{}\"",
          names.back(), value_text(found.back()));
    if (!names.empty() && names.size() != values.size())
      fail("classes.txt has {} names, but the masks have {} classes", names.size(), values.size());
    // A number as a class's name would be taken for its label.
    const bool are_positions = !values.empty() && values.back() <= values.size();
    for (size_t i = 0; i < values.size() && names.size() < values.size() && !are_positions; ++i)
      names.push_back(value_text(values[i] <= 255 ? kColour | values[i] * 0x010101 : values[i]));
    ClassPositions chosen = classes_by_position(names, std::ssize(values), "segmentation", wanted);
    preprocessing.classes = chosen.classes;
    positions = chosen.positions;
    preprocessing.mask_values.clear();
    for (size_t i = 0; i < values.size() && values.size() == chosen.classes.size(); ++i)
      preprocessing.mask_values.push_back(value_text(
          values[(std::ranges::find(positions, i) - positions.begin()) % values.size()]));
  }
  std::map<MaskValue, int32_t> classes;
  for (size_t i = 0; i < values.size(); ++i) {
    if (positions[i] >= 0) classes[values[i]] = static_cast<int32_t>(positions[i]);
  }
  for (const MaskValue value : found) {
    if (!classes.contains(value) && value != kVoidIndex && value != kVoidColour)
      fail(
          "the masks have the value {0}, which is none of the model's {1} classes. Training gives "
          "it a head for "
          "these masks, and --ignore '{0}' leaves the value out",
          value_text(value), preprocessing.classes.size());
  }
  return classes;
}

}  // namespace

std::optional<LabelledImages> open_masks(const Dataset& dataset, const Wanted& given) {
  Wanted wanted = given;
  if (wanted.outputs == 1) wanted.outputs = 2;  // One logit stands for two classes.
  const Part part = images_of(dataset.path, wanted.is_for_validation);
  ImageFiles masks{beside_images(part.folder, kMaskFolders)};
  if (!masks.root.empty()) masks.add_all(masks.root);
  if (masks.files.empty()) return std::nullopt;
  LabelledImages data{
      {part.folder},
      {},
      {.has_validation_part = part.has_validation, .preprocessing = wanted.preprocessing}};
  data.images.add_all(part.folder);
  if (data.images.files.empty()) fail("{} has no images", part.folder.string());
  const std::vector<fs::path> paired = pair_masks(data.images, masks);
  if (!wanted.inputs.empty()) data.images.check();

  const MaskSurvey survey(data.images, paired);
  std::vector<std::string> names =
      listed_class_names({dataset.path, masks.root, part.folder.parent_path(),
                          part.folder.parent_path().parent_path()});
  const std::vector<MaskValue> colours = take_colours(names);
  const bool are_all_listed = std::ranges::all_of(survey.counts, [&](const auto& entry) {
    return contains(colours, entry.first.colour) || entry.first.colour == kVoidColour;
  });
  const MaskForm form = are_all_listed ? MaskForm::Colours : survey.form();
  std::set<MaskValue> found;
  for (const auto& entry : survey.counts) found.insert(entry.first.value(form));
  const bool is_lossy = std::ranges::any_of(paired, [](const fs::path& file) {
    return lowercase(file.extension().string()).starts_with(".j");
  });
  if (form != MaskForm::Blurred &&
      (is_lossy ? found.size() > 2
                : found.size() > (form == MaskForm::Colours ? 256 : kMostMaskValues)))
    fail(
        "the masks have {} or more values, as if JPEG or smoothing had blurred them: save them as "
        "PNG, with one colour for each class",
        found.size());
  for (const std::string& text : dataset.ignore) found.erase(parse_value(text));
  if (wanted.is_training && found.size() < 2)
    fail("all pixels of the masks have the same value, so there is nothing to tell apart");
  auto classes = classes_of_values({found.begin(), found.end()}, form, names, colours, wanted,
                                   data.samples.preprocessing);
  for (const std::string& text : dataset.ignore) classes.erase(parse_value(text));

  data.labels.new_batch = [](int64_t samples, ImageSize input) {
    return Tensor(DType::Int32, {samples, input.height, input.width});
  };
  data.labels.write = [paired, form, classes](const Tensor& batch, int64_t sample, size_t file,
                                              const Placement& placement) {
    write_mask(MaskImage(paired[file]), form, classes, placement,
               batch.data<int32_t>() + sample * batch.strides()[0]);
  };
  data.labels.checksum = survey.checksum;
  const std::vector<std::string>& all = data.samples.preprocessing.classes;
  data.labels.summary = fmt::format(" with masks of {} classes ({})", all.size(), quoted_list(all));
  for (const MaskValue value : found) {
    if (!classes.contains(value))
      data.labels.summary += fmt::format(", where {} counts for nothing", value_text(value));
  }
  return data;
}

}  // namespace onnxgrad::data
