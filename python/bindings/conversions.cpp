// Converts between Python objects and the library's tensors, paths and names. Arrays are shared
// without a copy, through DLPack, where their type and alignment allow.
#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>

#include "bindings.hpp"
#include "core/fail.hpp"

namespace onnxgrad::python {
namespace {

using Array = nb::ndarray<nb::ro>;
using Code = nb::dlpack::dtype_code;

/// Undefined if DLPack's type has no counterpart.
DType dtype_of_array(const Array& array) {
  const nb::dlpack::dtype type = array.dtype();
  if (type.bits < 8) return DType::Undefined;
  switch (static_cast<Code>(type.code)) {
    case Code::Int: return dtype_named(fmt::format("int{}", type.bits));
    case Code::UInt: return dtype_named(fmt::format("uint{}", type.bits));
    case Code::Float: return dtype_named(fmt::format("float{}", type.bits));
    case Code::Bfloat: return DType::BFloat16;
    case Code::Bool: return DType::Bool;
    default: return DType::Undefined;
  }
}

Tensor wrap(const Array& array, DType dtype) {
  Shape shape;
  Strides strides;
  for (size_t axis = 0; axis < array.ndim(); ++axis) {
    shape.push_back(static_cast<int64_t>(array.shape(axis)));
    strides.push_back(array.stride(axis));
  }
  const auto owner = std::make_shared<Array>(array);
  if (array.device_type() != nb::device::cuda::value)
    return {dtype, shape, strides, array.data(), owner};
  return borrow_from_gpu(array.device_id(), dtype, shape, strides, const_cast<void*>(array.data()),
                         owner);
}

/// For lists, numbers, and arrays whose type, byte order or alignment DLPack cannot give.
Tensor through_numpy(nb::handle object) {
  const nb::module_ numpy = nb::module_::import_("numpy");
  const nb::object given = numpy.attr("asarray")(object);
  const auto name = nb::cast<std::string>(given.attr("dtype").attr("name"));
  const DType dtype = dtype_named(name);
  if (dtype == DType::Undefined)
    fail("its type is {}, but it must hold real numbers or booleans", name);
  const nb::object copy = given.attr("astype")(to_numpy_dtype(dtype), "order"_a = "C");
  return wrap(nb::cast<Array>(copy.attr("view")(fmt::format("u{}", size_of(dtype)))), dtype);
}

/// NumPy knows bfloat16, the floats of 8 bits or fewer, and 4-bit and 2-bit integers only through
/// ml_dtypes, which need not be installed.
DType type_for_numpy(DType dtype) {
  if (dtype < DType::BFloat16) return dtype;
  try {
    nb::module_::import_("ml_dtypes");
    return dtype;
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_ImportError)) throw;
    return is_float(dtype) ? DType::Float32 : is_unsigned(dtype) ? DType::UInt8 : DType::Int8;
  }
}

}  // namespace

std::string kind_of(nb::handle object) { return nb::inst_name(object).c_str(); }

Tensor to_tensor(nb::handle array, const std::string& name) {
  try {
    if (Array direct; nb::try_cast(array, direct, false) && direct.is_valid()) {
      if (const int place = direct.device_type(); place != nb::device::cpu::value &&
                                                  place != nb::device::cuda::value &&
                                                  place != nb::device::cuda_host::value)
        fail("it must be in the memory of the CPU or of an NVIDIA GPU");
      if (direct.device_type() == nb::device::cuda::value && nb::hasattr(array, "__dlpack__")) {
        // Told of CUDA's default stream, which we wait for, the owner makes that wait for its own.
        const nb::object plain =
            nb::hasattr(array, "detach") ? array.attr("detach")() : nb::borrow(array);
        direct = nb::cast<Array>(plain.attr("__dlpack__")("stream"_a = 1));
      }
      const DType dtype = dtype_of_array(direct);
      if (dtype != DType::Undefined &&
          reinterpret_cast<uintptr_t>(direct.data()) % size_of(dtype) == 0) {
        return wrap(direct, dtype);
      }
    }
    return through_numpy(array);
  } catch (const Error& error) {
    fail("\"{}\": {}", name, error.what());
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    fail("\"{}\": it is not an array: {}", name, nb::str(error.value()).c_str());
  }
}

