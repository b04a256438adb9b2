// Greedy generation from C++, on stock OpenVINO, with a model that `pagedcl transform` wrote. It runs on the
// CPU plugin, or on the GPU plugin if it was written with --custom-ops.
//
//     pagedcl_generate libpagedcl_extension.so paged.xml NEW_TOKENS PROMPT_ID...

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <iostream>
#include <map>
#include <numeric>
#include <openvino/openvino.hpp>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

constexpr size_t BLOCK_SIZE = 16;
constexpr uint8_t UNWRITTEN = 0xff;  // in every byte of a cache: NaN, in f32 and in f16

template <typename T>
ov::Tensor tensor_of(const std::vector<T>& values) {
    ov::Tensor tensor(ov::element::from<T>(), {values.size()});
    std::copy(values.begin(), values.end(), tensor.data<T>());
    return tensor;
}

template <typename T>
std::vector<T> count_from(size_t first, size_t count) {
    std::vector<T> values(count);
    std::iota(values.begin(), values.end(), static_cast<T>(first));
    return values;
}

// The caller owns the caches. Each row holds one block of a layer's keys or values.
void allocate_caches(const ov::Model& model, ov::InferRequest& request, size_t blocks) {
    for (const auto& node : model.get_ops()) {
        if (node->get_type_name() != std::string("PagedAttention")) continue;
        for (const size_t port : {1, 2}) {  // key and value, whose caches are inputs 3 and 4
            const size_t width = node->get_input_partial_shape(port)[1].get_length();
            const ov::Tensor cache(ov::element::f32, {blocks, BLOCK_SIZE * width});
            request.set_tensor(node->input_value(port + 2).get_any_name(), cache);
        }
    }
}

struct IntegerAttributes : ov::AttributeVisitor {
    using AttributeVisitor::on_adapter;
    void on_adapter(const std::string&, ov::ValueAccessor<void>&) override {}
    void on_adapter(const std::string& name, ov::ValueAccessor<int64_t>& value) override {
        values[name] = value.get();
    }
    std::map<std::string, size_t> values;
};

// The caller owns the states of recurrent layers too. One sequence needs one slot.
void allocate_states(const ov::Model& model, ov::InferRequest& request) {
    // For each op, the attribute that says how many rows of its output's width a slot holds.
    const std::map<std::string, std::string> rows{
        {"CausalConv", "history"}, {"GatedDeltaRule", "k_head_size"}, {"SelectiveScan", "state_size"}};
    for (const auto& node : model.get_ops()) {
        if (!rows.count(node->get_type_name())) continue;
        IntegerAttributes attributes;
        node->visit_attributes(attributes);
        const size_t width = node->get_output_partial_shape(0)[1].get_length();
        const size_t height = attributes.values[rows.at(node->get_type_name())];
        const ov::Tensor state(ov::element::f32, {1, height * width});
        request.set_tensor(node->input_value(node->get_input_size() - 4).get_any_name(), state);
        request.set_tensor("state_slots", tensor_of<int32_t>({0}));
    }
}

// The custom ops' lists have a fixed length. Repeating the last entry adds empty sequences.
void set_list(ov::InferRequest& request, const char* name, std::vector<int32_t> values) {
    const ov::PartialShape shape = request.get_compiled_model().input(name).get_partial_shape();
    if (shape.is_static()) values.resize(shape[0].get_length(), int32_t{values.back()});
    request.set_tensor(name, tensor_of(values));
}

// The custom ops' caches are [blocks, heads, block size, size]. On the CPU the block size is ours to choose.
size_t block_size(ov::InferRequest& request) {
    const ov::PartialShape shape = request.get_compiled_model().input("key_cache.0").get_partial_shape();
    return shape.is_static() ? shape[2].get_length() : BLOCK_SIZE;
}

