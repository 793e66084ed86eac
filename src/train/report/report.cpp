// The report's contents. Curves stay within kMostSpans points by merging neighbours in pairs, and
// kernels are timed only on step 0 and at powers of two.
#include "train/report/report.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

#include "core/platform/files.hpp"
#include "train/report/findings_page.hpp"
#include "train/report/html.hpp"

namespace onnxgrad {
namespace {

constexpr size_t kMostSpans = 600, kMostKernels = 40;
constexpr double kMiB = 1 << 20;

html::Curve by_epoch(const std::vector<Metrics>& history, const std::string& metric,
                     const char* name) {
  html::Curve curve{name};
  for (const Metrics& metrics : history) {
    if (metrics.contains(metric))
      curve.points.emplace_back(metrics.at("epoch"), metrics.at(metric));
  }
  return curve;
}

std::string epoch_table(const std::vector<Metrics>& history) {
  std::vector<std::string> header{"epoch"};
  for (const Metrics& metrics : history) {
    for (const auto& entry : metrics) {
      if (!contains(header, entry.first)) header.push_back(entry.first);
    }
  }
  html::Rows rows;
  for (const Metrics& metrics : history) {
    auto& row = rows.emplace_back();
    for (const std::string& name : header) {
      const int digits =
          name == "epoch" || name == "loss_scale" || name.ends_with("_steps") ? 12 : 4;
      row.push_back(metrics.contains(name) ? fmt::format("{:.{}g}", metrics.at(name), digits) : "");
    }
  }
  return html::table(header, rows, 0);
}

}  // namespace

bool Report::wants_times() const {
  return steps_ == 0 || std::has_single_bit(static_cast<uint64_t>(steps_));
}

void Report::add_step(double loss, double lr, double loss_scale) {
  if (wants_times()) add_times();
  ++steps_;
  if (!std::isfinite(loss)) return;
  const auto join = [](Span& span, const Span& more) {
    span = {span.steps + more.steps, span.place + more.place, span.loss + more.loss,
            span.lr + more.lr, span.scale_exponent + more.scale_exponent};
  };
  if (spans_.size() == kMostSpans && spans_.back().steps >= steps_per_span_) {
    for (size_t i = 0; i < kMostSpans / 2; ++i) join(spans_[i] = spans_[2 * i], spans_[2 * i + 1]);
    spans_.resize(kMostSpans / 2);
    steps_per_span_ *= 2;
  }
  if (spans_.empty() || spans_.back().steps >= steps_per_span_) spans_.emplace_back();
  join(spans_.back(), {1, static_cast<double>(state_.steps), loss, lr, std::log2(loss_scale)});
}

void Report::add_times() {
  // The first step finds all memory cold, so it counts only while it is the only one.
  if (steps_ == 1) {
    kernels_.clear();
    timed_steps_ = 0;
  }
  ++timed_steps_;
  for (const KernelTime& kernel : state_.runner.kernel_times()) {
    auto& [sum, calls] =
        kernels_
            .try_emplace(kernel.kernel + kernel.computes,
                         KernelTotal{{kernel.kernel, kernel.computes, kernel.origin, 0, 0, 0}, 0})
            .first->second;
    sum.seconds += kernel.seconds;
    sum.flops += kernel.flops;
    sum.bytes += kernel.bytes;
    sum.held_bytes = std::max(sum.held_bytes, kernel.held_bytes);
    ++calls;
    if (steps_ == 0) held_.emplace_back(held_.size() + 1, kernel.held_bytes / kMiB);
  }
}

void Report::add_epoch(const std::vector<Metrics>& history, Findings findings,
                       const Metrics& on_some, bool is_kept) {
  if (!on_some.empty())
    on_some_.emplace_back(on_some)["epoch"] = static_cast<double>(history.size());
  if (is_kept) {
    findings_ = std::move(findings);
    findings_epoch_ = history.size();
  }
  if (Clock::now() > next_write_) write(history);
}

std::string Report::facts(const std::vector<Metrics>& history) const {
  int64_t numbers = 0;
  for (const onnx::Weight* weight : state_.trained) numbers += weight->storage().size();
  html::Rows choices;
  for (std::string line : data_.choices) {
    if (line.starts_with(data_.training.name() + ":")) continue;
    line[0] = static_cast<char>(std::toupper(line[0]));
    choices.push_back({line + "."});
  }
  const std::string summary = data_.training.samples().heading + data_.training.samples().summary;
  return html::table(
             {},
             {{"Data", data_.training.name() + (summary.empty() ? "" : ": " + summary)},
              {"Trained", fmt::format("{} tensors of {} numbers", state_.trained.size(), numbers)},
              {"Method",
               fmt::format("{} on {}, in {}{}", name_of(*state_.options.optimizer),
                           name_of(state_.objective.loss()), name_of(state_.options.precision),
                           data_.training.batch_count()
                               ? fmt::format(", in batches of {}", data_.training.batch_size())
                               : "")},
              {"Run", fmt::format("{} of {} epochs and {} updates, in {:.1f} s", history.size(),
                                  data_.epochs, state_.steps,
                                  std::chrono::duration<double>(Clock::now() - start_).count())}},
             2) +
         html::section("What was chosen", "An option replaces each choice.",
                       html::table({}, choices, 1));
}

std::string Report::curves(const std::vector<Metrics>& history) const {
  html::Curve loss{"training"}, lr{""}, scale{""};
  for (const Span& span : spans_) {
    const double place = span.place / span.steps;
    loss.points.emplace_back(place, span.loss / span.steps);
    lr.points.emplace_back(place, span.lr / span.steps);
    scale.points.emplace_back(place, std::exp2(span.scale_exponent / span.steps));
  }
  std::string all = html::chart({"Loss by update", "update", {loss}}) +
                    html::chart({"Loss by epoch",
                                 "epoch",
                                 {by_epoch(history, "loss", "training"),
                                  by_epoch(history, "val_loss", "validation")}});
  constexpr std::array<std::pair<const char*, const char*>, 12> kTitles{
      {{"accuracy", "Accuracy"},
       {"f1", "Macro F1"},
       {"auc", "Area under the ROC curve"},
       {"mae", "Mean absolute error"},
       {"r2", "R²"},
       {"miou", "Mean IoU"},
       {"map50", "mAP at an IoU of 0.5"},
       {"map", "mAP at IoUs of 0.5 to 0.95"},
       {"perplexity", "Perplexity"},
       {"recall@1", "Recall at 1"},
       {"ndcg@10", "nDCG at 10"},
       {"spearman", "Spearman's correlation"}}};
  for (const auto& [name, title] : kTitles)
    all += html::chart({title,
                        "epoch",
                        {by_epoch(on_some_, name, "some training data"),
                         by_epoch(history, std::string("val_") + name, "validation")}});
  all += html::chart({"Learning rate", "update", {lr}});
  if (state_.scaler.is_active()) all += html::chart({"Loss scale", "update", {scale}, true});
  return html::section("Curves", "", all);
}

std::string Report::kernels() const {
  std::vector<KernelTotal> slowest;
  double total = 0;
  for (const auto& entry : kernels_) total += slowest.emplace_back(entry.second).sum.seconds;
  std::ranges::stable_sort(slowest, std::greater<>(),
                           [](const KernelTotal& each) { return each.sum.seconds; });
  const auto steps = static_cast<double>(timed_steps_);
  html::Rows rows;
  for (const auto& [sum, calls] :
       std::span(slowest).first(std::min(slowest.size(), kMostKernels))) {
    rows.push_back({sum.kernel, sum.origin, sum.computes,
                    fmt::format("{:.3g}", static_cast<double>(calls) / steps),
                    fmt::format("{:.3f}", 1e3 * sum.seconds / steps),
                    fmt::format("{:.1f}%", 100 * sum.seconds / total),
                    fmt::format("{:.0f}", 1e-9 * sum.flops / std::max(sum.seconds, 1e-12)),
                    fmt::format("{:.2f}", sum.bytes / steps / kMiB),
                    fmt::format("{:.2f}", sum.held_bytes / kMiB)});
  }
  return html::section(
      "Time and memory by kernel",
      fmt::format("The slowest {} of {} kinds, for a mean step of {:.3g} ms, over {} steps. Memory "
                  "in use is beside weights and optimizer state.",
                  rows.size(), slowest.size(), 1e3 * total / steps, timed_steps_),
      html::chart({"MiB in use through a step", "kernel", {{"", held_}}}) +
          html::table({"kernel", "first node", "computes", "calls", "ms", "share", "GFLOP/s",
                       "MiB moved", "MiB in use"},
                      rows, 3));
}

void Report::write(const std::vector<Metrics>& history) {
  const Clock::time_point begun = Clock::now();
  const std::string found = findings_page(
      state_, data_.validation ? *data_.validation : data_.training, findings_,
      fmt::format("On {}, after epoch {}.",
                  data_.validation ? "the validation data" : "some of the training data",
                  findings_epoch_));
  const std::string page = state_.model.use([&] {
    const std::string& source = state_.model.source;
    return html::page("Training " + (source.empty() ? "a model" : source),
                      facts(history) + curves(history) + found +
                          html::section("Epochs", "", epoch_table(history)) + kernels());
  });
  AtomicFile file(options_.report);
  file.write(page);
  file.commit();
  // The page takes at most a twentieth of a run's time.
  next_write_ = Clock::now() +
                std::max<Clock::duration>(std::chrono::seconds(2), 20 * (Clock::now() - begun));
}

}  // namespace onnxgrad
