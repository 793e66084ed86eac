// The command `bench`: times training steps on one batch, and breaks the time down by kernel.

#include <chrono>

#include "commands.hpp"
#include "core/fail.hpp"
#include "core/platform/files.hpp"
#include "core/platform/process.hpp"
#include "core/text.hpp"
#include "json.hpp"

namespace onnxgrad::cli {
namespace {

using Clock = std::chrono::steady_clock;

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

void write_trace(const std::string& path, const std::vector<KernelTime>& kernels) {
  Json events = Json::array();
  double now = 0;
  for (const KernelTime& kernel : kernels) {
    events.push_back({{"name", kernel.computes},
                      {"ph", "X"},
                      {"pid", 0},
                      {"tid", 0},
                      {"ts", now},
                      {"dur", 1e6 * kernel.seconds},
                      {"args",
                       {{"kernel", kernel.kernel},
                        {"origin", kernel.origin},
                        {"flops", kernel.flops},
                        {"bytes", kernel.bytes}}}});
    now += 1e6 * kernel.seconds;
  }
  AtomicFile file(path);
  file.write(to_text({{"traceEvents", events}}));
  file.commit();
}

/// Launches of one kernel that compute the same share a line, and the slowest come first.
void print_kernels(const std::vector<KernelTime>& kernels) {
  std::vector<std::pair<KernelTime, int>> lines;
  for (const KernelTime& kernel : kernels) {
    auto line = std::ranges::find_if(lines, [&](const auto& each) {
      return each.first.kernel == kernel.kernel && each.first.computes == kernel.computes;
    });
    if (line == lines.end())
      line = lines.insert(line, {{kernel.kernel, kernel.computes, kernel.origin, 0, 0, 0}, 0});
    line->first.seconds += kernel.seconds;
    line->first.flops += kernel.flops;
    line->first.bytes += kernel.bytes;
    ++line->second;
  }
  std::ranges::stable_sort(lines, std::greater<>(),
                           [](const auto& each) { return each.first.seconds; });
  fmt::print("{:>9} {:>5} {:>8} {:>6}  {:14}  first node: what it computes\n", "ms", "calls",
             "GFLOP/s", "GB/s", "kernel");
  for (const auto& [total, calls] : lines) {
    fmt::print("{:9.3f} {:5} {:8.0f} {:6.1f}  {:14}  {}: {}\n", 1e3 * total.seconds, calls,
               1e-9 * total.flops / total.seconds, 1e-9 * total.bytes / total.seconds, total.kernel,
               printable(total.origin), total.computes);
  }
  fmt::print("\n");
}

}  // namespace

void bench(const Arguments& arguments) {
  const Clock::time_point start = Clock::now();
  TrainerOptions options = usable(settings::trainer_options, arguments);
  options.optimizer = Optimizer{"adamw", {{"lr", 1e-4}}};
  const Model model = load_for_training(arguments, options.loss);
  options.choose_lr = false;
  keep_off_inputs(arguments, model, arguments.profile);
  Trainer trainer(model, options);
  const Dataset& data = arguments.dataset;
  const bool takes_texts = std::ranges::count(model.inputs(), "input_ids", &ValueInfo::name) != 0;
  const Tensors batch =
      holds_arrays(data.path)
          ? read_arrays(data.path)
          : *model.read(data, arguments.fit.batch_size.value_or(takes_texts ? 4 : 64),
                        arguments.loss_options.has("labels") ? arguments.loss_options.text("labels")
                                                             : "labels")();
  const auto timed_step = [&] {
    arguments.fit.between_steps();
    const Clock::time_point before = Clock::now();
    within(data.path.string(), [&] { return trainer.step(batch); });
    return seconds_since(before);
  };
  timed_step();
  const double first_step = seconds_since(start);
  timed_step();
  std::vector<double> times;
  for (double total = 0; times.size() < 5 || total < 3;) total += times.emplace_back(timed_step());
  std::ranges::sort(times);
  const double median = (times[(times.size() - 1) / 2] + times[times.size() / 2]) / 2;

  Json result{{"step_ms", 1e3 * median},
              {"first_step_s", first_step},
              {"peak_mib", static_cast<double>(peak_resident_bytes()) / (1 << 20)},
              {"arena_mib", static_cast<double>(trainer.arena_bytes()) / (1 << 20)},
              {"activation_mib", static_cast<double>(trainer.activation_bytes()) / (1 << 20)},
              {"threads", get_threads()},
              {"instruction_set", instruction_set()}};
  const bool wants_times = !arguments.json || !arguments.profile.empty();
  const std::vector<KernelTime> kernels =
      trainer.profile(batch, wants_times ? static_cast<int>(times.size() / 3 + 1) : 0);
  double flops = 0;
  for (const KernelTime& kernel : kernels) flops += kernel.flops;
  result["gflops"] = 1e-9 * flops / median;
  if (arguments.limits) {
    const Limits limits = measure_limits();
    result["peak_gflops"] = limits.gflops;
    result["peak_gb_per_s"] = limits.gigabytes_per_second;
  }
  if (!arguments.profile.empty()) write_trace(arguments.profile, kernels);
  if (arguments.json) return print(result);
  print_kernels(kernels);
  for (const auto& item : result.items()) {
    const Json& value = item.value();
    fmt::print(
        "{}: {}\n", item.key(),
        value.is_string() ? value.get<std::string>() : fmt::format("{:.5g}", value.get<double>()));
  }
}

}  // namespace onnxgrad::cli
