#include "paged_attention.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <set>
#include <vector>

#include "checks.hpp"
#include "tensors.hpp"

namespace pagedcl {
namespace {

using Attributes = PagedAttention::Attributes;
using Port = PagedAttention::Port;

// The keys or the values of a layer, as rows of num_kv_heads * size. A row's index is its slot.
struct Cache {
    Cache(const ov::Tensor& tensor, int64_t width, const char* name)
        : rows(const_cast<float*>(elements<float>(tensor, name))), width(width) {
        const auto size = static_cast<int64_t>(tensor.get_size());
        blocks = tensor.get_shape().empty() ? 0 : tensor.get_shape()[0];
        OPENVINO_ASSERT(size > 0 && blocks > 0 && size % (blocks * width) == 0, "PagedAttention's ", name,
                        " must be [blocks, block size * ", width, "], not ", tensor.get_shape());
        block_size = size / (blocks * width);
    }

    float* row(int64_t slot) const { return rows + slot * width; }

    float* rows;
    int64_t width, blocks, block_size;
};

struct Sequence {
    int64_t first_token;         // its first row of the query
    int64_t past;                // how many of its tokens were cached before this step
    std::vector<int64_t> slots;  // of all its tokens, old and new
};

// Reads the block table and checks all of it, so that a wrong one changes nothing.
std::vector<Sequence> read_sequences(const ov::TensorVector& inputs, const Cache& cache) {
    const auto past_lens = to_vector<int32_t>(inputs[Port::PAST_LENS], "past_lens");
    const auto begins = to_vector<int32_t>(inputs[Port::SUBSEQUENCE_BEGINS], "subsequence_begins");
    const auto blocks = to_vector<int32_t>(inputs[Port::BLOCK_INDICES], "block_indices");
    const auto block_begins = to_vector<int32_t>(inputs[Port::BLOCK_INDICES_BEGINS], "block_indices_begins");
    OPENVINO_ASSERT(partitions(begins, past_lens.size(), inputs[Port::QUERY].get_shape()[0]),
                    "subsequence_begins must rise from 0 to the number of tokens, one step a sequence");
    OPENVINO_ASSERT(
        partitions(block_begins, past_lens.size(), blocks.size()),
        "block_indices_begins must rise from 0 to the length of block_indices, one step a sequence");
    for (const int32_t block : blocks) {
        OPENVINO_ASSERT(0 <= block && block < cache.blocks, "block_indices holds ", block,
                        ", but the cache has ", cache.blocks, " blocks");
    }

    std::vector<Sequence> sequences;
    std::set<int64_t> written;
    for (size_t index = 0; index < past_lens.size(); ++index) {
        Sequence sequence{begins[index], past_lens[index], {}};
        const int64_t length = sequence.past + begins[index + 1] - begins[index];
        const int64_t room = (block_begins[index + 1] - block_begins[index]) * cache.block_size;
        OPENVINO_ASSERT(sequence.past >= 0 && length <= room, "past_lens gives sequence ", index,
                        " a length of ", length, ", but its blocks hold ", room, " tokens");
        for (int64_t position = 0; position < length; ++position) {
            const int64_t block = blocks[block_begins[index] + position / cache.block_size];
            sequence.slots.push_back(block * cache.block_size + position % cache.block_size);
            OPENVINO_ASSERT(position < sequence.past || written.insert(sequence.slots.back()).second,
                            "two new tokens would be written to one slot: block_indices repeats a block");
        }
        sequences.push_back(std::move(sequence));
    }
    return sequences;
}

void append(const Sequence& sequence, const float* rows, const Cache& cache) {
    for (size_t position = sequence.past; position < sequence.slots.size(); ++position) {
        const float* row = rows + (sequence.first_token + position - sequence.past) * cache.width;
        const int64_t slot = sequence.slots[position];
        std::copy_n(row, cache.width, cache.row(slot));
        mark_written(cache.row(slot), cache.width);
    }
}

// Attention as it is defined, in double precision, with no regard for speed.
struct Attention {
    const Attributes& attributes;
    Cache keys, values;
    std::vector<float> slopes, sinks;

