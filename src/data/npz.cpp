// .npz files: zip archives of .npy arrays.
#include "data/npz.hpp"

#include <unzip.h>
#include <zip.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>

#include "core/fail.hpp"
#include "core/file_kinds.hpp"
#include "core/shape.hpp"
#include "data/npy.hpp"

namespace onnxgrad {
namespace {

constexpr size_t kChunk = size_t{32} << 20;
constexpr size_t kLargestInMemory = size_t{128} << 20;
constexpr uint64_t kLargestUnpacked = uint64_t{256} << 30;
constexpr uint64_t kBestRatio = 1032;  // That deflate can reach.

void read_exactly(unzFile archive, void* target, size_t bytes) {
  for (size_t done = 0; done < bytes;) {
    const int count = unzReadCurrentFile(archive, static_cast<char*>(target) + done,
                                         static_cast<unsigned>(std::min(bytes - done, kChunk)));
    if (count <= 0) fail("it is cut short or damaged");
    done += count;
  }
}

/// Arrays stay in the file if they are stored as they are used. Others are unpacked once.
class NpzReader {
 public:
  explicit NpzReader(const std::filesystem::path& path)
      : file_(std::make_shared<const MappedFile>(path)), arrays_{{}, {file_}} {
    refuse_other_kinds(file_->bytes(), kNpzFile);
    archive_.reset(unzOpen64(path.c_str()));
    if (archive_) return;
    if (!file_->bytes().starts_with("PK"))
      fail("it is not an .npz file. Other data must end in .safetensors or .csv, or be a folder");
    fail("it is cut short, as by a download that did not finish, or damaged");
  }

  data::MappedArrays read(const std::vector<std::string>& needed, bool only_needed) {
    for (int status = unzGoToFirstFile(archive_.get()); status != UNZ_END_OF_LIST_OF_FILE;
         status = unzGoToNextFile(archive_.get())) {
      unz_file_info64 info{};
      std::array<char, 4096> entry{};
      if (status != UNZ_OK ||
          unzGetCurrentFileInfo64(archive_.get(), &info, entry.data(), entry.size() - 1, nullptr, 0,
                                  nullptr, 0) != UNZ_OK) {
        fail("its list of arrays is damaged");
      }
      std::string name = entry.data();
      // Archivers add folders and files of their own.
      if (!name.ends_with(".npy") || name.starts_with("__MACOSX/")) continue;
      name.resize(name.size() - 4);
      if (only_needed && !contains(needed, name)) {
        arrays_.tensors[name] = {};
        continue;
      }
      const Tensor array = within(fmt::format("array \"{}\"", name),
                                  [&] { return read_entry(info, contains(needed, name)); });
      if (array.defined()) arrays_.tensors[name] = array;
    }
    if (arrays_.tensors.empty()) fail("it holds no arrays of numbers");
    return std::move(arrays_);
  }

 private:
  void check_sizes(const unz_file_info64& info) {
    if ((info.flag & 1) != 0) fail("it is encrypted");
    if (info.compression_method != 0 && info.compression_method != Z_DEFLATED)
      fail("it is compressed in a way that is not supported");
    const bool is_stored = info.compression_method == 0;
    if (info.compressed_size > file_->bytes().size() ||
        info.uncompressed_size > info.compressed_size * (is_stored ? 1 : kBestRatio)) {
      fail("it is damaged: {} bytes cannot hold the {} that it claims",
           std::min<uint64_t>(info.compressed_size, file_->bytes().size()), info.uncompressed_size);
    }
    unpacked_ += is_stored ? 0 : info.uncompressed_size;
    if (unpacked_ > kLargestUnpacked) {
      fail("the file unpacks to more than the limit of {} GiB: write it with numpy.savez",
           kLargestUnpacked >> 30);
    }
  }

  /// Leaves in `size` what follows the header.
  data::NpyHeader read_header(uint64_t& size) {
    std::array<char, 8> start{};
    read_exactly(archive_.get(), start.data(), start.size());
    if (!std::string_view(start.data(), start.size()).starts_with(data::kNpyMagic))
      fail("it is not a NumPy array");
    uint32_t length = 0;
    const size_t length_bytes = start[6] == 1 ? 2 : 4;
    read_exactly(archive_.get(), &length, length_bytes);
    const uint64_t ahead = start.size() + length_bytes + length;
    if (ahead > size || length > 1 << 20) fail("its header is damaged");
    std::string text(length, ' ');
    read_exactly(archive_.get(), text.data(), length);
    size -= ahead;
    return data::parse_npy_header(text);
  }

