// The subcommands, and what the command line gives them.
#pragma once

#include "onnxgrad/error.hpp"
#include "onnxgrad/threads.hpp"
#include "options/settings.hpp"

namespace onnxgrad::cli {

struct Arguments : settings::Settings {
  std::string model, output, profile, prompt, system;
  std::vector<std::pair<std::string, std::string>> ties;
  std::optional<int64_t> classes;
  int threads = 0;
  bool json = false, dot = false, all = false, limits = false;
  std::vector<std::string> tensors;
};

/// A command line whose flags do not go together.
struct UsageError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// Ctrl-C or SIGTERM.
struct Interrupted {};

/// Thrown on other ranks for a failure that rank 0 reports, so that they exit silently.
struct Reported {
  bool is_interrupted;
};

/// Calls `make` on the flags, and turns its errors into UsageErrors.
template <class Options>
Options usable(Options (*make)(const settings::Settings&), const Arguments& arguments) try {
  return make(arguments);
} catch (const Error& error) {
  throw UsageError(error.what());
}

/// The file that a run which has ended early was saved to, for `main` to name after the cause.
extern std::string rescued;
/// Refuses an output that leads to the model, its external data, or the data.
void keep_off_inputs(const Arguments& arguments, const Model& model, const std::string& output);

/// Loads the model, applies --tie, and gives it a head that fits the classes.
Model load_for_training(const Arguments& arguments, const Loss& loss);

void inspect(const Arguments& arguments);
void train(const Arguments& arguments);
void evaluate(const Arguments& arguments);
void run(const Arguments& arguments);
void generate(const Arguments& arguments);
void predict(const Arguments& arguments);
void bench(const Arguments& arguments);

}  // namespace onnxgrad::cli