    void attend(const Sequence& sequence, int64_t position, int64_t head, const float* query,
                float* out) const {
        const int64_t k_size = attributes.k_head_size, v_size = attributes.v_head_size;
        const int64_t kv_head = head / (attributes.num_heads / attributes.num_kv_heads);
        const int64_t window = attributes.sliding_window, chunk = attributes.chunk_size;
        const int64_t chunk_start = chunk ? position - position % chunk : 0;
        const int64_t first = window ? std::max(position + 1 - window, chunk_start) : chunk_start;

        std::vector<double> scores;
        for (int64_t seen = first; seen <= position; ++seen) {
            OPENVINO_ASSERT(!is_blank(keys.row(sequence.slots[seen]), keys.width), "the cache lacks token ",
                            seen, " of a sequence; give the request its caches once, with set_tensor");
            const float* key = keys.row(sequence.slots[seen]) + kv_head * k_size;
            double score = attributes.scale * std::inner_product(query, query + k_size, key, 0.0);
            if (attributes.softcap) score = attributes.softcap * std::tanh(score / attributes.softcap);
            scores.push_back(slopes.empty() ? score : score - double{slopes[head]} * (position - seen));
        }

        const double sink = sinks.empty() ? -std::numeric_limits<double>::infinity() : sinks[head];
        const double largest = std::max(sink, *std::max_element(scores.begin(), scores.end()));
        double total = std::exp(sink - largest);
        std::vector<double> sums(v_size);
        for (int64_t seen = first; seen <= position; ++seen) {
            const float* value = values.row(sequence.slots[seen]) + kv_head * v_size;
            const double weight = std::exp(scores[seen - first] - largest);
            total += weight;
            for (int64_t i = 0; i < v_size; ++i) sums[i] += weight * value[i];
        }
        for (int64_t i = 0; i < v_size; ++i) out[i] = static_cast<float>(sums[i] / total);
    }
};

}  // namespace

PagedAttention::PagedAttention(const ov::OutputVector& inputs, const Attributes& attributes)
    : Op(inputs), attributes_(attributes) {
    constructor_validate_and_infer_types();
}

void PagedAttention::validate_and_infer_types() {
    const Attributes& a = attributes_;
    check_format(this, a.format_version, PORT_COUNT);
    NODE_VALIDATION_CHECK(this, std::min({a.num_heads, a.num_kv_heads, a.k_head_size, a.v_head_size}) > 0,
                          "the numbers and sizes of heads must be positive");
    NODE_VALIDATION_CHECK(this, a.num_heads % a.num_kv_heads == 0,
                          "num_heads must be a multiple of num_kv_heads");
    NODE_VALIDATION_CHECK(this, a.sliding_window >= 0 && a.chunk_size >= 0 && a.softcap >= 0,
                          "sliding_window, chunk_size and softcap must be 0 or more");

    const ov::Dimension tokens = count_tokens(
        this, {a.num_heads * a.k_head_size, a.num_kv_heads * a.k_head_size, a.num_kv_heads * a.v_head_size});
    for (const size_t port : {ALIBI_SLOPES, SINKS}) {
        const ov::PartialShape& shape = get_input_partial_shape(port);
        NODE_VALIDATION_CHECK(this, shape == ov::PartialShape{0} || shape == ov::PartialShape{a.num_heads},
                              "alibi_slopes and sinks must be empty, or have one value a head");
    }
    set_output_type(0, get_input_element_type(QUERY), {tokens, a.num_heads * a.v_head_size});
}

bool PagedAttention::visit_attributes(ov::AttributeVisitor& visitor) {
    visitor.on_attribute("format_version", attributes_.format_version);
    visitor.on_attribute("num_heads", attributes_.num_heads);
    visitor.on_attribute("num_kv_heads", attributes_.num_kv_heads);
    visitor.on_attribute("k_head_size", attributes_.k_head_size);
    visitor.on_attribute("v_head_size", attributes_.v_head_size);
    visitor.on_attribute("scale", attributes_.scale);
    visitor.on_attribute("sliding_window", attributes_.sliding_window);
    visitor.on_attribute("softcap", attributes_.softcap);
    visitor.on_attribute("write_kv_cache", attributes_.write_kv_cache);
    visitor.on_attribute("chunk_size", attributes_.chunk_size);
    return true;
}

std::shared_ptr<ov::Node> PagedAttention::clone_with_new_inputs(const ov::OutputVector& inputs) const {
    return std::make_shared<PagedAttention>(inputs, attributes_);
}

bool PagedAttention::evaluate(ov::TensorVector& outputs, const ov::TensorVector& inputs) const {
    const Attributes& a = attributes_;
    const Attention attention{a, Cache(inputs[KEY_CACHE], a.num_kv_heads * a.k_head_size, "key_cache"),
                              Cache(inputs[VALUE_CACHE], a.num_kv_heads * a.v_head_size, "value_cache"),
                              to_vector<float>(inputs[ALIBI_SLOPES], "alibi_slopes"),
                              to_vector<float>(inputs[SINKS], "sinks")};
    OPENVINO_ASSERT(attention.keys.blocks == attention.values.blocks &&
                        attention.keys.block_size == attention.values.block_size,
                    "key_cache and value_cache must have the same number and size of blocks");
    const std::vector<Sequence> sequences = read_sequences(inputs, attention.keys);
    const float* queries = elements<float>(inputs[QUERY], "query");
    const float* keys = elements<float>(inputs[KEY], "key");
    const float* values = elements<float>(inputs[VALUE], "value");
    outputs[0].set_shape({inputs[QUERY].get_shape()[0], static_cast<size_t>(a.num_heads * a.v_head_size)});
    float* out = outputs[0].data<float>();

    if (a.write_kv_cache) {
        for (const Sequence& sequence : sequences) {
            append(sequence, keys, attention.keys);
            append(sequence, values, attention.values);
        }
    }
    for (const Sequence& sequence : sequences) {
        for (size_t position = sequence.past; position < sequence.slots.size(); ++position) {
            const int64_t token = sequence.first_token + position - sequence.past;
            for (int64_t head = 0; head < a.num_heads; ++head) {
                const int64_t row = token * a.num_heads + head;
                attention.attend(sequence, position, head, queries + row * a.k_head_size,
                                 out + row * a.v_head_size);
            }
        }
    }
    return true;
}

}  // namespace pagedcl
