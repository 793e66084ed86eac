// The console and Ctrl-C. There are no plug-ins on Windows.
#include "core/platform/process.hpp"

#include <fcntl.h>
#include <io.h>

#include <atomic>

#include "core/fail.hpp"
#include "core/platform/plugin.hpp"
#include "core/platform/windows/win32.hpp"

namespace onnxgrad {
namespace {

std::atomic<bool> interrupted = false;

/// It runs on a thread of its own.
BOOL WINAPI on_console_event(DWORD event) {
  if (event == CTRL_C_EVENT || event == CTRL_BREAK_EVENT) return !interrupted.exchange(true);
  // The console is closing, and the process ends when this returns, or after a few seconds.
  interrupted = true;
  Sleep(INFINITE);
  return TRUE;
}

/// The shell shares the console, so it gets its settings back.
class Console {
 public:
  Console() : code_page_(GetConsoleOutputCP()) {
    SetConsoleOutputCP(CP_UTF8);
    if (GetConsoleMode(errors_, &mode_) != 0)
      SetConsoleMode(errors_, mode_ | ENABLE_VIRTUAL_TERMINAL_PROCESSING);
  }
  ~Console() {
    std::fflush(stdout);
    SetConsoleOutputCP(code_page_);
    SetConsoleMode(errors_, mode_);
  }
  Console(const Console&) = delete;
  Console& operator=(const Console&) = delete;

 private:
  HANDLE errors_ = GetStdHandle(STD_ERROR_HANDLE);
  UINT code_page_;
  DWORD mode_ = 0;
};

}  // namespace

int process_id() { return static_cast<int>(GetCurrentProcessId()); }

bool request_amx() {
  constexpr int kTileData = 18;
  return (GetEnabledXStateFeatures() >> kTileData & 1) != 0;
}

std::tm local_time() {
  const std::time_t seconds = std::time(nullptr);
  std::tm now{};
  localtime_s(&now, &seconds);
  return now;
}

std::vector<std::string> start_command(int count, char** /*words*/) {
  static const Console console;
  for (std::FILE* stream : {stdout, stderr}) _setmode(_fileno(stream), _O_BINARY);
  wchar_t** const wide = CommandLineToArgvW(GetCommandLineW(), &count);
  std::vector<std::string> words;
  for (int i = 0; i < count; ++i) words.push_back(std::filesystem::path(wide[i]).string());
  LocalFree(wide);
  return words;
}

void catch_interrupts() { SetConsoleCtrlHandler(on_console_event, TRUE); }

bool was_interrupted() { return interrupted; }

void survive_closed_pipes() {}  // Writing to one only fails.

bool is_stderr_a_terminal() {
  DWORD mode = 0;
  return GetConsoleMode(GetStdHandle(STD_ERROR_HANDLE), &mode) != 0;
}

size_t terminal_columns() {
  CONSOLE_SCREEN_BUFFER_INFO screen{};
  if (GetConsoleScreenBufferInfo(GetStdHandle(STD_ERROR_HANDLE), &screen) == 0) return 80;
  return screen.srWindow.Right - screen.srWindow.Left + 1;
}

void* plugin_entry(const std::string& /*name*/) { fail("it is not available on Windows"); }

}  // namespace onnxgrad
