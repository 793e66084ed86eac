// Process-level services of the operating system: memory use, signals and the terminal.
#pragma once

#include <cstddef>
#include <ctime>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace onnxgrad {

/// It differs in a forked child.
int process_id();
/// The most memory that has been resident at once.
size_t peak_resident_bytes();
/// The number that follows the word `key` in one of the kernel's lists, such as /proc/meminfo.
std::optional<int64_t> number_after(std::string_view key, const std::filesystem::path& file);
/// How many processes mpirun or srun has started along with this one: in all, and on this machine.
/// Both are 1 otherwise.
int launched_in_all();
int launched_here();
/// Asks the OS for permission to use Intel's AMX, whose registers enlarge each signal frame.
bool request_amx();

std::tm local_time();

/// For `main`: returns its arguments in UTF-8, and readies the console for that.
std::vector<std::string> start_command(int count, char** words);
/// For a command: the first Ctrl-C, SIGTERM or SIGHUP only sets `was_interrupted`, and a second
/// kills. A file that grows past the system's limit is then an error, like a full disk.
void catch_interrupts();
bool was_interrupted();
/// Ignores SIGPIPE, for a command whose work should outlive a reader such as `| head`.
void survive_closed_pipes();

/// Writes UTF-8, also to a Windows console. A failure is ignored, so that a closed pipe ends no
/// run.
void print_to_stderr(std::string_view text) noexcept;
bool is_stderr_a_terminal();
/// The width of standard error's terminal, or 80.
size_t terminal_columns();

}  // namespace onnxgrad
