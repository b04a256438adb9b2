"""Which of a kernel's multiplications are terms of a matrix product."""

from functools import cache

from benchmarks.intel.assembly import Instruction, Kernel

_DPAS_DEPTH_BYTES = 32
_PRODUCTS_A_LANE = {"mad": 1, "mac": 1, "dp4a": 4}


@cache
def count_products(kernel: Kernel) -> list[int]:
    """For each instruction. In a kernel that uses the matrix unit, only that has any."""
    if any(each.is_matrix_product for each in kernel.code):
        return [_of_dpas(each) if each.is_matrix_product else 0 for each in kernel.code]
    return [
        each.lanes * _PRODUCTS_A_LANE[each.op] if each.op in _PRODUCTS_A_LANE and _is_term(kernel, at) else 0
        for at, each in enumerate(kernel.code)
    ]


def dpas_rows(instruction: Instruction) -> int:
    """dpas.8xROWS"""
    return int(instruction.modifiers.rpartition("x")[2])


def _of_dpas(instruction: Instruction) -> int:
    depth = _DPAS_DEPTH_BYTES // (2 if instruction.operands[-1].endswith("f") else 1)
    return instruction.lanes * dpas_rows(instruction) * depth


def _is_term(kernel: Kernel, at: int) -> bool:
    """Not an address, nor a square that a norm adds up, nor a weight that is decoded to be a factor."""
    result, *_, left, right = _places(kernel.code[at])
    if kernel.code[at].lanes == 1 or left == right:
        return False
    for later in kernel.code[at + 1 :]:
        if result in (places := _places(later)):
            return not (later.op == "mad" and result in places[-2:])
    return True


def _places(instruction: Instruction) -> list[str]:
    return [operand.partition("<")[0].lstrip("-") for operand in instruction.operands]
