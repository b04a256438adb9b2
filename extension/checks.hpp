// What the ops' `validate_and_infer_types` functions share.

#pragma once

#include <cstdint>
#include <openvino/core/node.hpp>
#include <vector>

namespace pagedcl {

constexpr int64_t FORMAT_VERSION = 1;  // of all our ops

inline void check_format(const ov::Node* node, int64_t version, size_t inputs) {
    NODE_VALIDATION_CHECK(node, version == FORMAT_VERSION, node->get_type_name(), " has format version ", version,
                          ", and this extension reads version ", FORMAT_VERSION,
                          ": transform the original model again");
    NODE_VALIDATION_CHECK(node, node->get_input_size() == inputs, node->get_type_name(), " takes ", inputs,
                          " inputs");
}

// Checks that the first inputs are [tokens, width], one for each of `widths`.
inline ov::Dimension count_tokens(const ov::Node* node, const std::vector<int64_t>& widths) {
    ov::Dimension tokens;
    for (size_t port = 0; port < widths.size(); ++port) {
        const ov::PartialShape& given = node->get_input_partial_shape(port);
        ov::PartialShape shape{tokens, widths[port]};
        NODE_VALIDATION_CHECK(node, ov::PartialShape::merge_into(shape, given), "its input ", port, " is ", given,
                              ", not [tokens,", widths[port], "]");
        tokens = shape[0];
    }
    return tokens;
}

}  // namespace pagedcl
