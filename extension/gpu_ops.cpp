#include "gpu_ops.hpp"

#include <algorithm>

#include "checks.hpp"

namespace pagedcl {
namespace {

constexpr int64_t SHORT_TOKENS = 16;
constexpr int64_t MAX_PARTS = 32;
constexpr int64_t KEYS_WORTH_A_PART = 256;

int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

}  // namespace

GpuOp::GpuOp(size_t inputs, Output output, std::initializer_list<const char*> more_attributes)
    : inputs_(inputs), output_(output) {
    for (const char* name : {"format_version", "variant", "width"}) attributes_[name] = 0;
    for (const char* name : more_attributes) attributes_[name] = 0;
}

void GpuOp::validate_and_infer_types() {
    check_format(this, attribute("format_version"), inputs_);
    for (const auto& [name, value] : attributes_)
        NODE_VALIDATION_CHECK(this, value > 0, "its ", name, " must be positive");
    const bool gives_floats = output_ == Output::FLOATS, names_ports = attributes_.count("port_bytes");
    const ov::element::Type ports = names_ports && attribute("port_bytes") == 2 ? ov::element::f16 : ov::element::f32;
    NODE_VALIDATION_CHECK(this, get_input_element_type(0) == ports || !(names_ports || gives_floats), "it has ", ports,
                          " ports: compile with INFERENCE_PRECISION_HINT ", ports);
    const Axes axes = leading_axes();
    set_output_type(0, gives_floats ? ports : ov::element::i32,
                    ov::PartialShape{axes[0], axes[1], axes[2], attribute("width")});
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

// Of a paged op, whose input 5 has a row for each key.
void GpuOp::check_tokens() const {
    NODE_VALIDATION_CHECK(this, agree(extent(0, 0), extent(5, 0)), "there must be as many queries as keys");
}

// Of an op whose first inputs are query, key, value and perhaps mask.
void GpuOp::check_dense(bool has_mask) const {
    const auto [batch, heads, queries] = query_axes();
    const int64_t keys = extent(1, 2), kv_heads = attribute("kv_heads");
    const auto broadcasts = [this](size_t port, std::initializer_list<int64_t> to) {
        size_t axis = 0;
        return std::all_of(to.begin(), to.end(), [&](int64_t wanted) {
            const int64_t size = extent(port, axis++);
            return size == 1 || agree(size, wanted);
        });
    };
    NODE_VALIDATION_CHECK(this,
                          agree(keys, extent(2, 2)) && broadcasts(1, {batch, kv_heads}) &&
                              broadcasts(2, {batch, kv_heads}) &&
                              (!has_mask || broadcasts(3, {batch, heads, queries, keys})),
                          "query, key, value and mask do not match");
}

// However the sequences share the tokens: each may end in a tile of one row.
int64_t GpuOp::most_tiles(int64_t tokens, int64_t sequences) const {
    if (tokens == DYNAMIC) return DYNAMIC;
    const int64_t tile_rows = attribute("tile_rows");
    return (tokens * extent(0, 1) / attribute("kv_heads") + sequences * (tile_rows - 1)) / tile_rows;
}

GpuOp::Axes GpuOp::dense_parts() const {
    check_dense(true);
    const auto [batch, heads, queries] = query_axes();
    const int64_t keys = extent(1, 2);
    if (std::min({batch, queries, keys}) == DYNAMIC) return divide(DYNAMIC, keys);
    return divide(batch * ceil_div(queries * heads / attribute("kv_heads"), attribute("tile_rows")), keys);
}

// Each tile of each KV head, in as many parts as keep the device's workers busy.
GpuOp::Axes GpuOp::divide(int64_t tiles, int64_t keys) const {
    if (tiles == DYNAMIC) return {DYNAMIC, DYNAMIC, attribute("work_group")};
    const int64_t jobs = tiles * attribute("kv_heads");
    const int64_t workers_each = attribute("workers") / std::max<int64_t>(jobs, 1);
    const int64_t parts = std::min({workers_each, ceil_div(keys, KEYS_WORTH_A_PART), MAX_PARTS});
    return {jobs, std::max<int64_t>(parts, 1), attribute("work_group")};
}

// Inputs: past_lens, subsequence_begins, block_indices, block_indices_begins.
PagedclCheckTable::PagedclCheckTable() : GpuOp(4, Output::INTEGERS, {}) {}

GpuOp::Axes PagedclCheckTable::leading_axes() const { return {1, 1, 1}; }

// Inputs: key, value, key_cache, value_cache, table, block_indices.
PagedclWriteCache::PagedclWriteCache() : GpuOp(6, Output::INTEGERS, {}) {}

GpuOp::Axes PagedclWriteCache::leading_axes() const {
    NODE_VALIDATION_CHECK(this, agree(extent(0, 0), extent(1, 0)), "there must be as many keys as values");
    return {extent(0, 0), 1, 1};
}

// Inputs: query, key_cache, value_cache, table, block_indices, kept, per_head.
PagedclPagedDecode::PagedclPagedDecode()
    : GpuOp(7, Output::INTEGERS, {"port_bytes", "kv_heads", "tile_rows", "work_group", "teams", "max_sequences"}) {}

GpuOp::Axes PagedclPagedDecode::leading_axes() const {
    check_tokens();
    const int64_t tokens = extent(0, 0), sequences = attribute("max_sequences");
    const int64_t tiles = most_tiles(std::min(tokens, sequences * SHORT_TOKENS), std::min(tokens, sequences));
    return {tiles == DYNAMIC ? DYNAMIC : tiles + attribute("teams"), attribute("kv_heads"), attribute("work_group")};
}

// Inputs: those of PagedclPagedDecode, and its parts.
PagedclPagedPrefill::PagedclPagedPrefill() : GpuOp(8, Output::FLOATS, {"port_bytes"}) {}

GpuOp::Axes PagedclPagedPrefill::leading_axes() const { return query_axes(); }

// Inputs: query, key, value.
PagedclPackHalves::PagedclPackHalves() : GpuOp(3, Output::INTEGERS, {"port_bytes", "kv_heads"}) {}

GpuOp::Axes PagedclPackHalves::leading_axes() const {
    check_dense(false);
    const int64_t batch = extent(0, 0), queries = extent(0, 2), keys = extent(1, 2);
    if (std::min({batch, queries, keys}) == DYNAMIC) return {DYNAMIC, attribute("kv_heads"), DYNAMIC};
    return {batch, attribute("kv_heads"), queries > SHORT_TOKENS ? keys : 1};
}

// Inputs: query, key, value, mask, per_head.
PagedclSdpaDecode::PagedclSdpaDecode()
    : GpuOp(5, Output::INTEGERS, {"port_bytes", "kv_heads", "tile_rows", "work_group", "workers"}) {}

GpuOp::Axes PagedclSdpaDecode::leading_axes() const {
    const Axes axes = dense_parts();
    return extent(0, 2) > SHORT_TOKENS ? Axes{1, 1, axes[2]} : axes;
}

// Inputs: those of PagedclSdpaDecode, its parts, and PagedclPackHalves' output.
PagedclSdpaPrefill::PagedclSdpaPrefill() : GpuOp(7, Output::FLOATS, {"port_bytes", "kv_heads"}) {}

GpuOp::Axes PagedclSdpaPrefill::leading_axes() const {
    check_dense(true);
    return query_axes();
}

// The rest are in models that versions up to 0.2 wrote: attention in parts, then a reduction, all in f32.

// Inputs: those of PagedclSdpaDecode.
PagedclSdpaOpt::PagedclSdpaOpt() : GpuOp(5, Output::FLOATS, {"kv_heads", "tile_rows", "work_group", "workers"}) {}

GpuOp::Axes PagedclSdpaOpt::leading_axes() const { return dense_parts(); }

// Inputs: query, parts, per_head.
PagedclSdpaReduce::PagedclSdpaReduce() : GpuOp(3, Output::FLOATS, {}) {}

GpuOp::Axes PagedclSdpaReduce::leading_axes() const { return query_axes(); }

// Inputs: those of PagedclPagedDecode.
PagedclPagedAttention::PagedclPagedAttention()
    : GpuOp(7, Output::FLOATS, {"kv_heads", "tile_rows", "work_group", "workers", "max_sequences", "max_keys"}) {}

GpuOp::Axes PagedclPagedAttention::leading_axes() const {
    check_tokens();
    const int64_t tokens = extent(0, 0);
    return divide(most_tiles(tokens, std::min(tokens, attribute("max_sequences"))), attribute("max_keys"));
}

// Inputs: query, parts, per_head, table, kept.
PagedclPagedReduce::PagedclPagedReduce() : GpuOp(5, Output::FLOATS, {}) {}

GpuOp::Axes PagedclPagedReduce::leading_axes() const { return query_axes(); }

}  // namespace pagedcl