// Runs `tokens` after `past` cached ones, and returns the likeliest next token.
int64_t step(ov::InferRequest& request, const std::vector<int64_t>& tokens, size_t past) {
    const size_t blocks = (past + tokens.size() - 1) / block_size(request) + 1;
    request.set_tensor("input_ids", tensor_of(tokens));
    set_list(request, "past_lens", {static_cast<int32_t>(past)});
    set_list(request, "subsequence_begins", {0, static_cast<int32_t>(tokens.size())});
    set_list(request, "block_indices", count_from<int32_t>(0, blocks));
    set_list(request, "block_indices_begins", {0, static_cast<int32_t>(blocks)});
    for (const auto& input : request.get_compiled_model().inputs()) {
        for (const char* name : {"position_ids", "token_positions", "padded_positions"}) {
            if (input.get_names().count(name))
                request.set_tensor(input, tensor_of(count_from<int64_t>(past, tokens.size())));
        }
        if (input.get_names().count("furthest_positions")) {  // LongRoPE picks its frequencies by this
            const int64_t last = past + tokens.size() - 1;
            request.set_tensor(input, tensor_of(std::vector<int64_t>(tokens.size(), last)));
        }
    }
    request.infer();

    const ov::Tensor logits = request.get_output_tensor(0);
    const size_t vocabulary = logits.get_shape().back();
    const float* last = logits.data<const float>() + logits.get_size() - vocabulary;
    if (std::isnan(*last)) throw std::runtime_error("the logits are NaN: the sequence may not fit the cache");
    return std::max_element(last, last + vocabulary) - last;
}

ov::InferRequest start_on_cpu(ov::Core& core, const std::shared_ptr<ov::Model>& model, size_t tokens) {
    auto request = core.compile_model(model, "CPU", ov::hint::inference_precision(ov::element::f32))
                       .create_infer_request();
    allocate_caches(*model, request, tokens / BLOCK_SIZE + 1);
    allocate_states(*model, request);
    return request;
}

// The custom ops write to the caches, which are inputs. OpenVINO does not promise that this reaches our
// tensors, so run one token and look.
ov::InferRequest start_on_gpu(ov::Core& core, const std::shared_ptr<ov::Model>& model,
                              const std::string& layers) {
    const ov::element::Type ports = model->input("key_cache.0").get_element_type();  // f16 or f32
    const ov::AnyMap config{{"CONFIG_FILE", layers}, ov::hint::inference_precision(ports)};
    auto request = core.compile_model(model, "GPU", config).create_infer_request();
    ov::RemoteContext context = core.get_default_context("GPU");
    std::vector<ov::RemoteTensor> caches;
    for (const auto& node : model->get_ops()) {
        if (node->get_type_name() != std::string("PagedclWriteCache")) continue;
        for (const size_t port : {2, 3}) {
            ov::Tensor unwritten(ports, node->get_input_shape(port));
            std::memset(unwritten.data(), UNWRITTEN, unwritten.get_byte_size());
            caches.push_back(context.create_tensor(ports, unwritten.get_shape()));
            caches.back().copy_from(unwritten);
            request.set_tensor(node->input_value(port).get_any_name(), caches.back());
        }
    }
    step(request, {0}, 0);
    for (const ov::RemoteTensor& cache : caches) {
        ov::Tensor copy(ports, cache.get_shape());
        cache.copy_to(copy);
        const auto* bytes = static_cast<const uint8_t*>(copy.data());
        if (std::all_of(bytes, bytes + copy.get_byte_size(), [](uint8_t byte) { return byte == UNWRITTEN; }))
            throw std::runtime_error("the GPU plugin copies the caches");
    }
    return request;
}

bool has_custom_ops(const ov::Model& model) {
    const auto nodes = model.get_ops();
    return std::any_of(nodes.begin(), nodes.end(), [](const auto& node) {
        return node->get_type_name() == std::string("PagedclWriteCache");
    });
}

}  // namespace

int main(int argc, char** argv) try {
    if (argc < 5) {
        std::cerr << "usage: " << argv[0] << " EXTENSION MODEL.xml NEW_TOKENS PROMPT_ID...\n";
        return 2;
    }
    const int new_tokens = std::stoi(argv[3]);
    std::vector<int64_t> tokens;
    for (int i = 4; i < argc; ++i) tokens.push_back(std::stoll(argv[i]));

    ov::Core core;
    core.add_extension(argv[1]);
    const auto model = core.read_model(argv[2]);
    const std::string layers = std::filesystem::path(argv[2]).replace_extension(".layers.xml").string();
    auto request = has_custom_ops(*model) ? start_on_gpu(core, model, layers)
                                          : start_on_cpu(core, model, tokens.size() + std::max(new_tokens, 0));

    size_t past = 0;
    for (int count = 0; count < new_tokens; ++count) {
        const int64_t next = step(request, tokens, past);
        std::cout << (count ? " " : "") << next << std::flush;
        past += tokens.size();
        tokens = {next};
    }
    std::cout << '\n';
    return 0;
} catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
}
