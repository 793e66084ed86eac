// A window is a view whose stride from one sample to the next is one row.
#include "data/tables/windows.hpp"

#include <cmath>

#include "core/checksum.hpp"
#include "core/fail.hpp"
#include "data/arrays/arrays.hpp"

namespace onnxgrad::data {

std::optional<WindowShape> window_shape(const ValueInfo& input, int64_t columns, int64_t steps,
                                        bool may_be_flat) {
  if (!input.shape || columns == 0 || !is_float(input.dtype)) return std::nullopt;
  Shape sizes;  // 0 for an open axis.
  for (const Dimension& size : *input.shape)
    sizes.push_back(
        std::holds_alternative<int64_t>(size) ? std::max<int64_t>(std::get<int64_t>(size), 0) : 0);
  if (sizes.size() == 2 && may_be_flat && sizes[1] > 0 && sizes[1] % columns == 0)
    return WindowShape{sizes[1] / columns, WindowShape::Flat};
  if (sizes.size() != 3 || (sizes[1] != columns && sizes[2] != columns)) return std::nullopt;
  const int64_t fixed = sizes[sizes[2] == columns ? 1 : 2];
  return WindowShape{fixed > 0 ? fixed : steps,
                     sizes[2] == columns ? WindowShape::StepsFirst : WindowShape::ColumnsFirst};
}

void carry_forward(const Tensor& values) {
  std::vector<double> all = values.to_vector<double>();
  const size_t width = all.size() / values.shape()[0];
  for (size_t i = width; i < all.size(); ++i) all[i] = std::isnan(all[i]) ? all[i - width] : all[i];
  for (size_t i = all.size() - width; i-- > 0;)
    all[i] = std::isnan(all[i]) ? all[i + width] : all[i];
  values.copy_from(Tensor::from(values.shape(), all));
}

Samples windows_of(const Series& series, WindowShape shape, const Wanted& wanted) {
  const int64_t rows = series.values.shape()[0], width = series.values.size() / rows,
                steps = shape.steps;
  const int64_t ahead = series.labels.defined() ? series.horizon : 0,
                count = rows - steps - ahead + 1;
  if (count < 1) fail("a window needs {} rows, but it has {}", steps + ahead, rows);
  Tensors arrays;
  arrays[wanted.inputs[0].name] =
      shape.layout == WindowShape::Flat ? series.values.view({count, steps * width}, {width, 1})
      : shape.layout == WindowShape::StepsFirst
          ? series.values.view({count, steps, width}, {width, width, 1})
          : series.values.view({count, width, steps}, {width, 1, width});
  if (series.labels.defined()) {
    const int64_t labels = series.labels.size() / rows, each = labels * std::max<int64_t>(ahead, 1);
    const int64_t first = (ahead > 0 ? steps : steps - 1) * labels;
    arrays[wanted.labels[0]] = each == 1 ? series.labels.view({count}, {1}, first)
                                         : series.labels.view({count, each}, {labels, 1}, first);
  }
  Samples samples = samples_of({arrays}, wanted);
  samples.checksum = [series] {
    return crc_of(series.values, series.labels.defined() ? crc_of(series.labels) : 0);
  };
  samples.time_order = 1;
  samples.overlap = std::max<int64_t>(ahead - 1, 0);
  return samples;
}

}  // namespace onnxgrad::data
