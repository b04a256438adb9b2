"""A mixture of experts built by hand, in the exporters' spellings. Each step can be replaced or spoilt."""

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import openvino.opset17 as ops17

from tests.subgraph.graphs import dimension, f32, i64

SPELLINGS = ("dense", "non-zero", "grouped")


def top(keys, count):
    return ops.topk(keys, count, -1, "max", "value", "i32").outputs()


def summing_to_one(weights, epsilon=0):
    total = ops.reduce_sum(weights, i64([-1]), True)
    return ops.divide(weights, ops.add(total, f32(epsilon)) if epsilon else total)


def softmax_router(logits, top_k):
    weights, ids = top(ops.softmax(logits, -1), top_k)
    return ids, summing_to_one(weights)


def grouped_router(scores="sigmoid", group_score="top2", dropped=0.0, biased=True):
    """Half of the groups, which have two experts each."""

    def router(logits, top_k):
        experts = logits.get_output_partial_shape(0)[1].get_length()
        chances = ops.sigmoid(logits) if scores == "sigmoid" else ops.softmax(logits, -1)
        keys = ops.add(chances, f32(np.linspace(-0.2, 0.2, experts))) if biased else chances
        groups = ops.reshape(keys, i64([-1, experts // 2, 2]), False)
        if group_score == "max":
            best = ops.reduce_max(groups, i64([-1]))
        else:
            best = ops.reduce_sum(top(groups, 2)[0], i64([-1]))
        chosen = top(best, experts // 4)[1]
        zeros, ones = (ops.broadcast(f32(n), ops.shape_of(like)) for n, like in ((0, best), (1, chosen)))
        kept = ops.convert(ops.scatter_elements_update(zeros, chosen, ones, i64(1)), "boolean")
        masked = ops.select(ops.unsqueeze(kept, i64([-1])), groups, f32(dropped))
        ids = top(ops.reshape(masked, i64([-1, experts]), False), top_k)[1]
        return ids, ops.multiply(summing_to_one(ops.gather_elements(chances, ids, 1), 1e-20), f32(2.5))

    return router


def silu(gate, up):
    return ops.multiply(ops.swish(gate), up)


class Mixture:
    """x + experts(norm(x)) for x [batch, length, hidden]. `changes` maps a step's name to what follows it."""

    def __init__(self, spelling="dense", experts=4, top_k=2, hidden=64, width=32, **options):
        self.spelling, self.experts, self.top_k, self.hidden, self.width = (
            spelling,
            experts,
            top_k,
            hidden,
            width,
        )
        self.router = options.pop("router", softmax_router)
        self.gate = options.pop("gate", silu)
        self.layout = options.pop("layout", "apart")  # of gate and up
        self.transposed = options.pop("transposed", False)
        self.biased = options.pop("biased", False)
        self.has_norm = options.pop("norm", True)
        self.stored = options.pop("stored", lambda matrices: f32(matrices))
        self.changes = options
        self.random = np.random.default_rng(0)

    def model(self, leading=(-1, -1)):
        x = normed = ops.parameter([*leading, self.hidden], np.float32)
        if self.has_norm:
            variance = ops.reduce_mean(ops.power(x, f32(2)), i64([-1]), True)
            normed = ops.divide(x, ops.sqrt(ops.add(variance, f32(1e-6))))
            normed = ops.multiply(normed, f32(self.random.uniform(0.5, 2, self.hidden)))
        rows = ops.reshape(normed, i64([-1, self.hidden]), False)
        logits = ops.matmul(rows, f32(self.random.normal(0, 0.15, (self.experts, self.hidden))), False, True)
        ids, weights = self.router(logits, self.top_k)
        total = getattr(self, self.spelling.replace("-", "_"))(rows, ids, weights)
        return ov.Model([ops.add(x, ops.reshape(total, ops.shape_of(x), False))], [x])

    def dense(self, rows, ids, weights):
        shape = ops.concat([ops.unsqueeze(dimension(rows, 0), i64(0)), i64([self.experts])], 0)
        table = ops.scatter_elements_update(ops.broadcast(f32(0), shape), ids, weights, i64(1))
        table = ops.unsqueeze(ops.transpose(self.step("table", table), i64([1, 0])), i64([2]))
        copies = ops.reshape(
            ops.tile(rows, i64([self.experts, 1])), i64([self.experts, -1, self.hidden]), False
        )
        return ops.reduce_sum(ops.multiply(self.mlp(copies, (self.experts,)), table), i64([0]))

    def non_zero(self, rows, ids, weights):
        total = ops.broadcast(f32(0), ops.shape_of(rows))
        chosen = ops.one_hot(ids, self.experts, i64(1), i64(0), 0)
        for expert in range(self.experts):
            found = self.step("found", ops.non_zero(ops.gather(chosen, i64(expert), i64(0))))
            tokens, choices = (ops.gather(found, i64(axis), i64(0)) for axis in (0, 1))
            places = ops.add(ops.multiply(tokens, i64(self.top_k)), choices)
            factors = ops.gather(ops.reshape(weights, i64([-1, 1]), False), places, i64(0))
            results = ops.multiply(self.mlp(ops.gather(rows, tokens, i64(0)), ()), factors)
            index = ops.broadcast(ops.unsqueeze(tokens, i64([1])), ops.shape_of(results))
            total = ops.scatter_elements_update(total, index, results, i64(0), "sum")
        return total

    def grouped(self, rows, ids, weights):
        flat = ops.reshape(ids, i64([-1]), False)
        experts, order = ops.topk(flat, dimension(flat, 0), 0, "min", "value", "i64").outputs()
        counts = ops.reduce_sum(ops.one_hot(flat, self.experts, np.int32(1), np.int32(0), 1), i64([0]))
        tokens = ops.divide(order, i64(self.top_k))
        results = self.mlp(
            ops.gather(rows, tokens, i64(0)), (self.experts,), ops.cum_sum(counts, i64(0)), experts
        )
        results = ops.multiply(results, ops.gather(ops.reshape(weights, i64([-1, 1]), False), order, i64(0)))
        index = ops.broadcast(ops.unsqueeze(tokens, i64([1])), ops.shape_of(results))
        return ops.scatter_elements_update(
            ops.broadcast(f32(0), ops.shape_of(rows)), index, results, i64(0), "sum"
        )

    def mlp(self, rows, stack, ends=None, experts=None):
        def project(x, outputs, inputs):
            matrices = self.random.normal(0, inputs**-0.5, (*stack, outputs, inputs))
            weight = self.stored(matrices.swapaxes(-1, -2) if self.transposed else matrices)
            y = (
                ops17.grouped_matmul(x, weight, ends)
                if ends
                else ops.matmul(x, weight, False, not self.transposed)
            )
            if not self.biased:
                return y
            bias = self.random.normal(0, 0.5, (*stack, outputs))
            return ops.add(y, ops.gather(f32(bias), experts, i64(0)) if ends else f32(bias[..., None, :]))

        if self.layout == "apart":
            gate, up = (project(rows, self.width, self.hidden) for _ in range(2))
        else:
            both, width = project(rows, 2 * self.width, self.hidden), self.width
            bounds = {
                "up first": [(width, 2 * width, 1), (0, width, 1)],
                "interleaved": [(0, 2 * width, 2), (1, 2 * width, 2)],
            }
            gate, up = (ops.slice(both, *(i64([n]) for n in (*each, -1))) for each in bounds[self.layout])
        return self.step("results", project(self.gate(gate, up), self.hidden, self.width))

    def step(self, name, value):
        return self.changes.get(name, lambda same: same)(value)
