// The ops that the GPU plugin binds to our kernels: the twins of those in transformations/gpu_ops.py.
//
// Each is one launch, whose work sizes the plugin takes from the shape of its output. They have no
// `evaluate`: for the CPU plugin, transform the model without --custom-ops.

#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <map>
#include <openvino/op/op.hpp>
#include <string>

namespace pagedcl {

// Every attribute is a positive integer. `width` is the last of the output's four axes.
class GpuOp : public ov::op::Op {
public:
    void validate_and_infer_types() override;
    bool visit_attributes(ov::AttributeVisitor& visitor) override;

protected:
    using Axes = std::array<int64_t, 3>;
    static constexpr int64_t DYNAMIC = -1;

    // What the output holds. Floats are of the first input's type.
    enum class Output { INTEGERS, FLOATS };

    GpuOp(size_t inputs, Output output, std::initializer_list<const char*> more_attributes);

    // The output's first three axes.
    virtual Axes leading_axes() const = 0;

    int64_t attribute(const char* name) const { return attributes_.at(name); }
    int64_t extent(size_t port, size_t axis) const;
    static bool agree(int64_t first, int64_t second);
    void check_tokens() const;
    void check_dense(bool has_mask) const;
    int64_t most_tiles(int64_t tokens, int64_t sequences) const;
    Axes dense_parts() const;
    Axes divide(int64_t tiles, int64_t keys) const;
    Axes query_axes() const { return {extent(0, 0), extent(0, 1), extent(0, 2)}; }

    std::shared_ptr<ov::Node> copy_into(std::shared_ptr<GpuOp> copy, const ov::OutputVector& inputs) const;

private:
    size_t inputs_;
    Output output_;
    std::map<std::string, int64_t> attributes_;
};

#define PAGEDCL_GPU_OP(Name)                                                                             \
    class Name : public GpuOp {                                                                          \
    public:                                                                                              \
        OPENVINO_OP(#Name);                                                                              \
        Name();                                                                                          \
        std::shared_ptr<ov::Node> clone_with_new_inputs(const ov::OutputVector& inputs) const override { \
            return copy_into(std::make_shared<Name>(), inputs);                                          \
        }                                                                                                \
                                                                                                         \
    private:                                                                                             \
        Axes leading_axes() const override;                                                              \
    }

PAGEDCL_GPU_OP(PagedclCheckTable);
PAGEDCL_GPU_OP(PagedclWriteCache);
PAGEDCL_GPU_OP(PagedclPagedDecode);
PAGEDCL_GPU_OP(PagedclPagedPrefill);
PAGEDCL_GPU_OP(PagedclPackHalves);
PAGEDCL_GPU_OP(PagedclSdpaDecode);
PAGEDCL_GPU_OP(PagedclSdpaPrefill);

// In models that versions up to 0.2 wrote.
PAGEDCL_GPU_OP(PagedclSdpaOpt);
PAGEDCL_GPU_OP(PagedclSdpaReduce);
PAGEDCL_GPU_OP(PagedclPagedAttention);
PAGEDCL_GPU_OP(PagedclPagedReduce);

#undef PAGEDCL_GPU_OP

}  // namespace pagedcl
