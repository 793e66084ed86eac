// Files, through Win32. Paths are UTF-16 here, and the C++ library converts them to and from UTF-8.
#include <fcntl.h>
#include <io.h>

#include <atomic>
#include <mutex>
#include <vector>

#include "core/fail.hpp"
#include "core/platform/system_calls.hpp"
#include "core/platform/windows/win32.hpp"

namespace onnxgrad {
namespace {

namespace fs = std::filesystem;

/// Returns `succeeded`, and else gives errno the cause that Windows has reported.
bool with_errno(bool succeeded) {
  if (!succeeded)
    errno =
        std::system_category().default_error_condition(static_cast<int>(GetLastError())).value();
  return succeeded;
}

/// Others may write, rename or remove the file meanwhile, as on POSIX.
Win32Handle open_shared(const fs::path& path, DWORD access, DWORD disposition, DWORD flags = 0) {
  HANDLE file =
      CreateFileW(path.c_str(), access, FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE,
                  nullptr, disposition, flags, nullptr);
  return Win32Handle(with_errno(file != INVALID_HANDLE_VALUE) ? file : nullptr);
}

HANDLE handle_of(int descriptor) { return reinterpret_cast<HANDLE>(_get_osfhandle(descriptor)); }

int descriptor_for(Win32Handle file, int flags) {
  return file ? _open_osfhandle(reinterpret_cast<intptr_t>(file.release()), flags) : -1;
}

char* map_view(HANDLE file, size_t bytes, bool writes) {
  const Win32Handle mapping(CreateFileMappingW(file, nullptr,
                                               writes ? PAGE_READWRITE : PAGE_READONLY, bytes >> 32,
                                               static_cast<DWORD>(bytes), nullptr));
  void* const start =
      mapping ? MapViewOfFile(mapping.get(), writes ? FILE_MAP_WRITE : FILE_MAP_READ, 0, 0, bytes)
              : nullptr;
  with_errno(start != nullptr);
  return static_cast<char*>(start);
}

/// Files that were replaced while they were mapped, and can be removed only once they no longer
/// are.
class Replaced {
 public:
  static void remove(const fs::path& added = {}) {
    static auto* const all = new Replaced;
    const std::lock_guard lock(all->mutex_);
    if (!added.empty()) all->paths_.push_back(added);
    std::erase_if(all->paths_, [](const fs::path& path) { return DeleteFileW(path.c_str()) != 0; });
  }

 private:
  std::mutex mutex_;
  std::vector<fs::path> paths_;
};

/// A virus scanner or an indexer may hold a new file for a moment.
bool move_file(const fs::path& source, const fs::path& target) {
  constexpr DWORD kLongestWaitMs = 512;
  for (DWORD wait = 1;; wait *= 2) {
    if (MoveFileExW(source.c_str(), target.c_str(),
                    MOVEFILE_REPLACE_EXISTING | MOVEFILE_WRITE_THROUGH) != 0)
      return true;
    if (GetLastError() != ERROR_SHARING_VIOLATION || wait > kLongestWaitMs)
      return with_errno(false);
    Sleep(wait);
  }
}

}  // namespace

std::FILE* open_stream(const fs::path& path) {
  const int descriptor = os::open_for_reading(path);
  return descriptor < 0 ? nullptr : _fdopen(descriptor, "rb");
}

void move_to_scratch_file(std::span<char> /*pages*/) {}

std::string scratch_place() { return "the page file"; }

int os::open_for_reading(const fs::path& path) {
  // The last flag lets a folder be opened too.
  return descriptor_for(open_shared(path, GENERIC_READ, OPEN_EXISTING, FILE_FLAG_BACKUP_SEMANTICS),
                        _O_RDONLY);
}

void os::close_descriptor(int descriptor) { _close(descriptor); }

std::optional<FileVersion> os::version_of(int descriptor) {
  HANDLE file = handle_of(descriptor);
  BY_HANDLE_FILE_INFORMATION about{};
  if (GetFileType(file) != FILE_TYPE_DISK || GetFileInformationByHandle(file, &about) == 0 ||
      (about.dwFileAttributes & FILE_ATTRIBUTE_DIRECTORY) != 0)
    return std::nullopt;
  const auto joined = [](uint64_t high, uint64_t low) { return high << 32 | low; };
  return FileVersion{
      {about.dwVolumeSerialNumber, joined(about.nFileIndexHigh, about.nFileIndexLow)},
      joined(about.nFileSizeHigh, about.nFileSizeLow),
      joined(about.ftLastWriteTime.dwHighDateTime, about.ftLastWriteTime.dwLowDateTime)};
}

int64_t os::read_at(int descriptor, size_t offset, Bytes target) {
  OVERLAPPED place{};
  place.Offset = static_cast<DWORD>(offset);
  place.OffsetHigh = offset >> 32;
  DWORD count = 0;
  const bool has_read = ReadFile(handle_of(descriptor), target.data(),
                                 std::min<size_t>(target.size(), 1 << 30), &count, &place) != 0;
  return with_errno(has_read || GetLastError() == ERROR_HANDLE_EOF) ? int64_t{count} : -1;
}

const char* os::map_file(int descriptor, size_t bytes) {
  return map_view(handle_of(descriptor), bytes, false);
}

char* os::map_scratch_file(size_t bytes) {
  static std::atomic<int> counter = 0;
  const Win32Handle file = open_shared(
      fs::path(scratch_folder()) / fmt::format("onnxgrad-{}-{}", GetCurrentProcessId(), counter++),
      GENERIC_READ | GENERIC_WRITE, CREATE_NEW,
      FILE_ATTRIBUTE_TEMPORARY | FILE_FLAG_DELETE_ON_CLOSE);
  return file ? map_view(file.get(), bytes, true) : nullptr;
}

void os::unmap_file(std::string_view mapping) {
  UnmapViewOfFile(mapping.data());
  Replaced::remove();
}

std::string os::scratch_folder() {
  const wchar_t* chosen = _wgetenv(L"TMPDIR");
  return (chosen != nullptr ? fs::path(chosen) : fs::temp_directory_path()).string();
}

std::FILE* os::open_for_writing(const fs::path& path) {
  const int descriptor = descriptor_for(open_shared(path, GENERIC_WRITE, CREATE_ALWAYS), _O_WRONLY);
  return descriptor < 0 ? nullptr : _fdopen(descriptor, "wb");
}

bool os::sync_file(const fs::path& path) {
  const Win32Handle file = open_shared(path, GENERIC_WRITE, OPEN_EXISTING);
  return file && with_errno(FlushFileBuffers(file.get()) != 0);
}

bool os::replace_file(const fs::path& source, const fs::path& target) {
  if (move_file(source, target)) return true;
  // A file that is open or mapped cannot be replaced, but it can be renamed.
  std::error_code ignored;
  const fs::path aside = absolute(free_name_like(fs::path(target) += ".old"), ignored);
  if (!move_file(target, aside)) return false;
  if (!move_file(source, target)) {
    move_file(aside, target);
    return false;
  }
  Replaced::remove(aside);
  return true;
}

bool os::is_running(int process) {
  const Win32Handle handle(OpenProcess(SYNCHRONIZE, FALSE, process));
  return handle ? WaitForSingleObject(handle.get(), 0) == WAIT_TIMEOUT
                : GetLastError() != ERROR_INVALID_PARAMETER;
}

}  // namespace onnxgrad
