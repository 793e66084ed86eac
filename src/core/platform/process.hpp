// Process-level services of the operating system: memory use, signals and the terminal.
#pragma once

#include <cstddef>
#include <string>

namespace onnxgrad {

/// It differs in a forked child.
int process_id();
/// The most memory that has been resident at once.
size_t peak_resident_bytes();
/// Asks the OS for permission to use Intel's AMX, whose registers enlarge each signal frame.
bool request_amx();

/// For a command: the first SIGINT, SIGTERM or SIGHUP only sets `was_interrupted`, and a second
/// kills. A file that grows past the system's limit is then an error, like a full disk.
void catch_interrupts();
bool was_interrupted();
/// Ignores SIGPIPE, for a command whose work should outlive a reader such as `| head`.
void survive_closed_pipes();

bool is_stderr_a_terminal();
/// The width of standard error's terminal, or 80.
size_t terminal_columns();

/// Whether `name` fits a shell's pattern, with `*`, `?` and `[a-z]`.
bool matches_glob(const std::string& pattern, const std::string& name);

}  // namespace onnxgrad
