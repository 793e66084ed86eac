// .npz files: zip archives of .npy arrays.
#include "data/arrays/npz.hpp"

#include <zip.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <deque>

#include "core/fail.hpp"
#include "core/file_kinds.hpp"
#include "core/interrupt.hpp"
#include "core/shape.hpp"
#include "data/arrays/npy.hpp"

namespace onnxgrad {
namespace {

constexpr size_t kChunk = size_t{8} << 20;
constexpr uint64_t kLargestUnpacked = uint64_t{256} << 30;
constexpr uint64_t kBestRatio = 1032;  // The highest compression ratio of deflate.

using Archive = std::unique_ptr<zip_t, decltype(&zip_discard)>;

/// A large array stays in the file if it is uncompressed, little-endian and row-major. All others
/// are unpacked once.
class NpzReader {
 public:
  explicit NpzReader(const std::filesystem::path& path)
      : arrays_{{}, std::make_shared<const InputFile>(path)} {
    std::string head(std::min<size_t>(arrays_.file->size(), 512), '\0');
    arrays_.file->read(0, head);
    refuse_other_kinds(head, kNpzFile);
    stream_ = open_stream(path);
    if (stream_ == nullptr) fail("cannot open the file: {}", std::strerror(errno));
    // The source closes the stream, and the archive frees the source.
    zip_source_t* const source = zip_source_filep_create(stream_, 0, -1, nullptr);
    archive_.reset(zip_open_from_source(source, ZIP_RDONLY, nullptr));
    if (archive_) return;
    zip_source_free(source);
    if (!head.starts_with("PK"))
      fail(
          "it is not an .npz file. Other data must be a folder, or have a name that shows its "
          "kind, such as .csv, .tsv, .jsonl or .safetensors");
    fail("it is cut short, as by a download that did not finish, or damaged");
  }

  data::Arrays read(const std::vector<std::string>& needed, bool only_needed) {
    for (int64_t index = 0; index < zip_get_num_entries(archive_.get(), 0); ++index) {
      zip_stat_t info{};
      if (zip_stat_index(archive_.get(), index, 0, &info) != 0)
        fail("its list of arrays is damaged");
      std::string name = info.name;
      // Archivers add folders and files of their own.
      if (!name.ends_with(".npy") || name.starts_with("__MACOSX/")) continue;
      name.resize(name.size() - 4);
      if (only_needed && !contains(needed, name)) {
        arrays_.tensors[name] = {};
        continue;
      }
      within(fmt::format("array \"{}\"", name),
             [&] { read_entry(name, info, contains(needed, name)); });
    }
    if (arrays_.tensors.empty()) fail("it holds no arrays of numbers");
    return std::move(arrays_);
  }

 private:
  void check_sizes(const zip_stat_t& info) {
    if (info.encryption_method != ZIP_EM_NONE) fail("it is encrypted");
    const bool is_stored = info.comp_method == ZIP_CM_STORE;
    if (!is_stored && info.comp_method != ZIP_CM_DEFLATE)
      fail("it is compressed in a way that is not supported");
    const uint64_t available = arrays_.file->size();
    if (info.comp_size > available || info.size > info.comp_size * (is_stored ? 1 : kBestRatio)) {
      fail("it is damaged: {} bytes cannot hold the {} that it claims",
           std::min(info.comp_size, available), info.size);
    }
    unpacked_ += is_stored ? 0 : info.size;
    if (unpacked_ > kLargestUnpacked) {
      fail("the file unpacks to more than the limit of {} GiB: write it with numpy.savez",
           kLargestUnpacked >> 30);
    }
  }

  void read_exactly(void* target, size_t bytes) {
    poll_interrupt();
    if (zip_fread(entry_.get(), target, bytes) != static_cast<int64_t>(bytes))
      fail("it is cut short or damaged");
  }

  /// libzip compares the checksum when it reaches the end.
  void finish_entry() {
    if (char more = 0; zip_fread(entry_.get(), &more, 1) != 0)
      fail("it is damaged: its checksum is wrong");
  }

  /// Subtracts the header's length from `size`, which leaves the bytes of the elements.
  data::NpyHeader read_header(uint64_t& size) {
    std::array<char, 8> start{};
    read_exactly(start.data(), start.size());
    if (!std::string_view(start.data(), start.size()).starts_with(data::kNpyMagic))
      fail("it is not a NumPy array");
    uint32_t length = 0;
    const size_t length_bytes = start[6] == 1 ? 2 : 4;
    read_exactly(&length, length_bytes);
    const uint64_t ahead = start.size() + length_bytes + length;
    if (ahead > size || length > 1 << 20) fail("its header is damaged");
    std::string text(length, ' ');
    read_exactly(text.data(), length);
    size -= ahead;
    return data::parse_npy_header(text);
  }

  /// An array whose type is not supported is left out.
  void read_entry(const std::string& name, const zip_stat_t& info, bool needed) {
    check_sizes(info);
    entry_.reset(zip_fopen_index(archive_.get(), info.index, 0));
    if (!entry_) fail("it is damaged");
    uint64_t size = info.size;
    const data::NpyHeader header = read_header(size);
    if (header.dtype == DType::Undefined) {
      if (needed) fail("its type is \"{}\", but it must hold numbers or booleans", header.type);
      return;
    }
    const size_t bytes = element_count(header.shape) * size_of(header.dtype);
    if (bytes != size)
      fail("{} {} takes {} bytes, but there are {}", header.dtype, header.shape, bytes, size);
    const bool is_transposed = header.column_major && header.shape.size() > 1 && bytes > 0;
    if (info.comp_method == ZIP_CM_STORE && !header.big_endian && !is_transposed &&
        bytes > data::kLargestInMemory)
      return leave_in_file(name, header, bytes);
    const Tensor array = unpack(header);
    arrays_.offsets.erase(name);  // In case an earlier entry had the same name.
    arrays_.tensors[name] = is_transposed ? by_rows(array) : array;
  }

