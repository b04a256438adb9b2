// The recurrences as they are defined, in double precision, with no regard for speed.

#include "recurrent.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "checks.hpp"
#include "tensors.hpp"

namespace pagedcl {
namespace {

enum StatePort : size_t { STATE, STATE_SLOTS, STATE_PAST_LENS, STATE_BEGINS, STATE_PORT_COUNT };

struct Chunk {
    int64_t first, end;  // its tokens
    bool has_past;
    float* slot;
};

// Reads the last four inputs and checks all of them, so that a wrong one changes nothing.
std::vector<Chunk> read_chunks(const ov::Tensor* inputs, int64_t tokens, int64_t state_size) {
    const ov::Shape& shape = inputs[STATE].get_shape();
    OPENVINO_ASSERT(shape.size() == 2 && static_cast<int64_t>(shape[1]) == state_size, "state must be [slots, ",
                    state_size, "], not ", shape);
    float* states = const_cast<float*>(elements<float>(inputs[STATE], "state"));
    const auto slots = to_vector<int32_t>(inputs[STATE_SLOTS], "state_slots");
    const auto past_lens = to_vector<int32_t>(inputs[STATE_PAST_LENS], "past_lens");
    const auto begins = to_vector<int32_t>(inputs[STATE_BEGINS], "subsequence_begins");
    OPENVINO_ASSERT(partitions(begins, past_lens.size(), tokens),
                    "subsequence_begins must rise from 0 to the number of tokens, one step a sequence");
    OPENVINO_ASSERT(slots.size() == past_lens.size() &&
                        std::set<int32_t>(slots.begin(), slots.end()).size() == slots.size(),
                    "state_slots must have a slot of its own for each sequence");

    std::vector<Chunk> chunks;
    for (size_t index = 0; index < slots.size(); ++index) {
        OPENVINO_ASSERT(0 <= slots[index] && static_cast<size_t>(slots[index]) < shape[0], "state_slots holds ",
                        slots[index], ", but the state has ", shape[0], " slots");
        OPENVINO_ASSERT(past_lens[index] >= 0, "past_lens holds ", past_lens[index]);
        float* slot = states + slots[index] * state_size;
        const Chunk chunk{begins[index], begins[index + 1], past_lens[index] > 0, slot};
        if (chunk.first == chunk.end) continue;
        OPENVINO_ASSERT(!chunk.has_past || !is_blank(slot, state_size), "slot ", slots[index],
                        " lacks the state of its sequence; give the request its states once, with set_tensor");
        chunks.push_back(chunk);
    }
    return chunks;
}

}  // namespace

void RecurrentOp::validate_and_infer_types() {
    const std::vector<int64_t> sizes = widths(), of_inputs(sizes.begin(), sizes.end() - 1);
    check_format(this, format_version_, of_inputs.size() + constants() + STATE_PORT_COUNT);
    check_attributes();
    set_output_type(0, get_input_element_type(0), {count_tokens(this, of_inputs), sizes.back()});
}

bool RecurrentOp::evaluate(ov::TensorVector& outputs, const ov::TensorVector& inputs) const {
    const std::vector<int64_t> sizes = widths();
    const size_t matrices = sizes.size() - 1, tokens = inputs[0].get_shape()[0];
    const int64_t size = state_size();
    const std::vector<Chunk> chunks = read_chunks(&inputs[matrices + constants()], tokens, size);
    Operands starts;
    for (size_t port = 0; port < matrices + constants(); ++port)
        starts.push_back(inputs[port].get_size() ? elements<float>(inputs[port], "each input") : nullptr);
    outputs[0].set_shape({tokens, static_cast<size_t>(sizes.back())});

    for (const Chunk& chunk : chunks) {
        std::vector<double> state(size);
        if (chunk.has_past) std::copy_n(chunk.slot, size, state.begin());
        for (int64_t token = chunk.first; token < chunk.end; ++token) {
            Operands operands = starts;
            for (size_t port = 0; port < matrices; ++port) operands[port] += token * sizes[port];
            step(operands, state.data(), outputs[0].data<float>() + token * sizes.back());
        }
        std::copy(state.begin(), state.end(), chunk.slot);
        mark_written(chunk.slot, size);
    }
    return true;
}

bool CausalConv::visit_attributes(ov::AttributeVisitor& visitor) {
    visitor.on_attribute("format_version", format_version_);
    visitor.on_attribute("channels", attributes.channels);
    visitor.on_attribute("taps", attributes.taps);
    visitor.on_attribute("history", attributes.history);
    visitor.on_attribute("activation", attributes.activation);
    return true;
}

void CausalConv::check_attributes() const {
    const auto& a = attributes;
    NODE_VALIDATION_CHECK(this, std::min({a.channels, a.taps, a.history}) > 0 && a.history >= a.taps - 1,
                          "channels, taps and history must be positive, and history at least taps - 1");
    NODE_VALIDATION_CHECK(this, a.activation.empty() || a.activation == "silu",
                          "activation must be 'silu' or empty");
    const ov::PartialShape &weight = get_input_partial_shape(1), &bias = get_input_partial_shape(2);
    NODE_VALIDATION_CHECK(this, weight == ov::PartialShape({a.channels, a.taps}),
                          "weight must be [channels, taps]");
    NODE_VALIDATION_CHECK(this, bias == ov::PartialShape{0} || bias == ov::PartialShape{a.channels},
                          "bias must be empty, or have one value a channel");
}

void CausalConv::step(const Operands& operands, double* state, float* out) const {
    const float *x = operands[0], *weight = operands[1], *bias = operands[2];
    const int64_t channels = attributes.channels, taps = attributes.taps, history = attributes.history;
    for (int64_t channel = 0; channel < channels; ++channel) {
        double sum = bias ? bias[channel] : 0;
        for (int64_t back = 0; back < taps; ++back) {
            const double earlier = back ? state[(history - back) * channels + channel] : x[channel];
            sum += weight[channel * taps + taps - 1 - back] * earlier;
        }
        out[channel] = static_cast<float>(attributes.activation.empty() ? sum : sum / (1 + std::exp(-sum)));
    }
    std::copy_n(x, channels, std::copy(state + channels, state + history * channels, state));
}

bool GatedDeltaRule::visit_attributes(ov::AttributeVisitor& visitor) {
    visitor.on_attribute("format_version", format_version_);
    visitor.on_attribute("num_k_heads", attributes.num_k_heads);
    visitor.on_attribute("num_v_heads", attributes.num_v_heads);
    visitor.on_attribute("k_head_size", attributes.k_head_size);
    visitor.on_attribute("v_head_size", attributes.v_head_size);
    visitor.on_attribute("scale", attributes.scale);
    visitor.on_attribute("normalize", attributes.normalize);
    visitor.on_attribute("epsilon", attributes.epsilon);
    return true;
}

void GatedDeltaRule::check_attributes() const {
    const auto& a = attributes;
    NODE_VALIDATION_CHECK(this, std::min({a.num_k_heads, a.num_v_heads, a.k_head_size, a.v_head_size}) > 0,
                          "the numbers and sizes of heads must be positive");
    NODE_VALIDATION_CHECK(this, a.num_v_heads % a.num_k_heads == 0,
                          "num_v_heads must be a multiple of num_k_heads");
    NODE_VALIDATION_CHECK(this, a.epsilon >= 0, "epsilon must be 0 or more");
}

std::vector<int64_t> GatedDeltaRule::widths() const {
    const auto& a = attributes;
    const int64_t keys = a.num_k_heads * a.k_head_size, values = a.num_v_heads * a.v_head_size;
    return {keys, keys, values, a.num_v_heads, a.num_v_heads, values};
}

void GatedDeltaRule::step(const Operands& operands, double* state, float* out) const {
    const auto& a = attributes;
    const int64_t k_size = a.k_head_size, v_size = a.v_head_size;
    const auto head_of = [&](const float* row, int64_t head) {
        const float* first = row + head / (a.num_v_heads / a.num_k_heads) * k_size;
        std::vector<double> values(first, first + k_size);
        const double squares = std::inner_product(values.begin(), values.end(), values.begin(), 0.0);
        for (double& each : values) each /= a.normalize ? std::sqrt(squares + a.epsilon) : 1;
        return values;
    };
    for (int64_t head = 0; head < a.num_v_heads; ++head) {
        const std::vector<double> query = head_of(operands[0], head), key = head_of(operands[1], head);
        const float* value = operands[2] + head * v_size;
        const double decay = std::exp(double{operands[3][head]}), beta = operands[4][head];
        for (int64_t v = 0; v < v_size; ++v) {
            double* column = state + head * k_size * v_size + v;
            double recalled = 0, sum = 0;
            for (int64_t k = 0; k < k_size; ++k) recalled += key[k] * decay * column[k * v_size];
            for (int64_t k = 0; k < k_size; ++k) {
                column[k * v_size] = decay * column[k * v_size] + key[k] * beta * (value[v] - recalled);
                sum += query[k] * column[k * v_size];
            }
            out[head * v_size + v] = static_cast<float>(a.scale * sum);
        }
    }
}

bool SelectiveScan::visit_attributes(ov::AttributeVisitor& visitor) {
    visitor.on_attribute("format_version", format_version_);
    visitor.on_attribute("num_heads", attributes.num_heads);
    visitor.on_attribute("num_groups", attributes.num_groups);
    visitor.on_attribute("head_size", attributes.head_size);
    visitor.on_attribute("state_size", attributes.state_size);
    return true;
}

void SelectiveScan::check_attributes() const {
    const auto& a = attributes;
    NODE_VALIDATION_CHECK(this, std::min({a.num_heads, a.num_groups, a.head_size, a.state_size}) > 0,
                          "the numbers and sizes of heads and groups must be positive");
    NODE_VALIDATION_CHECK(this, a.num_heads % a.num_groups == 0, "num_heads must be a multiple of num_groups");
}

std::vector<int64_t> SelectiveScan::widths() const {
    const auto& a = attributes;
    const int64_t values = a.num_heads * a.head_size, grouped = a.num_groups * a.state_size;
    return {values, grouped, grouped, a.num_heads, a.num_heads, values};
}

void SelectiveScan::step(const Operands& operands, double* state, float* out) const {
    const auto& a = attributes;
    for (int64_t row = 0; row < a.num_heads * a.head_size; ++row, state += a.state_size) {
        const int64_t head = row / a.head_size, group = head / (a.num_heads / a.num_groups);
        const float *b = operands[1] + group * a.state_size, *c = operands[2] + group * a.state_size;
        const double decay = std::exp(double{operands[3][head]});
        const double x = double{operands[4][head]} * operands[0][row];
        for (int64_t i = 0; i < a.state_size; ++i) state[i] = decay * state[i] + x * b[i];
        out[row] = static_cast<float>(std::inner_product(state, state + a.state_size, c, 0.0));
    }
}

}  // namespace pagedcl
