// What the ops' `evaluate` functions share.

#pragma once

#include <algorithm>
#include <cmath>
#include <openvino/core/except.hpp>
#include <openvino/runtime/tensor.hpp>
#include <vector>

namespace pagedcl {

template <typename T>
const T* elements(const ov::Tensor& tensor, const char* name) {
    const ov::element::Type type = ov::element::from<T>();
    OPENVINO_ASSERT(tensor.get_element_type() == type, name, " must be ", type, ", not ",
                    tensor.get_element_type());
    return static_cast<const T*>(tensor.data());
}

template <typename T>
std::vector<T> to_vector(const ov::Tensor& tensor, const char* name) {
    if (tensor.get_size() == 0) return {};
    const T* first = elements<T>(tensor, name);
    return {first, first + tensor.get_size()};
}

// Whether `begins` cuts 0 to `total` into `count` ranges.
inline bool partitions(const std::vector<int32_t>& begins, size_t count, int64_t total) {
    return begins.size() == count + 1 && begins.front() == 0 && begins.back() == total &&
           std::is_sorted(begins.begin(), begins.end());
}

// In a tensor that began as zeros, a row that was never written has no bit set.
inline bool is_blank(const float* row, int64_t width) {
    return std::all_of(row, row + width, [](float x) { return x == 0 && !std::signbit(x); });
}

inline void mark_written(float* row, int64_t width) {
    if (is_blank(row, width)) *row = -0.0f;
}

}  // namespace pagedcl
