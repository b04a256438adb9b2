// The entry point of libpagedcl_extension: core.add_extension(path) registers these ops.

#include <openvino/core/extension.hpp>
#include <openvino/core/op_extension.hpp>

#include "gpu_ops.hpp"
#include "paged_attention.hpp"
#include "recurrent.hpp"

OPENVINO_CREATE_EXTENSIONS(std::vector<ov::Extension::Ptr>({
    std::make_shared<ov::OpExtension<pagedcl::PagedAttention>>(),
    std::make_shared<ov::OpExtension<pagedcl::CausalConv>>(),
    std::make_shared<ov::OpExtension<pagedcl::GatedDeltaRule>>(),
    std::make_shared<ov::OpExtension<pagedcl::SelectiveScan>>(),
    std::make_shared<ov::OpExtension<pagedcl::PagedclCheckTable>>(),
    std::make_shared<ov::OpExtension<pagedcl::PagedclWriteCache>>(),
    std::make_shared<ov::OpExtension<pagedcl::PagedclPagedDecode>>(),
    std::make_shared<ov::OpExtension<pagedcl::PagedclPagedPrefill>>(),
    std::make_shared<ov::OpExtension<pagedcl::PagedclPackHalves>>(),
    std::make_shared<ov::OpExtension<pagedcl::PagedclSdpaDecode>>(),
    std::make_shared<ov::OpExtension<pagedcl::PagedclSdpaPrefill>>(),
    std::make_shared<ov::OpExtension<pagedcl::PagedclSdpaOpt>>(),
    std::make_shared<ov::OpExtension<pagedcl::PagedclSdpaReduce>>(),
    std::make_shared<ov::OpExtension<pagedcl::PagedclPagedAttention>>(),
    std::make_shared<ov::OpExtension<pagedcl::PagedclPagedReduce>>(),
}));
