// Reads a tensor's address and shape without running Python code.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <cstring>
#include <string_view>

namespace unicomm {

// The bytes that identify a call. A std::string would show in the time of a small one.
class Key {
 public:
  void append(const void* bytes, size_t count) {
    if (size_ + count <= sizeof bytes_) std::memcpy(bytes_ + size_, bytes, count);
    size_ += count;
  }
  template <class T>
  void append(const T& value) {
    append(&value, sizeof value);
  }

  bool fits() const { return size_ <= sizeof bytes_; }
  // Only while it fits.
  std::string_view view() const { return {bytes_, size_}; }

 private:
  char bytes_[8192];
  size_t size_ = 0;
};

struct Extent {
  uintptr_t address;
  size_t bytes, item_bytes;
};

// Views the tensors of one Python type, through DLPack's C exchange API or the buffer protocol.
class TensorViewer {
 public:
  explicit TensorViewer(nanobind::handle type)
      : type_(nanobind::borrow(type)),
        is_dense_(nanobind::getattr(type, "is_dense", nanobind::handle())),
        is_neg_(nanobind::getattr(type, "is_neg", nanobind::handle())),
        storage_offset_(nanobind::getattr(type, "storage_offset", nanobind::handle())) {
    const auto capsule = nanobind::getattr(type, "__dlpack_c_exchange_api__", nanobind::none());
    if (!PyCapsule_IsValid(capsule.ptr(), kCapsule)) return;
    const auto* api = static_cast<const Exchange*>(PyCapsule_GetPointer(capsule.ptr(), kCapsule));
    if (api->major == 1) view_ = api->view;
  }

  bool views(PyObject* object) const { return (PyObject*)Py_TYPE(object) == type_.ptr(); }

  // Paddle's DLPack takes any tensor for a dense one, and crashes on a sparse or distributed one.
  bool can_view(PyObject* object) const { return !is_dense_ || ask(is_dense_, object) == 1; }

  // Appends what identifies the tensor's spec to `key`. False for all but a plainly dense tensor.
  // The first `skipped` lengths, 0 or 1, are left out.
  bool view(PyObject* object, Key& key, Extent& extent, int skipped) const {
    key.append(type_.ptr());
    const bool viewed = view_ ? from_dlpack(object, key, extent, skipped)
                              : from_buffer(object, key, extent, skipped);
    if (!viewed) ignore_refusal();
    return viewed;
  }

  // False if the viewed memory does not hold the tensor's values. torch hides two such cases from
  // DLPack: a lazy negation, and a view of a freed storage, whose address is its offset alone.
  bool is_plain(PyObject* object, const Extent& extent) const {
    if (is_neg_ && ask(is_neg_, object) != 0) return false;
    if (!storage_offset_ || extent.address >= kBeyondAnyOffset) return true;
    const int64_t offset = ask(storage_offset_, object);
    return offset >= 0 && extent.address > offset * extent.item_bytes;
  }

 private:
  static constexpr uint64_t kBeyondAnyOffset = uint64_t{1} << 44;

  // A framework refuses a tensor from native code. An error that has passed through Python code
  // may be a signal handler's instead, and must not be lost.
  static void ignore_refusal() {
    if (!PyErr_Occurred()) return;
    nanobind::python_error error;
    if (error.traceback() || !error.matches(PyExc_Exception)) throw error;
  }

  // The method's result, or -1 if it refuses.
  static int64_t ask(nanobind::handle method, PyObject* object) {
    const auto answer = nanobind::steal(PyObject_Vectorcall(method.ptr(), &object, 1, nullptr));
    const int64_t value = answer ? PyLong_AsLongLong(answer.ptr()) : -1;
    if (value < 0) ignore_refusal();
    return value;
  }

  // The layouts of DLTensor and DLPackExchangeAPI in DLPack 1.x.
  struct Tensor {
    void* data;
    int32_t device_type, device_id, ndim;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
  };
  struct Exchange {
    uint32_t major, minor;
    void *older, *allocate, *export_managed, *import_managed;
    int (*view)(void* object, Tensor* out);
  };
  static constexpr const char* kCapsule = "dlpack_exchange_api";
  static constexpr uint8_t kUnsigned = 1, kComplex = 5;

  // torch hides lazy conjugation from DLPack, so complex tensors are left out.
  bool from_dlpack(PyObject* object, Key& key, Extent& extent, int skipped) const {
    Tensor tensor{};
    if (view_(object, &tensor) != 0 || tensor.code == kComplex || tensor.ndim == 0) return false;
    int64_t elements = 1;
    for (int dim = tensor.ndim - 1; dim >= 0; elements *= tensor.shape[dim--])
      if (tensor.strides && tensor.strides[dim] != elements) return false;
    key.append(&tensor.device_type, 16);  // through `lanes`
    for (int dim = skipped; dim < tensor.ndim; ++dim) key.append(tensor.shape[dim]);
    extent = {uintptr_t(tensor.data) + tensor.byte_offset,
              size_t(elements) * tensor.bits * tensor.lanes / 8,
              size_t(tensor.bits) * tensor.lanes / 8};
    // torch shows uint4 and its kin as 8-bit integers.
    if (tensor.code <= kUnsigned && tensor.bits == 8)
      key.append(nanobind::hash(nanobind::getattr(object, "dtype")));
    return tensor.data != nullptr;
  }

  static bool from_buffer(PyObject* object, Key& key, Extent& extent, int skipped) {
    Py_buffer buffer;
    if (PyObject_GetBuffer(object, &buffer, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT) != 0) return false;
    key.append(buffer.readonly);
    key.append(buffer.itemsize);  // the format leaves out a record's trailing padding
    key.append(buffer.ndim);
    for (int dim = skipped; dim < buffer.ndim; ++dim) key.append(buffer.shape[dim]);
    key.append(buffer.format, std::strlen(buffer.format) + 1);
    extent = {uintptr_t(buffer.buf), size_t(buffer.len), size_t(buffer.itemsize)};
    PyBuffer_Release(&buffer);
    return true;
  }

  nanobind::object type_, is_dense_, is_neg_, storage_offset_;
  int (*view_)(void*, Tensor*) = nullptr;
};

}  // namespace unicomm
