// Dates in a table's cells, as days since 1970, with any time of day as a fraction.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace onnxgrad::data {

/// `format` is for the date, as for strptime. Any usual form of a time of day may follow that.
std::optional<double> date_in_cell(std::string_view cell, const std::string& format);
/// The usual formats that read all of `cells`, without those that give the same days as an earlier
/// one. More than one means that the order of day and month is in doubt.
std::vector<std::string> date_formats_of(const std::vector<std::string_view>& cells);
/// As in 2024-01-31, or 2024-01-31 12:30.
std::string date_text(double days);

}  // namespace onnxgrad::data