  /// Reads through the array once, to verify its checksum. libzip does not report an entry's
  /// offset, so that is taken from the position of the underlying stream.
  void leave_in_file(const std::string& name, const data::NpyHeader& header, size_t bytes) {
    const auto offset = static_cast<size_t>(ftello(stream_));
    std::string chunk(size_t{1} << 20, '\0');
    for (size_t done = 0; done < bytes; done += chunk.size())
      read_exactly(chunk.data(), std::min(chunk.size(), bytes - done));
    if (static_cast<size_t>(ftello(stream_)) != offset + bytes) fail("its place cannot be found");
    finish_entry();
    arrays_.add_stored(name, header.dtype, header.shape, offset);
  }

  Tensor unpack(const data::NpyHeader& header) {
    Tensor array = room_for(header.dtype, header.shape);
    const size_t element = size_of(header.dtype);
    for (size_t done = 0; done < array.bytes(); done += kChunk) {
      const std::span part(array.data<char>() + done, std::min(kChunk, array.bytes() - done));
      read_exactly(part.data(), part.size());
      for (size_t at = 0; header.big_endian && at < part.size(); at += element)
        std::ranges::reverse(part.subspan(at, element));
      arrays_.release_pages();
    }
    finish_entry();
    return array;
  }

  /// Converts column-major to row-major, a few samples at a time, so that reads stay in cache.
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
      arrays_.release_pages();
    }
    return array;
  }

  /// Allocates in memory, or for a large array in a mapped temporary file.
  Tensor room_for(DType dtype, const Shape& shape) {
    const size_t bytes = element_count(shape) * size_of(dtype);
    if (bytes <= data::kLargestInMemory) return {dtype, shape};
    const auto& file = arrays_.unpacked.emplace_back(std::make_shared<const MappedFile>(bytes));
    return {dtype, shape, row_major(shape), file->bytes().data(), file};
  }

  data::Arrays arrays_;
  std::FILE* stream_ = nullptr;
  Archive archive_{nullptr, zip_discard};
  std::unique_ptr<zip_file_t, decltype(&zip_fclose)> entry_{nullptr, zip_fclose};
  uint64_t unpacked_ = 0;
};

/// libzip reads an entry's data only when the archive is closed, so this must live until then.
struct NpyEntry {
  std::string preamble;
  Tensor array;
};

/// libzip marks a name outside ASCII as UTF-8, and turns to zip64 where sizes need it.
bool add_entry(zip_t* archive, const std::string& name, const NpyEntry& entry) {
  const std::array<zip_buffer_fragment_t, 2> parts{
      {{reinterpret_cast<uint8_t*>(const_cast<char*>(entry.preamble.data())),
        entry.preamble.size()},
       {entry.array.data<uint8_t>(), entry.array.bytes()}}};
  zip_source_t* const source =
      zip_source_buffer_fragment(archive, parts.data(), entry.array.size() > 0 ? 2 : 1, 0);
  const int64_t index = zip_file_add(archive, (name + ".npy").c_str(), source, 0);
  if (index < 0) zip_source_free(source);
  // A fixed date, zip's earliest (1980-01-01), makes equal arrays give equal files.
  return index >= 0 && zip_set_file_compression(archive, index, ZIP_CM_STORE, 0) == 0 &&
         zip_file_set_dostime(archive, index, 0, 0x21, 0) == 0;
}

}  // namespace

data::Arrays data::open_npz(const std::filesystem::path& path,
                            const std::vector<std::string>& needed, bool only_needed) {
  return NpzReader(path).read(needed, only_needed);
}

Tensors read_npz(const std::filesystem::path& path, const std::vector<std::string>& needed) {
  return within(path.string(), [&] {
    data::Arrays arrays = data::open_npz(path, needed, false);
    for (auto& [name, array] : arrays.tensors) {
      if (array.bytes() > data::kLargestInMemory) array = arrays.whole(name);
      arrays.release_pages();
    }
    return std::move(arrays.tensors);
  });
}

void write_npz(const std::filesystem::path& path, const Tensors& arrays) {
  AtomicFile file(path);
  Archive archive(zip_open(file.hand_over().string().c_str(), ZIP_CREATE | ZIP_TRUNCATE, nullptr),
                  zip_discard);
  if (!archive) fail("{}: cannot write the file: {}", path.string(), std::strerror(errno));
  std::deque<NpyEntry> entries;
  const auto add = [&](const Tensors::value_type& named) {
    const Tensor& given = named.second;
    const Tensor array = given.dtype() < DType::BFloat16
                             ? given.contiguous()
                             : given.astype(is_float(given.dtype()) ? DType::Float32 : DType::Int8);
    entries.push_back({data::npy_preamble(array.dtype(), array.shape()), array});
    return add_entry(archive.get(), named.first, entries.back());
  };
  if (!std::ranges::all_of(arrays, add) || zip_close(archive.get()) != 0)
    fail("{}: cannot write the file: {}", path.string(), zip_strerror(archive.get()));
  std::ignore = archive.release();  // Closing has freed it.
  if (arrays.empty()) fail("{}: there are no arrays to write", path.string());
  file.commit();
}

}  // namespace onnxgrad
