// PagedAttention for stock OpenVINO: the twin of the op in transformations/ops.py.

#pragma once

#include <cstdint>
#include <openvino/op/op.hpp>

namespace pagedcl {

// Appends the step's keys and values to a paged cache, then attends causally.
//
// query, key, value and the output are [tokens, heads * size]. For `evaluate` they are f32, and each
// cache is f32 [blocks, block size * num_kv_heads * size], which it changes in place.
class PagedAttention : public ov::op::Op {
public:
    OPENVINO_OP("PagedAttention");

    enum Port : size_t {
        QUERY,
        KEY,
        VALUE,
        KEY_CACHE,
        VALUE_CACHE,
        PAST_LENS,
        SUBSEQUENCE_BEGINS,
        BLOCK_INDICES,
        BLOCK_INDICES_BEGINS,
        ALIBI_SLOPES,  // [num_heads], or empty
        SINKS,         // [num_heads], or empty
        PORT_COUNT,
    };

    struct Attributes {
        int64_t format_version = 0;  // so that a file without one is refused
        int64_t num_heads = 0;
        int64_t num_kv_heads = 0;
        int64_t k_head_size = 0;
        int64_t v_head_size = 0;
        double scale = 0;
        int64_t sliding_window = 0;  // 0: none
        double softcap = 0;          // 0: none
        bool write_kv_cache = true;  // false: an earlier node has put the step into the same caches
        int64_t chunk_size = 0;      // a query sees only the keys of its own chunk; 0: none
    };

    PagedAttention() = default;
    PagedAttention(const ov::OutputVector& inputs, const Attributes& attributes);

    void validate_and_infer_types() override;
    bool visit_attributes(ov::AttributeVisitor& visitor) override;
    std::shared_ptr<ov::Node> clone_with_new_inputs(const ov::OutputVector& inputs) const override;

    bool has_evaluate() const override { return true; }
    bool evaluate(ov::TensorVector& outputs, const ov::TensorVector& inputs) const override;

private:
    Attributes attributes_;
};

}  // namespace pagedcl
