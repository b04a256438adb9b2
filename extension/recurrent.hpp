// The recurrent ops for stock OpenVINO: the twins of those in transformations/ops.py, which has their formulas.

#pragma once

#include <cstdint>
#include <openvino/op/op.hpp>
#include <string>
#include <vector>

namespace pagedcl {

// Runs over each sequence's new tokens in order, from the state in its slot, or from zeros if its past is 0.
//
// The first inputs and the output are [tokens, width]. The last four are state, state_slots, past_lens and
// subsequence_begins. For `evaluate` all floats are f32, and state is [slots, state_size()], which it changes
// in place.
class RecurrentOp : public ov::op::Op {
public:
    void validate_and_infer_types() override;

    bool has_evaluate() const override { return true; }
    bool evaluate(ov::TensorVector& outputs, const ov::TensorVector& inputs) const override;

protected:
    using Operands = std::vector<const float*>;  // one token's row of each matrix, then the constants

    virtual void check_attributes() const = 0;
    virtual std::vector<int64_t> widths() const = 0;  // of the matrices, and last of the output
    virtual size_t constants() const { return 0; }
    virtual int64_t state_size() const = 0;
    virtual void step(const Operands& operands, double* state, float* out) const = 0;

    template <typename Derived>
    std::shared_ptr<ov::Node> clone_as(const ov::OutputVector& inputs) const {
        auto copy = std::make_shared<Derived>();
        copy->format_version_ = format_version_;
        copy->attributes = static_cast<const Derived*>(this)->attributes;
        copy->set_arguments(inputs);
        copy->constructor_validate_and_infer_types();
        return copy;
    }

    int64_t format_version_ = 0;  // so that a file without one is refused
};

// Inputs: x, weight [channels, taps], bias [channels] or empty. A state is [history, channels].
class CausalConv : public RecurrentOp {
public:
    OPENVINO_OP("CausalConv");

    struct {
        int64_t channels = 0, taps = 0, history = 0;
        std::string activation;
    } attributes;

    bool visit_attributes(ov::AttributeVisitor& visitor) override;
    std::shared_ptr<ov::Node> clone_with_new_inputs(const ov::OutputVector& inputs) const override {
        return clone_as<CausalConv>(inputs);
    }

private:
    void check_attributes() const override;
    std::vector<int64_t> widths() const override { return {attributes.channels, attributes.channels}; }
    size_t constants() const override { return 2; }
    int64_t state_size() const override { return attributes.history * attributes.channels; }
    void step(const Operands& operands, double* state, float* out) const override;
};

// Inputs: query, key, value, log_decay, beta. A state is [num_v_heads, k_head_size, v_head_size].
class GatedDeltaRule : public RecurrentOp {
public:
    OPENVINO_OP("GatedDeltaRule");

    struct {
        int64_t num_k_heads = 0, num_v_heads = 0, k_head_size = 0, v_head_size = 0;
        double scale = 1;
        bool normalize = false;
        double epsilon = 0;
    } attributes;

    bool visit_attributes(ov::AttributeVisitor& visitor) override;
    std::shared_ptr<ov::Node> clone_with_new_inputs(const ov::OutputVector& inputs) const override {
        return clone_as<GatedDeltaRule>(inputs);
    }

private:
    void check_attributes() const override;
    std::vector<int64_t> widths() const override;
    int64_t state_size() const override { return attributes.k_head_size * widths().back(); }
    void step(const Operands& operands, double* state, float* out) const override;
};

// Inputs: x, b, c, log_decay, dt. A state is [num_heads, head_size, state_size].
class SelectiveScan : public RecurrentOp {
public:
    OPENVINO_OP("SelectiveScan");

    struct {
        int64_t num_heads = 0, num_groups = 0, head_size = 0, state_size = 0;
    } attributes;

    bool visit_attributes(ov::AttributeVisitor& visitor) override;
    std::shared_ptr<ov::Node> clone_with_new_inputs(const ov::OutputVector& inputs) const override {
        return clone_as<SelectiveScan>(inputs);
    }

private:
    void check_attributes() const override;
    std::vector<int64_t> widths() const override;
    int64_t state_size() const override { return attributes.state_size * widths().back(); }
    void step(const Operands& operands, double* state, float* out) const override;
};

}  // namespace pagedcl
