#include "gpu_ops.hpp"

#include <algorithm>

#include "paged_attention.hpp"

namespace pagedcl {
namespace {

constexpr int64_t MAX_PARTS = 32;
constexpr int64_t KEYS_WORTH_A_PART = 256;

int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

}  // namespace

GpuOp::GpuOp(size_t inputs, ov::element::Type output_type, std::initializer_list<const char*> more_attributes)
    : inputs_(inputs), output_type_(output_type) {
    for (const char* name : {"format_version", "variant", "width"}) attributes_[name] = 0;
    for (const char* name : more_attributes) attributes_[name] = 0;
}

void GpuOp::validate_and_infer_types() {
    NODE_VALIDATION_CHECK(this, attribute("format_version") == FORMAT_VERSION, "it has format version ",
                          attribute("format_version"), ", and this extension reads version ", FORMAT_VERSION,
                          ": transform the original model again");
    NODE_VALIDATION_CHECK(this, get_input_size() == inputs_, "it takes ", inputs_, " inputs");
    for (const auto& [name, value] : attributes_)
        NODE_VALIDATION_CHECK(this, value > 0, "its ", name, " must be positive");
    for (size_t port = 0; port < inputs_; ++port) {
        NODE_VALIDATION_CHECK(this, get_input_element_type(port) != ov::element::f16,
                              "it computes in f32: compile with INFERENCE_PRECISION_HINT f32");
    }
    const Axes axes = leading_axes();
    set_output_type(0, output_type_, ov::PartialShape{axes[0], axes[1], axes[2], attribute("width")});
}

bool GpuOp::visit_attributes(ov::AttributeVisitor& visitor) {
    for (auto& [name, value] : attributes_) visitor.on_attribute(name, value);
    return true;
}

std::shared_ptr<ov::Node> GpuOp::copy_into(std::shared_ptr<GpuOp> copy, const ov::OutputVector& inputs) const {
    copy->attributes_ = attributes_;
    copy->set_arguments(inputs);
    copy->constructor_validate_and_infer_types();
    return copy;
}

int64_t GpuOp::extent(size_t port, size_t axis) const {
    const ov::PartialShape& shape = get_input_partial_shape(port);
    NODE_VALIDATION_CHECK(this, shape.rank() == 4, "its input ", port, " must have four axes, not ", shape);
    return shape[axis].is_static() ? shape[axis].get_length() : DYNAMIC;
}

bool GpuOp::agree(int64_t first, int64_t second) {
    return first == second || first == DYNAMIC || second == DYNAMIC;
}

// An attention op's tiles, each in as many parts as keep the device's workers busy.
GpuOp::Axes GpuOp::divide(int64_t tiles, int64_t keys) const {
    if (tiles == DYNAMIC) return {DYNAMIC, DYNAMIC, attribute("work_group")};
    const int64_t jobs = tiles * attribute("kv_heads");
    const int64_t workers_each = attribute("workers") / std::max<int64_t>(jobs, 1);
    const int64_t parts = std::min({workers_each, ceil_div(keys, KEYS_WORTH_A_PART), MAX_PARTS});
    return {jobs, std::max<int64_t>(parts, 1), attribute("work_group")};
}

// Inputs: query, key, value, mask, per_head.
PagedclSdpaOpt::PagedclSdpaOpt()
    : GpuOp(5, ov::element::f32, {"kv_heads", "tile_rows", "work_group", "workers"}) {}

GpuOp::Axes PagedclSdpaOpt::leading_axes() const {
    const auto [batch, heads, queries] = query_axes();
    const int64_t keys = extent(1, 2);
    const auto broadcasts = [this](size_t port, std::initializer_list<int64_t> to) {
        size_t axis = 0;
        return std::all_of(to.begin(), to.end(), [&](int64_t wanted) {
            const int64_t size = extent(port, axis++);
            return size == 1 || agree(size, wanted);
        });
    };
    const int64_t kv_heads = attribute("kv_heads");
    NODE_VALIDATION_CHECK(this,
                          agree(keys, extent(2, 2)) && broadcasts(1, {batch, kv_heads}) &&
                              broadcasts(2, {batch, kv_heads}) && broadcasts(3, {batch, heads, queries, keys}),
                          "query, key, value and mask do not match");
    if (std::min({batch, queries, keys}) == DYNAMIC) return divide(DYNAMIC, keys);
    return divide(batch * ceil_div(queries * heads / kv_heads, attribute("tile_rows")), keys);
}

// Inputs: query, parts, per_head.
PagedclSdpaReduce::PagedclSdpaReduce() : GpuOp(3, ov::element::f32, {}) {}

GpuOp::Axes PagedclSdpaReduce::leading_axes() const { return query_axes(); }

// Inputs: past_lens, subsequence_begins, block_indices, block_indices_begins.
PagedclCheckTable::PagedclCheckTable() : GpuOp(4, ov::element::i32, {}) {}

GpuOp::Axes PagedclCheckTable::leading_axes() const { return {1, 1, 1}; }

// Inputs: key, value, key_cache, value_cache, table, block_indices.
PagedclWriteCache::PagedclWriteCache() : GpuOp(6, ov::element::i32, {}) {}

GpuOp::Axes PagedclWriteCache::leading_axes() const {
    NODE_VALIDATION_CHECK(this, agree(extent(0, 0), extent(1, 0)), "there must be as many keys as values");
    return {extent(0, 0), 1, 1};
}

// Inputs: query, key_cache, value_cache, table, block_indices, kept, per_head.
PagedclPagedAttention::PagedclPagedAttention()
    : GpuOp(7, ov::element::f32,
            {"kv_heads", "tile_rows", "work_group", "workers", "max_sequences", "max_keys"}) {}

GpuOp::Axes PagedclPagedAttention::leading_axes() const {
    const int64_t tokens = extent(0, 0), tile_rows = attribute("tile_rows");
    NODE_VALIDATION_CHECK(this, agree(tokens, extent(5, 0)), "there must be as many queries as keys");
    const int64_t sequences = std::min(tokens, attribute("max_sequences"));
    const int64_t rows = tokens * extent(0, 1) / attribute("kv_heads") + sequences * (tile_rows - 1);
    return divide(tokens == DYNAMIC ? DYNAMIC : rows / tile_rows, attribute("max_keys"));
}

// Inputs: query, parts, per_head, table, kept.
PagedclPagedReduce::PagedclPagedReduce() : GpuOp(5, ov::element::f32, {}) {}

GpuOp::Axes PagedclPagedReduce::leading_axes() const { return query_axes(); }

}  // namespace pagedcl
