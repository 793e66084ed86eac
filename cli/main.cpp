// The command's entry point: it declares the subcommands and their flags with CLI11, and maps
// failures to exit statuses.
#include <CLI/CLI.hpp>
#include <span>

#include "commands.hpp"
#include "core/fail.hpp"
#include "core/interrupt.hpp"
#include "core/platform/process.hpp"
#include "core/text.hpp"

namespace onnxgrad::cli {
namespace {

enum Status : uint8_t { Done = 0, Failed = 1, BadUsage = 2, Stopped = 130 };

void add_key(CLI::App& command, const settings::Key& key) {
  using Takes = settings::Key::Takes;
  const std::string flag = "--" + key.name;
  const auto set_all = [key, flag](const CLI::results_t& words) {
    const size_t step = key.takes == Takes::Pair ? 2 : 1;
    try {
      if (words.size() % step != 0) fail("it needs {}", key.placeholder);
      for (size_t i = 0; i < words.size(); i += step)
        key.set(step == 2 ? words[i] + " " + words[i + 1] : words[i]);
    } catch (const Error& error) {
      throw CLI::ValidationError(flag, error.what());
    }
  };
  const std::string aliases = key.name == "quiet" ? ",-q" : "";
  CLI::Option* option = nullptr;
  if (key.takes == Takes::Nothing) {
    option = command.add_flag_function(
        flag + aliases, [set_all](int64_t count) { set_all({count > 0 ? "true" : "false"}); },
        key.help);
  } else if (key.takes == Takes::One) {
    option = command.add_option_function<std::string>(
        flag + aliases, [set_all](const std::string& word) { set_all({word}); }, key.help);
  } else {
    option = command.add_option_function<CLI::results_t>(flag + aliases, set_all, key.help)
                 ->allow_extra_args(key.takes != Takes::OneEachTime);
  }
  option->group(std::string(settings::heading_of(key.topic)));
  if (key.takes != Takes::Nothing) option->type_name(key.placeholder);
}

void add_data(CLI::App& command, Arguments& arguments) {
  command
      .add_option_function<std::string>(
          "--data", [&arguments](const std::string& path) { arguments.dataset.path = path; },
          "An .npz or .safetensors file keyed by input names and \"labels\", a CSV file, texts in "
          "JSON Lines, or images: in a folder for each class, in a list, or with masks or boxes")
      ->required();
}

void add_editing(CLI::App& command, Arguments& arguments) {
  command
      .add_option("--tie", arguments.ties,
                  "Make one weight of two copies, such as those that inspect points out")
      ->type_name("KEPT COPY");
  command
      .add_option("--classes", arguments.classes,
                  "Give the model a new last layer, for this many classes. Classes that have "
                  "names get one without it")
      ->check(CLI::Range(1, 1 << 30));
}

/// Refuses the first word that is no command or flag, which is the likely cause of other faults.
void refuse_mistyped(const CLI::App& app, std::span<char*> words) {
  if (words.empty() || words[0][0] == '-') return;
  std::vector<std::string> names, flags;
  const std::function<bool(const CLI::App*)> all;
  for (const CLI::App* command : app.get_subcommands(all)) {
    names.push_back(command->get_name());
    if (names.back() != words[0]) continue;
    for (const CLI::Option* option : command->get_options()) {
      for (const std::string& name : option->get_lnames()) flags.push_back("--" + name);
    }
  }
  if (flags.empty())
    throw UsageError(printable(fmt::format("there is no command \"{}\": the commands are {}",
                                           words[0], choices_for(words[0], names))));
  for (std::string word : words) {
    const std::string flag = take_until(word, '=');
    if (flag == "--") return;
    if (!flag.starts_with("--") || std::ranges::count(flags, flag) > 0) continue;
    const std::string hint = did_you_mean(flag == "--learning-rate" ? "--LR" : flag, flags);
    throw UsageError(printable(
        fmt::format("{} has no flag {}{}", words[0], flag,
                    hint.empty() ? fmt::format(". See onnxgrad {} --help", words[0]) : hint)));
  }
}

/// Open MPI sets the first, and MPICH and Intel MPI the second.
bool is_under_mpirun() {
  return std::ranges::any_of(std::array{"OMPI_COMM_WORLD_SIZE", "MPI_LOCALNRANKS"},
                             [](const char* name) { return std::getenv(name) != nullptr; });
}

void say_how_to_go_on() {
  if (!rescued.empty())
    print_to_stderr(
        fmt::format("saved {}, from which the same command with --resume goes on\n", rescued));
}

int run_program(int argc, char** argv) {
  using settings::Topic;
  CLI::App app("Trains ONNX models.", "onnxgrad");
  app.set_version_flag("--version", version());
  app.require_subcommand(1);
  app.footer(
      "Each command has a --help with examples. To start:\n"
      "  onnxgrad inspect model.onnx\n"
      "  onnxgrad train model.onnx --data train.npz -o tuned.onnx");
  Arguments arguments;
  arguments.trainer.distributed =
      argc > 1 && argv[1] == std::string_view("train") && is_under_mpirun();
  const std::vector<settings::Key> keys = keys_of(arguments);
  void (*chosen)(const Arguments&) = nullptr;
  const auto add = [&](const char* name, const char* summary, void (*action)(const Arguments&),
                       const std::vector<Topic>& topics, const std::vector<std::string>& examples) {
    CLI::App* command =
        app.add_subcommand(name, summary)->callback([&chosen, action] { chosen = action; });
    command->add_option("model", arguments.model, "An .onnx file, or a folder that holds one")
        ->required();
    if (std::ranges::count(topics, Topic::Reading) > 0) add_data(*command, arguments);
    if (!topics.empty())
      command->add_option("--threads", arguments.threads, "By default, one for each usable core")
          ->check(CLI::Range(1, 1024));
    if (std::ranges::count(topics, Topic::Selection) > 0) add_editing(*command, arguments);
    if (action != run && action != generate)
      command->add_flag("--json", arguments.json, "Print JSON");
    for (const settings::Key& key : keys) {
      if (std::ranges::count(topics, key.topic) > 0) add_key(*command, key);
    }
    std::string footer = "Examples:";
    for (const std::string& example : examples)
      footer += fmt::format("\n  onnxgrad {} {}", name, example);
    return command->footer(footer);
  };
  CLI::App* inspecting =
      add("inspect", "Show a model's inputs, outputs, and what would be trained", inspect, {},
          {"model.onnx", "model.onnx --dot | dot -Tsvg > graph.svg"});
  inspecting->add_flag("--dot", arguments.dot, "Print the graph for Graphviz")->excludes("--json");
  inspecting->add_flag("--all", arguments.all,
                       "List everything, where a large model would be summed up");
  add("train", "Train a model, and write it as ONNX", train,
      {Topic::Loading, Topic::Reading, Topic::Augmenting, Topic::BatchSize, Topic::Fitting,
       Topic::Optimizer, Topic::Step, Topic::Loss, Topic::Selection, Topic::Precision,
       Topic::Replicas},
      {"model.onnx --data train.npz --validation test.npz --epochs 3 -o tuned.onnx",
       "resnet.onnx --data photos --flip --validation 0.1 --report run.html -o tuned.onnx",
       "mlp.onnx --data table.csv --label species -o tuned.onnx",
       "yolo11n.onnx --data data.yaml --epochs 30 -o tuned.onnx",
       "SmolLM2/ --data chats.jsonl --lora -o tuned/"})
      ->add_option("-o,--output", arguments.output,
                   "Where to write the trained model: a file, or a folder")
      ->required();
  add("eval", "Print the loss and the task's metrics on labelled data", evaluate,
      {Topic::Loading, Topic::Reading, Topic::BatchSize, Topic::Loss},
      {"model.onnx --data test.npz --json"});
  CLI::App* running =
      add("run", "Write a model's outputs for given inputs", run, {Topic::Loading, Topic::Reading},
          {"model.onnx --data test.npz -o outputs.npz"});
  running->add_option("-o,--output", arguments.output, "The .npz file to write")->required();
  running->add_option("--outputs", arguments.tensors,
                      "Any tensors, by name. By default, the model's outputs");
  add("predict", "Print a model's answer for each image, row or text", predict,
      {Topic::Loading, Topic::Reading, Topic::Predicting},
      {"tuned.onnx --data new/cat.jpg", "tuned.onnx --data new.csv -o labels.csv",
       "detector.onnx --data photos -o drawn/"})
      ->add_option("-o,--output", arguments.output,
                   "A .jsonl, .json, .csv or .tsv file to write, or a folder or an image to draw "
                   "the answers in");
  CLI::App* generating =
      add("generate", "Print a language model's reply", generate,
          {Topic::Loading, Topic::Generating}, {"tuned/ --prompt 'Who are you?'"});
  generating
      ->add_option("--prompt", arguments.prompt,
                   "A user's turn if there is a chat template, and else the start of the text")
      ->required();
  generating->add_option("--system", arguments.system, "A system prompt");
  CLI::App* timing = add("bench", "Time AdamW steps on one batch", bench,
                         {Topic::Loading, Topic::Reading, Topic::Step, Topic::Loss,
                          Topic::Selection, Topic::Precision},
                         {"model.onnx --data batch.npz --precision bf16 --profile trace.json"});
  timing->add_flag("--limits", arguments.limits,
                   "Also measure this CPU's FMA peak and memory bandwidth");
  timing->add_option("--profile", arguments.profile,
                     "Also write each kernel's time, as a trace that Perfetto opens");
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    if (error.get_exit_code() != 0) refuse_mistyped(app, std::span(argv, argc).subspan(1));
    return app.exit(error) == 0 ? Done : BadUsage;
  }
  // A signal ends the run between steps or within a compile, so that no temporary file is left.
  catch_interrupts();
  arguments.fit.between_steps = [] {
    if (was_interrupted()) throw Interrupted();
  };
  if (chosen == train) survive_closed_pipes();
  const InterruptScope interrupts(arguments.fit.between_steps);
  set_threads(arguments.threads);
  chosen(arguments);
  if (std::fflush(stdout) != 0) throw Error("cannot write to standard output");
  return was_interrupted() ? Stopped : Done;
}

}  // namespace
}  // namespace onnxgrad::cli

int main(int argc, char** argv) {
  using namespace onnxgrad::cli;
  try {
    std::vector<std::string> words = onnxgrad::start_command(argc, argv);
    std::vector<char*> pointers;
    for (std::string& word : words) pointers.push_back(word.data());
    return run_program(static_cast<int>(pointers.size()), pointers.data());
  } catch (const Reported& end) {
    return end.is_interrupted ? Stopped : Failed;
  } catch (const Interrupted&) {
    std::fputs(rescued.empty() ? "interrupted: nothing was written\n" : "interrupted: ", stderr);
    say_how_to_go_on();
    return Stopped;
  } catch (const std::exception& error) {
    const bool exhausted = dynamic_cast<const std::bad_alloc*>(&error) != nullptr;
    onnxgrad::print_to_stderr(exhausted ? "error: out of memory\n"
                                        : fmt::format("error: {}\n", error.what()));
    say_how_to_go_on();
    return dynamic_cast<const UsageError*>(&error) != nullptr ? BadUsage : Failed;
  }
}
