// Builds a self-contained HTML page, with no other files and no script. All given text is escaped.
#pragma once

#include <string>
#include <vector>

#include "train/fit/fit_place.hpp"

namespace onnxgrad::html {

struct Curve {
  std::string name;
  std::vector<std::pair<double, double>> points{};  // Those that are not finite are left out.
};

struct Chart {
  std::string title, x_name;
  std::vector<Curve> curves;
  bool in_powers_of_two = false;
};

using Rows = std::vector<std::vector<std::string>>;

/// An SVG line chart, or "" if it has no points.
std::string chart(const Chart& chart);
/// The first `text_columns` are aligned left, and the others right, as numbers.
std::string table(const std::vector<std::string>& header, const Rows& rows, size_t text_columns);
/// The bytes of JPEG files, side by side, over some lines of text.
std::string figure(const std::vector<std::string>& jpegs, const std::vector<std::string>& lines);
std::string confusion_matrix(const Confusion& confusion, const std::vector<std::string>& names);

/// `contents` is HTML from the functions above. A section with no contents gives "".
std::string section(const std::string& title, const std::string& note, const std::string& contents);
std::string page(const std::string& title, const std::string& contents);

}  // namespace onnxgrad::html