/// If `value` is lists of token ids of unequal lengths, it pads them on the right, and adds the
/// mask that hides the padding. A mask that the caller gives replaces that.
static bool pad_token_lists(const std::string& name, nb::handle value, Tensors& tensors) {
  std::vector<std::vector<int64_t>> rows;
  const auto length = [](const auto& row) { return std::ssize(row); };
  if (!(name.ends_with("_ids") || name.ends_with("attention_mask") || name == "labels") ||
      !nb::isinstance<nb::list>(value) || !nb::try_cast(value, rows) || rows.empty())
    return false;
  const int64_t longest = length(std::ranges::max(rows, {}, length));
  if (length(std::ranges::min(rows, {}, length)) == longest) return false;
  std::vector<int64_t> padded, mask;
  for (const std::vector<int64_t>& row : rows) {
    padded.insert(padded.end(), row.begin(), row.end());
    mask.resize(padded.size(), 1);
    padded.resize(padded.size() + longest - row.size(), name == "labels" ? -100 : 0);
    mask.resize(padded.size(), 0);
  }
  const Shape shape{std::ssize(rows), longest};
  tensors[name] = Tensor::from(shape, padded);
  if (name.ends_with("input_ids"))
    tensors.emplace(name.substr(0, name.size() - 9) + "attention_mask", Tensor::from(shape, mask));
  return true;
}

Tensors to_tensors(nb::handle mapping, const char* what, bool lenient) {
  if (!nb::hasattr(mapping, "keys")) {
    fail("{} must map names to arrays, but is of type {}", what, kind_of(mapping));
  }
  Tensors tensors;
  for (const nb::handle key : mapping.attr("keys")()) {
    if (!nb::isinstance<nb::str>(key))
      fail("the keys of {} must be strings, but one is of type {}", what, kind_of(key));
    const auto name = nb::cast<std::string>(key);
    const nb::object value = mapping[key];
    Tensor& tensor = tensors[name];
    if (lenient && pad_token_lists(name, value, tensors)) continue;
    try {
      tensor = to_tensor(value, name);
    } catch (const Error&) {
      if (!lenient) throw;
    }
  }
  return tensors;
}

nb::object to_numpy_dtype(DType dtype) {
  if (dtype == DType::Undefined) return nb::none();
  const std::string name(name_of(type_for_numpy(dtype)));
  return nb::module_::import_("numpy").attr("dtype")(name);
}

nb::object to_array(const Tensor& tensor) {
  if (const DType wider = type_for_numpy(tensor.dtype()); wider != tensor.dtype())
    return to_array(tensor.astype(wider));
  auto kept = std::make_unique<Tensor>(tensor.contiguous());
  void* const data = kept->data();
  const nb::capsule owner(kept.release(),
                          [](void* held) noexcept { delete static_cast<Tensor*>(held); });
  const std::vector<size_t> shape(tensor.shape().begin(), tensor.shape().end());
  const nb::dlpack::dtype bits{static_cast<uint8_t>(Code::UInt),
                               static_cast<uint8_t>(8 * size_of(tensor.dtype())), 1};
  return nb::cast(nb::ndarray<nb::numpy>(data, shape.size(), shape.data(), owner, nullptr, bits))
      .attr("view")(to_numpy_dtype(tensor.dtype()));
}

nb::dict to_dict(const Tensors& tensors, const std::vector<std::string>& order) {
  nb::dict result;
  for (const std::string& name : order) result[nb::cast(name)] = to_array(tensors.at(name));
  return result;
}

bool is_path(nb::handle object) {
  return nb::isinstance<nb::str>(object) || nb::hasattr(object, "__fspath__");
}

std::filesystem::path to_path(nb::handle object) {
  std::filesystem::path path;
  if (!is_path(object) || !nb::try_cast(object, path))
    fail("{} is not a path", nb::repr(object).c_str());
  return path;
}

std::vector<std::string> to_names(nb::handle object, const char* what) {
  if (object.is_none()) return {};
  if (nb::isinstance<nb::str>(object)) return {nb::cast<std::string>(object)};
  std::vector<std::string> names;
  if (!nb::isinstance<nb::iterable>(object) || !nb::try_cast(nb::list(object), names)) {
    fail("{} must be a list of strings, but is {}", what, nb::repr(object).c_str());
  }
  return names;
}

}  // namespace onnxgrad::python
