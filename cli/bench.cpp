// bench.
#include <sys/resource.h>

#include <chrono>
#include <fstream>

#include "commands.hpp"
#include "core/fail.hpp"
#include "core/files.hpp"
#include "json.hpp"

namespace onnxgrad::cli {
namespace {

using Clock = std::chrono::steady_clock;

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

double peak_mib() {
  // Unlike getrusage, this does not count what the parent held when it forked.
  std::ifstream status("/proc/self/status");
  double kib = 0;
  for (std::string word; status >> word;) {
    if (word == "VmHWM:" && status >> kib) return kib / 1024;
  }
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return static_cast<double>(usage.ru_maxrss) / 1024;
}

void write_trace(const std::string& path, const std::vector<KernelTime>& kernels) {
  Json events = Json::array();
  double now = 0;
  for (const KernelTime& kernel : kernels) {
    events.push_back({{"name", kernel.kernel},
                      {"ph", "X"},
                      {"pid", 0},
                      {"tid", 0},
                      {"ts", now},
                      {"dur", 1e6 * kernel.seconds},
                      {"args", {{"origin", kernel.origin}}}});
    now += 1e6 * kernel.seconds;
  }
  AtomicFile file(path);
  file.write(to_text({{"traceEvents", events}}));
  file.commit();
}

}  // namespace

void bench(const Arguments& arguments) {
  const Clock::time_point start = Clock::now();
  TrainerOptions options = trainer_options(arguments);
  options.optimizer = AdamW{.lr = 1e-4};
  Trainer trainer(load(arguments.model, arguments.load), options);
  const Tensors batch = read_npz(arguments.data);
  const auto timed_step = [&] {
    arguments.fit.between_steps();
    const Clock::time_point before = Clock::now();
    within(arguments.data, [&] { return trainer.step(batch); });
    return seconds_since(before);
  };
  timed_step();
  const double first_step = seconds_since(start);
  timed_step();
  std::vector<double> times;
  for (double total = 0; times.size() < 5 || total < 3;) total += times.emplace_back(timed_step());
  std::ranges::sort(times);
  const double median = (times[(times.size() - 1) / 2] + times[times.size() / 2]) / 2;

  const Json result{{"step_ms", 1e3 * median},
                    {"first_step_s", first_step},
                    {"peak_mib", peak_mib()},
                    {"arena_mib", static_cast<double>(trainer.arena_bytes()) / (1 << 20)},
                    {"activation_mib", static_cast<double>(trainer.activation_bytes()) / (1 << 20)},
                    {"threads", get_threads()},
                    {"instruction_set", instruction_set()}};
  if (!arguments.profile.empty()) {
    write_trace(arguments.profile, trainer.profile(batch, static_cast<int>(times.size() / 3 + 1)));
  }
  if (arguments.json) return print(result);
  for (const auto& item : result.items()) {
    const Json& value = item.value();
    fmt::print(
        "{}: {}\n", item.key(),
        value.is_string() ? value.get<std::string>() : fmt::format("{:.5g}", value.get<double>()));
  }
}

}  // namespace onnxgrad::cli
