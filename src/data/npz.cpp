// .npz files: zip archives of .npy arrays.
#include <unzip.h>
#include <zip.h>

#include <array>
#include <cerrno>
#include <cstring>

#include "core/fail.hpp"
#include "core/files.hpp"
#include "core/shape.hpp"
#include "data/npy.hpp"
#include "onnxgrad/data.hpp"

namespace onnxgrad {
namespace {

constexpr size_t kChunk = 1 << 30;  // minizip counts in 32 bits.

void read_exactly(unzFile archive, void* target, size_t bytes) {
  for (size_t done = 0; done < bytes;) {
    const int count = unzReadCurrentFile(archive, static_cast<char*>(target) + done,
                                         static_cast<unsigned>(std::min(bytes - done, kChunk)));
    if (count <= 0) fail("it is cut short or damaged");
    done += count;
  }
}

/// Reads the archive's current entry, of `size` bytes. Undefined if its type is not supported.
Tensor read_array(unzFile archive, uint64_t size, bool needed) {
  if (unzOpenCurrentFile(archive) != UNZ_OK)
    fail("it is damaged, or compressed in a way that is not supported");
  std::array<char, 8> start{};
  read_exactly(archive, start.data(), start.size());
  if (!std::string_view(start.data(), start.size()).starts_with(data::kNpyMagic))
    fail("it is not a NumPy array");
  uint32_t length = 0;
  const size_t length_bytes = start[6] == 1 ? 2 : 4;
  read_exactly(archive, &length, length_bytes);
  const uint64_t ahead = start.size() + length_bytes + length;
  if (ahead > size || length > 1 << 20) fail("its header is damaged");
  std::string text(length, ' ');
  read_exactly(archive, text.data(), length);

  const data::NpyHeader header = data::parse_npy_header(text);
  if (header.dtype == DType::Undefined) {
    if (needed) fail("its type is \"{}\", but it must hold numbers or booleans", header.type);
    return {};
  }
  const size_t element = size_of(header.dtype);
  const size_t bytes = element_count(header.shape) * element;
  if (bytes != size - ahead) {
    fail("{} {} takes {} bytes, but there are {}", header.dtype, header.shape, bytes, size - ahead);
  }
  Tensor array(header.dtype, header.shape);
  read_exactly(archive, array.data(), bytes);
  if (unzCloseCurrentFile(archive) != UNZ_OK) fail("it is damaged: its checksum is wrong");
  for (size_t at = 0; header.big_endian && at < bytes; at += element) {
    std::reverse(array.data<char>() + at, array.data<char>() + at + element);
  }
  if (!header.column_major) return array;
  Axes order = axis_range(0, array.rank());
  std::ranges::reverse(order);
  return array.view(header.shape, dense_strides(header.shape, order)).clone();
}

Tensors read_archive(const std::filesystem::path& path, const std::vector<std::string>& needed) {
  if (MappedFile(path).bytes().starts_with(data::kNpyMagic)) {
    fail("it is one .npy array, but arrays need names: write them with numpy.savez");
  }
  const std::unique_ptr<void, int (*)(unzFile)> archive(unzOpen64(path.c_str()), unzClose);
  if (!archive) fail("it is not an .npz file, or it is empty or cut short");
  Tensors arrays;
  for (int status = unzGoToFirstFile(archive.get()); status != UNZ_END_OF_LIST_OF_FILE;
       status = unzGoToNextFile(archive.get())) {
    unz_file_info64 info{};
    std::array<char, 4096> entry{};
    if (status != UNZ_OK ||
        unzGetCurrentFileInfo64(archive.get(), &info, entry.data(), entry.size() - 1, nullptr, 0,
                                nullptr, 0) != UNZ_OK) {
      fail("its list of arrays is damaged");
    }
    std::string name = entry.data();
    // Archivers add folders and files of their own.
    if (!name.ends_with(".npy") || name.starts_with("__MACOSX/")) continue;
    name.resize(name.size() - 4);
    const Tensor array = within(fmt::format("array \"{}\"", name), [&] {
      if ((info.flag & 1) != 0) fail("it is encrypted");
      return read_array(archive.get(), info.uncompressed_size, contains(needed, name));
    });
    if (array.defined()) arrays[name] = array;
  }
  if (arrays.empty()) fail("it holds no arrays of numbers");
  return arrays;
}

bool write_entry(zipFile archive, const std::string& name, const Tensor& given) {
  const bool has_type = given.dtype() < DType::BFloat16;
  const Tensor array = has_type
                           ? given.contiguous()
                           : given.astype(is_float(given.dtype()) ? DType::Float32 : DType::Int8);
  const std::string preamble = data::npy_preamble(array.dtype(), array.shape());
  zip_fileinfo info{};
  info.tmz_date.tm_mday = 1;
  bool written = zipOpenNewFileInZip64(archive, (name + ".npy").c_str(), &info, nullptr, 0, nullptr,
                                       0, nullptr, 0, 0, array.bytes() > kChunk ? 1 : 0) == ZIP_OK;
  for (std::string_view bytes : {std::string_view(preamble), {array.data<char>(), array.bytes()}}) {
    while (written && !bytes.empty()) {
      const size_t count = std::min(bytes.size(), kChunk);
      written = zipWriteInFileInZip(archive, bytes.data(), static_cast<unsigned>(count)) == ZIP_OK;
      bytes.remove_prefix(count);
    }
  }
  return written && zipCloseFileInZip(archive) == ZIP_OK;
}

}  // namespace

Tensors read_npz(const std::filesystem::path& path, const std::vector<std::string>& needed) {
  return within(path.string(), [&] { return read_archive(path, needed); });
}

void write_npz(const std::filesystem::path& path, const Tensors& arrays) {
  AtomicFile file(path);
  const auto close = [](zipFile archive) { return zipClose(archive, nullptr); };
  std::unique_ptr<void, decltype(close)> archive(
      zipOpen64(file.temporary_path().c_str(), APPEND_STATUS_CREATE));
  const auto write = [&](const auto& entry) {
    return write_entry(archive.get(), entry.first, entry.second);
  };
  if (!archive || !std::ranges::all_of(arrays, write) || close(archive.release()) != ZIP_OK) {
    fail("{}: cannot write the file: {}", path.string(), std::strerror(errno));
  }
  file.commit();
}

}  // namespace onnxgrad
