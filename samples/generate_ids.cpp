// Greedy generation from C++, on stock OpenVINO's CPU plugin, with a model that `pagedcl transform` wrote.
//
//     pagedcl_generate libpagedcl_extension.so paged.xml NEW_TOKENS PROMPT_ID...

#include <algorithm>
#include <iostream>
#include <numeric>
#include <openvino/openvino.hpp>
#include <string>
#include <vector>

namespace {

constexpr size_t BLOCK_SIZE = 16;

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

// Runs `tokens` after `past` cached ones, and returns the likeliest next token.
int64_t step(ov::InferRequest& request, const std::vector<int64_t>& tokens, size_t past) {
    const size_t blocks = (past + tokens.size() + BLOCK_SIZE - 1) / BLOCK_SIZE;
    request.set_tensor("input_ids", tensor_of(tokens));
    request.set_tensor("past_lens", tensor_of<int32_t>({static_cast<int32_t>(past)}));
    request.set_tensor("subsequence_begins", tensor_of<int32_t>({0, static_cast<int32_t>(tokens.size())}));
    request.set_tensor("block_indices", tensor_of(count_from<int32_t>(0, blocks)));
    request.set_tensor("block_indices_begins", tensor_of<int32_t>({0, static_cast<int32_t>(blocks)}));
    for (const auto& input : request.get_compiled_model().inputs()) {
        for (const char* name : {"position_ids", "token_positions", "padded_positions"}) {
            if (input.get_names().count(name))
                request.set_tensor(input, tensor_of(count_from<int64_t>(past, tokens.size())));
        }
    }
    request.infer();

    const ov::Tensor logits = request.get_output_tensor(0);
    const size_t vocabulary = logits.get_shape().back();
    const float* last = logits.data<const float>() + logits.get_size() - vocabulary;
    return std::max_element(last, last + vocabulary) - last;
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
    auto request = core.compile_model(model, "CPU", ov::hint::inference_precision(ov::element::f32))
                       .create_infer_request();
    allocate_caches(*model, request, (tokens.size() + std::max(new_tokens, 0)) / BLOCK_SIZE + 1);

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