  /// Undefined if its type is not supported.
  Tensor read_entry(const unz_file_info64& info, bool needed) {
    check_sizes(info);
    if (unzOpenCurrentFile(archive_.get()) != UNZ_OK) fail("it is damaged");
    const uint64_t start = unzGetCurrentFileZStreamPos64(archive_.get());
    uint64_t size = info.uncompressed_size;
    const data::NpyHeader header = read_header(size);
    if (header.dtype == DType::Undefined) {
      if (needed) fail("its type is \"{}\", but it must hold numbers or booleans", header.type);
      return {};
    }
    const size_t bytes = element_count(header.shape) * size_of(header.dtype);
    if (bytes != size)
      fail("{} {} takes {} bytes, but there are {}", header.dtype, header.shape, bytes, size);
    const Tensor array = info.compression_method == 0 && !header.big_endian
                             ? in_place(header, start, info, bytes)
                             : unpack(header);
    return header.column_major && array.rank() > 1 && bytes > 0 ? by_rows(array) : array;
  }

  Tensor in_place(const data::NpyHeader& header, uint64_t start, const unz_file_info64& info,
                  size_t bytes) const {
    if (start > file_->bytes().size() - info.uncompressed_size) fail("it is cut short or damaged");
    const std::string_view entry = file_->bytes().substr(start, info.uncompressed_size);
    uLong checksum = 0;
    for (size_t done = 0; done < entry.size(); done += kChunk) {
      const std::string_view part = entry.substr(done, kChunk);
      checksum = crc32_z(checksum, reinterpret_cast<const Bytef*>(part.data()), part.size());
      if (done > 0) file_->release_pages();
    }
    if (checksum != info.crc) fail("it is damaged: its checksum is wrong");
    return {header.dtype, header.shape, row_major(header.shape),
            entry.data() + entry.size() - bytes, file_};
  }

  Tensor unpack(const data::NpyHeader& header) {
    Tensor array = room_for(header.dtype, header.shape);
    const size_t element = size_of(header.dtype);
    for (size_t done = 0; done < array.bytes(); done += kChunk) {
      const std::span part(array.data<char>() + done, std::min(kChunk, array.bytes() - done));
      read_exactly(archive_.get(), part.data(), part.size());
      for (size_t at = 0; header.big_endian && at < part.size(); at += element)
        std::ranges::reverse(part.subspan(at, element));
      if (done > 0) release_pages();
    }
    if (unzCloseCurrentFile(archive_.get()) != UNZ_OK) fail("it is damaged: its checksum is wrong");
    return array;
  }

  /// From Fortran's order, a few samples at a time, so that what is read stays in cache.
  Tensor by_rows(const Tensor& stored) {
    constexpr int64_t kRows = 64;
    Shape shape = stored.shape();
    Axes order = axis_range(0, stored.rank());
    std::ranges::reverse(order);
    const Strides strides = dense_strides(shape, order);
    Tensor array = room_for(stored.dtype(), shape);
    const int64_t rows = shape[0];
    size_t written = 0;
    for (int64_t row = 0; row < rows; row += kRows) {
      shape[0] = std::min(kRows, rows - row);
      const Tensor part = array.view(shape, array.strides(), row * array.strides()[0]);
      part.copy_from(stored.view(shape, strides, row));
      if (written += part.bytes(); written < kChunk) continue;
      written = 0;
      release_pages();
    }
    return array;
  }

  Tensor room_for(DType dtype, const Shape& shape) {
    const size_t bytes = element_count(shape) * size_of(dtype);
    if (bytes <= kLargestInMemory) return {dtype, shape};
    const auto& file = arrays_.files.emplace_back(std::make_shared<const MappedFile>(bytes));
    return {dtype, shape, row_major(shape), file->bytes().data(), file};
  }

  void release_pages() const {
    for (const auto& file : arrays_.files) file->release_pages();
  }

  std::shared_ptr<const MappedFile> file_;
  data::MappedArrays arrays_;
  std::unique_ptr<void, int (*)(unzFile)> archive_{nullptr, unzClose};
  uint64_t unpacked_ = 0;
};

bool write_entry(zipFile archive, const std::string& name, const Tensor& given) {
  const bool has_type = given.dtype() < DType::BFloat16;
  const Tensor array = has_type
                           ? given.contiguous()
                           : given.astype(is_float(given.dtype()) ? DType::Float32 : DType::Int8);
  const std::string preamble = data::npy_preamble(array.dtype(), array.shape());
  zip_fileinfo info{};
  info.tmz_date.tm_mday = 1;
  bool written = zipOpenNewFileInZip64(archive, (name + ".npy").c_str(), &info, nullptr, 0, nullptr,
                                       0, nullptr, 0, 0, array.bytes() > 1 << 30 ? 1 : 0) == ZIP_OK;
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

data::MappedArrays data::map_npz(const std::filesystem::path& path,
                                 const std::vector<std::string>& needed, bool only_needed) {
  return NpzReader(path).read(needed, only_needed);
}

Tensors read_npz(const std::filesystem::path& path, const std::vector<std::string>& needed) {
  return within(path.string(), [&] {
    data::MappedArrays arrays = data::map_npz(path, needed, false);
    for (auto& [name, array] : arrays.tensors) {
      array = array.clone();
      for (const auto& file : arrays.files) file->release_pages();
    }
    return std::move(arrays.tensors);
  });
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
